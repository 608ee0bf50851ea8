"""Deals faults at random instants to real runs, each of which must end on the bits of an unbroken one."""

import argparse
import errno
import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import torch

import resumable as rs
from resumable.lifecycle.recovery import watchdog
from resumable.lifecycle.recovery.recovery import Recovery
from resumable.storage import retry
from resumable.storage.bundle.index import CheckpointId
from resumable.storage.bundle.manifest import Manifest
from tests.support import toy
from tests.support.constants import set_constant
from tests.support.faults import Fault, fail
from tests.support.ranks import EXITED_1, KILLED, attempt, die, die_at_call, on_ranks, rank

SIGNALS = ["SIGKILL", "SIGTERM", "SIGKILL of all ranks"]
IN_A_STEP = ["error", "dead rank", "hang", "dead worker", "kill during a rescue"]
IN_STORAGE = ["kill inside a commit", "damaged file", "passing ENOSPC", "lasting ENOSPC"]
FAULTS = SIGNALS + IN_A_STEP + IN_STORAGE
SURVIVABLE = ("passing ENOSPC", "damaged file", "dead worker")
EPOCHS = 16


def launch(path, precision, sampler, workers=0, fault=None, seed=0):
    """Signals come a random time after a random step, or after the launch. Faults of the storage, at a random write."""
    dice, begun = random.Random(seed), []
    set_constant(retry, "RETRY_PAUSES", (0.01, 0.01))
    victim, second_victim = (dice.randrange(int(os.environ["WORLD_SIZE"])) for _ in range(2))
    is_victim = victim == rank() or fault == "SIGKILL of all ranks"
    steps_before, writes, fatal_write = dice.randrange(-1, 6), itertools.count(), dice.randrange(20)
    if fault in IN_A_STEP:
        steps_before = dice.randrange(2, 8)
    if fault == "hang":
        set_constant(watchdog, "_LEAST_PATIENCE", 1.0)
        set_constant(watchdog, "_MARGIN", 2)
    if fault == "kill during a rescue" and rank() == second_victim:
        rescue = Recovery.rescue
        Recovery.rescue = lambda *arguments: die_at_call(int(10 ** dice.uniform(1, 4.5))) or rescue(*arguments)

    def strike(step=""):
        Path(f"{path}.struck").write_text(str(step))

    def send_signal():
        strike()
        # To the rank, or its workers too.
        sender = f"kill -s {fault[3:7]} -- {dice.choice(['', '-'])}{os.getpid()}"
        os.posix_spawn("/bin/sh", ["sh", "-c", sender], {}, setpgroup=0)

    def arm(longest):
        if fault in SIGNALS and is_victim:
            timer = threading.Timer(dice.uniform(0, longest), send_signal)
            timer.daemon = True
            timer.start()

    def fail_in_step(step):
        strike(step)
        if fault == "dead worker":
            max(multiprocessing.active_children(), key=lambda child: "spare" not in child.name).kill()
        else:
            {"dead rank": die, "hang": lambda: time.sleep(1000)}.get(fault, fail)()

    def before(run):
        begun.append(run.progress.step)
        if begun[-1] - begun[0] == steps_before and begun.count(begun[-1]) == 1:
            arm(0.02)
            if fault in IN_A_STEP and is_victim:
                fail_in_step(run.progress.step)
        if fault in SURVIVABLE and begun[-1] - begun[0] >= 8:
            run.preempt()  # Leaves steps for further faults.

    def on_write(event, args):
        is_write = event in ("os.rename", "os.remove") or (event == "open" and args[2] & os.O_WRONLY)
        if is_write and str(args[0]).startswith(str(path / "bundles")) and next(writes) >= fatal_write:
            if fault == "kill inside a commit":
                strike()
                die()
            if event == "open" and (fault == "lasting ENOSPC" or (fault == "passing ENOSPC" and not full.is_set())):
                strike()
                full.set()
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    full = threading.Event()
    sys.addaudithook(on_write)
    if steps_before < 0 and fault:
        toy.open_run(path.with_name("never entered"))  # The ranks meet, which takes them past the launcher's part.
        arm(0.1)

    train = toy.loader(toy.Sequences(poisoned={4}), sampler, num_workers=workers or int(fault == "dead worker"))
    run = {"precision": precision, "timeout": "20s", "leave_out": "loss.before"}  # Faults belong to one launch.
    save_every = None if fault in IN_A_STEP else 2
    toy.train(path, run=run, train=train, micro_batches=3, epochs=EPOCHS, save_every=save_every, before=before)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def steps_lost(path, finished):
    """How many of the `finished` steps the next launch will have to take again."""
    view = rs.read(path)
    return finished - max((CheckpointId.from_name(name).step for name in view.bundles), default=0)


def damage(path, dice):
    """A file of the newest bundle, provided that the one before is sound."""
    try:
        *_, older, newest = rs.read(path).bundles
        Manifest.read(path / "bundles" / older).verify()
    except (ValueError, rs.ResumableError):
        return False
    file = dice.choice(sorted((path / "bundles" / newest).iterdir()))
    content = file.read_bytes()
    at = dice.randrange(max(1, len(content)))
    file.write_bytes(
        dice.choice([content[:at], content[:at] + bytes([sum(content[at : at + 1]) ^ 1]) + content[at + 1 :]])
    )
    if dice.random() < 0.2:
        file.unlink()
    return True


def is_finished(path):
    try:
        return rs.read(path).status == "completed"
    except rs.ResumableError:
        return False


def soak(folder, faults, seed):
    dice, dealt, references = random.Random(seed), Counter(), {}
    not_rescued = 0
    for number in itertools.count():
        if dealt.total() >= faults:
            return dealt, number, not_rescued
        ranks, path = 1 + number % 3, folder / str(number)
        job = dice.choice(["fp32", "bf16", "fp16"]), dice.choice(["fixed", "dynamic"])
        while dealt.total() < faults and not is_finished(path):
            fault = dice.choice(sorted(FAULTS, key=dealt.__getitem__)[:3])  # So that even a short soak has each kind.
            if fault == "damaged file":
                dealt[fault] += damage(path, dice)
            arguments = *job, dice.choice([0, 0, 1]), fault, dice.random()
            results = attempt(ranks, launch, path, *arguments, timeout=90, may_crash=fault == "hang")
            was_struck = (marker := Path(f"{path}.struck")).exists()
            has_survivor = fault in ("error", "hang") or (fault == "dead rank" and ranks > 1)
            if was_struck and has_survivor and steps_lost(path, int(marker.read_text())):
                # The one reason: rank 0 has died while it was writing a best checkpoint, which must be made again.
                assert "save of the best step" in str([getattr(each, "__notes__", "") for each in results]), results
                not_rescued += 1
            marker.unlink(missing_ok=True)
            dealt[fault] += was_struck
            harmless = fault in SURVIVABLE or not was_struck
            for result in results:
                expected = result is None or getattr(result, "code", None) == 75
                is_ended = result in (KILLED, EXITED_1) or isinstance(result, RuntimeError | Fault)
                assert expected or (not harmless and is_ended), results
            if fault == "SIGTERM" and KILLED not in results:
                assert all(result is None or getattr(result, "code", None) == 75 for result in results), results
        on_ranks(ranks, launch, path, *job)
        if (ranks, job) not in references:
            on_ranks(ranks, launch, folder / f"{number}.unbroken", *job)
            references[ranks, job] = toy.outcome(folder / f"{number}.unbroken")
        assert toy.outcome(path) == references[ranks, job], f"run {number} differs"
        assert not any("NOT EXACT" in note for start in rs.read(path).starts for note in start["notes"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        dealt, runs, not_rescued = soak(Path(folder), args.faults, args.seed)
    print(*(f"{count:5}  {fault}" for fault, count in dealt.items()), sep="\n")
    print(
        f"{not_rescued} times, rank 0 died while it wrote a best checkpoint, and the steps since the last were redone."
    )
    print(
        f"{dealt.total()} faults in {time.monotonic() - began:.0f} s. All {runs} runs ended on the unbroken run's bits."
    )


if __name__ == "__main__":
    main()
