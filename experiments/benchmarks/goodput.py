"""How much of its speed a job keeps when a fault strikes every 15 s: ours, and torchrun's with its checkpoints.

Both train the language model on 2 ranks, and get the same seeded faults at the same steps. Each is compared with its
own run without faults and without saves, from the first step to the last, so that saving counts as lost time too.

A shared machine drifts in speed between two runs by as much as the faults cost. So the unbroken time is also scaled
to the speed that the machine had in the other run, as shown by the median step of each short stretch.
"""

import collections
import dataclasses
import itertools
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from experiments.benchmarks.goodput_faults import KINDS, RANKS, Plan
from experiments.language_model import docstrings

SECONDS_BETWEEN_FAULTS = 15.0
SEED = 0
# In each round, every kind of fault strikes once.
ROUNDS = int(os.environ.get("GOODPUT_ROUNDS", "1"))

_TRIAL_STEPS = 500
_TRIAL_SAVE_EVERY = 10
_STEPS_TO_WARM_UP = 100
# A dead worker shows only once its batches are used up, and a new process's first steps are slow.
_STEPS_TO_SETTLE = 20
_STEPS_IN_STRETCH = 50


class Contender(NamedTuple):
    """A launcher and its job.

    Args:
        name: For the tables.
        command: The words after `python` that run the job.
        costly_kinds: How many of the kinds of fault cost it the steps since its last save.
    """

    name: str
    command: str
    costly_kinds: int


OURS = Contender(
    "resumable run",
    f"-m resumable run --nproc-per-node={RANKS} -- PYTHON -m experiments.benchmarks.goodput_ours",
    costly_kinds=1,
)
PEER = Contender(
    "torchrun and DCP",
    f"-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node={RANKS} --max-restarts=1000 "
    "-m experiments.benchmarks.goodput_peer",
    costly_kinds=len(KINDS),
)


class Mark(NamedTuple):
    """Rank 0's process `pid` has begun a `step` at this `time`."""

    pid: int
    step: int
    time: float


class Result(NamedTuple):
    """What a job has left.

    Args:
        marks: One for each step that was begun, repeats included.
        faults: For each fault, its kind, its step and its time.
        digest: Of the final weights.
    """

    marks: list[Mark]
    faults: list[tuple[str, int, float]]
    digest: str

    @property
    def seconds(self) -> float:
        """From the first step to the last."""
        return self.marks[-1].time - self.marks[0].time

    @property
    def usual_step(self) -> float:
        """The mean over the stretches of each one's median step, which neither faults nor saves move much."""
        stretches = collections.defaultdict(list)
        for mark, later in itertools.pairwise(self.marks):
            stretches[mark.step // _STEPS_IN_STRETCH].append(later.time - mark.time)
        return statistics.mean(map(statistics.median, stretches.values()))

    def lost_at(self, kind: str) -> float:
        """The mean seconds that a fault of this kind has cost, by the run's own clock and its own usual step."""
        usual = statistics.median(later.time - mark.time for mark, later in itertools.pairwise(self.marks))
        losses = []
        for _, step, moment in (fault for fault in self.faults if fault[0] == kind):
            settled = next(mark for mark in self.marks if mark.step == step + _STEPS_TO_SETTLE)
            losses.append(settled.time - moment - _STEPS_TO_SETTLE * usual)
        return statistics.mean(losses)

    def death_to_step(self) -> float:
        """The mean seconds from a rank's death until the restarted job has finished a step and begins its second."""
        waits = []
        for _, _, moment in (fault for fault in self.faults if fault[0] == "dead rank"):
            old = [mark.pid for mark in self.marks if mark.time < moment][-1]
            restarted = [mark for mark in self.marks if mark.time > moment and mark.pid != old]
            waits.append(restarted[1].time - moment)
        return statistics.mean(waits)


def run_job(contender: Contender, plan: Plan, scratch: Path) -> Result:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    (folder / "plan.json").write_text(json.dumps(dataclasses.asdict(plan)))
    words = [sys.executable if word == "PYTHON" else word for word in contender.command.split()]
    with (folder / "log").open("w") as log:
        job = subprocess.run([sys.executable, *words, folder], stdout=log, stderr=log)
    if job.returncode:
        sys.exit((folder / "log").read_text())
    lines = map(str.split, (folder / "marks").read_text().splitlines())
    return Result(
        marks=[Mark(int(pid), int(step), float(time)) for pid, step, time in lines],
        faults=[(kind, step, float((folder / f"fault-{step}").read_text())) for step, kind, _ in plan.faults],
        digest=(folder / "digest").read_text(),
    )


def deal_faults(steps_between: int) -> list[tuple[int, str, int]]:
    """One fault somewhere in the middle half of each stretch of `steps_between` steps."""
    dice = random.Random(SEED)
    kinds = [kind for _ in range(ROUNDS) for kind in dice.sample(KINDS, len(KINDS))]
    return [
        (round((stretch + dice.uniform(0.25, 0.75)) * steps_between), kind, dice.randrange(RANKS))
        for stretch, kind in enumerate(kinds)
    ]


def try_out(contender: Contender, data: str, scratch: Path) -> tuple[float, int]:
    """Measure a step and a save. Returns the step's seconds, and the best number of steps between saves.

    That is Young's interval: the root of twice a save's cost times the time between the faults that lose steps.
    """
    marks = run_job(contender, Plan(data, _TRIAL_STEPS, _TRIAL_SAVE_EVERY), scratch).marks[_STEPS_TO_WARM_UP:]
    # The steps at and after a save are compared with the others of the same run, as a machine's speed drifts.
    near: list[float] = []
    far: list[float] = []
    for mark, later in itertools.pairwise(marks):
        is_near = later.step % _TRIAL_SAVE_EVERY < _TRIAL_SAVE_EVERY / 2
        (near if is_near else far).append(later.time - mark.time)
    step = statistics.mean(far)
    save = max(statistics.mean(near) - step, step / 100) * _TRIAL_SAVE_EVERY / 2
    between_losses = SECONDS_BETWEEN_FAULTS * len(KINDS) / contender.costly_kinds
    best = max(round(math.sqrt(2 * save * between_losses) / step), 2)
    print(f"  {contender.name}: a step takes {step * 1e3:.1f} ms, and a save costs {save * 1e3:.1f} ms", flush=True)
    return step, best


def show_row(label: str, result: Result, unbroken: Result) -> None:
    at_this_speed = unbroken.seconds * result.usual_step / unbroken.usual_step
    totals = "".join(
        f"{seconds / result.seconds:7.1%}{result.seconds - seconds:8.1f} s"
        for seconds in (at_this_speed, unbroken.seconds)
    )
    bits = "same" if result.digest == unbroken.digest else "OTHER"
    losses = [result.lost_at(kind) for kind in KINDS]
    by_kind = "".join(f"{loss:11.2f} s" for loss in [*losses, ROUNDS * sum(losses)])
    print(f"  {label:<42}{totals}{result.death_to_step():13.2f} s{bits:>7}{by_kind}", flush=True)


def goodput(scratch: Path) -> None:
    # As a file, so that no start has to parse the standard library for its text.
    data = str(scratch / "text.txt")
    Path(data).write_text("\n".join(" ".join(text.split()) for text in docstrings()), errors="replace")
    print(f"\nThe language model on {RANKS} ranks, with one fault every {SECONDS_BETWEEN_FAULTS:g} s")
    step, our_best = try_out(OURS, data, scratch)
    _, peers_best = try_out(PEER, data, scratch)
    steps_between = round(SECONDS_BETWEEN_FAULTS / step)
    faults = deal_faults(steps_between)
    steps = steps_between * len(faults)
    print(f"  {steps:,} steps. Faults: " + ", ".join(f"{kind} at {at:,} (rank {rank})" for at, kind, rank in faults))

    heads = "".join(f"{kind:>13}" for kind in [*KINDS, "all faults"])
    print(f"\n  {'':<42}{'kept':>7}{'lost':>10}{'with the drift':>17}{'death to step':>15}{'bits':>7}{heads}")
    # The peer also gets a cadence on each side of its best, in case the estimate is off.
    for contender, cadences in (OURS, [0, our_best]), (PEER, [peers_best // 2, peers_best, peers_best * 2]):
        unbroken = run_job(contender, Plan(data, steps, None), scratch)
        print(f"  {contender.name}, unbroken: {unbroken.seconds:.1f} s", flush=True)
        for cadence in cadences:
            label = f"saving every {cadence} steps ({cadence * step:.1f} s)" if cadence else "default cadence"
            show_row(f"  {label}", run_job(contender, Plan(data, steps, cadence, faults), scratch), unbroken)
    print(
        "  The first two columns allow for the drift of the machine's speed, and the next two are by the clock alone.\n"
        "  The last five give the time lost at faults, with the repeated steps but without the cost of saving."
    )
