"""The training time that is lost to one save of GPT-2 small with AdamW's state."""

import contextlib
import dataclasses
import math
import shutil
import statistics
import time

from experiments.benchmarks.gpu.jobs import Job, gpt2_job
from experiments.benchmarks.gpu.loops import OURS, BareLoop, our_run, require_no_skips, turn_order
from experiments.benchmarks.gpu.results import Goal, Result, with_spread
from experiments.benchmarks.gpu.savers import (
    AsyncSaver,
    OurSaver,
    Saver,
    TorchSaver,
    TunedAsyncSaver,
    prepare_for_async_save,
)
from experiments.benchmarks.gpu.setup import Setup

# For each round, the seconds after which it is no longer begun. The first round is reported apart.
ROUND_DEADLINES = [math.inf, math.inf, 60, 35, 35, 35]
# A peer that loses this many seconds more than `async_save`'s best gets no further turn.
HOPELESS_SECONDS = 0.3
MAX_WRITING_SECONDS = 40
MAX_STEPS_WITHOUT_SAVE = 12


@dataclasses.dataclass
class Cost:
    """What one save has cost, in seconds, and the steps of its window."""

    lost: float
    stall: float
    window: float
    steps: int


def measure(setup: Setup) -> Result:
    """Let each contender save in turn, first once to warm up and then in rounds."""
    job = gpt2_job(setup.small)
    result = Result("save", "The time lost to a save")
    bare = BareLoop(job, setup.device)
    state_bytes = 3 * sum(parameter.nbytes for parameter in bare.model.parameters())  # With AdamW's two moments.
    result.method = (
        f"The loop of the GPT-2 benchmark saves its weights and AdamW's state, {state_bytes / 1e6:,.1f} MB in all, and "
        "trains on until they are on the disk. The time lost is that of this window, less that of as many steps at the "
        "pace of a window without a save just after it. The stall is how long the host is held up before the next "
        "forward pass. With pinned memory, `async_save` keeps that memory, and fills it in the background until the "
        "next update. A figure is the median of the saves after the first, with the lowest and the highest in brackets."
    )
    costs: dict[str, list[Cost]] = {}
    with result.attempt("The benchmark"):
        _take_turns(setup, job, bare, state_bytes, costs, result)
    _report(costs, result)
    return result


def _take_turns(
    setup: Setup, job: Job, bare: BareLoop, state_bytes: int, costs: dict[str, list[Cost]], result: Result
) -> None:
    """Fill `costs` with each contender's saves, beginning with its first."""
    with our_run(job, setup.device, setup.scratch / "run") as run:
        ours = OurSaver(run, job)
        setup.time_steps(ours.loop, 5)
        with ours.kernels.in_use():
            setup.time_steps(bare, 3)
        savers: dict[str, Saver] = {OURS: ours, **_peers(setup, bare, state_bytes, result)}

        began = time.monotonic()
        for number, deadline in enumerate(ROUND_DEADLINES[:2] if setup.small else ROUND_DEADLINES):
            if time.monotonic() - began > deadline:
                break
            for name in turn_order(list(savers), number):
                cost = None
                with result.attempt(name), contextlib.nullcontext() if name == OURS else ours.kernels.in_use():
                    cost = _save_once(setup, savers[name])
                    costs.setdefault(name, []).append(cost)
                    print(
                        f"{name}: save {number + 1} lost {cost.lost * 1e3:,.0f} ms of {cost.window:.1f} s", flush=True
                    )
                if cost is None and name == OURS:
                    return
                if cost is None:
                    bare.before_update = lambda: None
                    del savers[name]
            for name in _hopeless(costs):
                savers.pop(name, None)
        ours.finish()
    require_no_skips(run)


def _peers(setup: Setup, bare: BareLoop, state_bytes: int, result: Result) -> dict[str, Saver]:
    prepare_for_async_save()
    peers: dict[str, Saver] = {
        "torch.save": TorchSaver(bare, setup.scratch / "torch"),
        "async_save, defaults": AsyncSaver(bare, setup.scratch / "defaults"),
        "async_save, pinned, threads": TunedAsyncSaver(bare, setup.scratch / "threads", in_process=False),
    }
    if shutil.disk_usage("/dev/shm").free > 1.2 * state_bytes:
        peers["async_save, pinned, a process"] = TunedAsyncSaver(bare, setup.scratch / "process", in_process=True)
    else:
        result.notes.append("There is too little shared memory to try `async_save` with a process of its own.")
    return peers


def _save_once(setup: Setup, saver: Saver) -> Cost:
    next(saver.loop)  # The device has been idle while the last save was deleted.
    # Waiting for the device also makes it safe for `async_save` to copy on its own stream, which waits for no other.
    began = setup.now()
    saver.save()
    steps = 0
    while steps == 0 or not saver.is_written():
        if time.perf_counter() - began > MAX_WRITING_SECONDS:
            raise TimeoutError(f"The save was not written within {MAX_WRITING_SECONDS} seconds.")
        next(saver.loop)
        steps += 1
    next(saver.loop)  # For what follows the writing, such as deleting the checkpoint before.
    steps += 1
    ended = setup.now()

    steps_without_save = min(steps, MAX_STEPS_WITHOUT_SAVE)
    for _ in range(steps_without_save):
        next(saver.loop)
        saver.is_written()  # So that asking is not counted as lost.
    pace = (setup.now() - ended) / steps_without_save
    saver.clean_up()
    return Cost(lost=ended - began - steps * pace, stall=saver.stall, window=ended - began, steps=steps)


def _steady_losses(costs: dict[str, list[Cost]]) -> dict[str, float]:
    """For each contender that has saved more than once, the median of the time lost to its later saves."""
    return {name: statistics.median(cost.lost for cost in each[1:]) for name, each in costs.items() if each[1:]}


def _best_async_save(losses: dict[str, float]) -> str | None:
    return min((name for name in losses if name.startswith("async_save")), key=losses.__getitem__, default=None)


def _hopeless(costs: dict[str, list[Cost]]) -> list[str]:
    losses = _steady_losses(costs)
    best = _best_async_save(losses)
    limit = losses[best] + HOPELESS_SECONDS if best else math.inf
    return [name for name, lost in losses.items() if name != OURS and lost > limit]


def _report(costs: dict[str, list[Cost]], result: Result) -> None:
    result.figures = {name: [dataclasses.asdict(cost) for cost in each] for name, each in costs.items()}
    result.table = [["Save", "Lost, in ms", "Stall, in ms", "Window, in s", "Later saves", "Lost to the first, in ms"]]
    for name, (first, *later) in costs.items():
        steady = ["", "", ""]
        if later:
            steady = [
                with_spread([cost.lost for cost in later], 1e3, digits=0),
                with_spread([cost.stall for cost in later], 1e3, digits=0),
                with_spread([cost.window for cost in later], 1),
            ]
        result.table.append([name, *steady, str(len(later)), f"{first.lost * 1e3:,.0f}"])
    losses = _steady_losses(costs)
    best = _best_async_save(losses)
    if best and OURS in losses:
        goal = Goal(
            "The goal is to lose at most half of what `async_save` loses at its best.",
            f"Here resumable loses {losses[OURS] * 1e3:,.0f} ms, and `async_save` {losses[best] * 1e3:,.0f} ms.",
            is_met=losses[OURS] <= losses[best] / 2,
        )
        result.goals.append(goal)
