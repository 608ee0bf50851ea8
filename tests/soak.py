"""Deals faults at random instants to real runs, each of which must end on the bits of an unbroken one."""

import argparse
import errno
import itertools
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
from resumable.storage import retry
from resumable.storage.bundle.manifest import Manifest
from tests.support import toy
from tests.support.constants import set_constant
from tests.support.ranks import KILLED, attempt, die, on_ranks, rank

FAULTS = ["SIGKILL", "SIGTERM", "kill inside a commit", "damaged file", "passing ENOSPC", "lasting ENOSPC"]
SURVIVABLE = ("passing ENOSPC", "damaged file")
EPOCHS = 16


def launch(path, precision, sampler, workers=0, fault=None, seed=0):
    """Signals come a random time after a random step, or after the launch. The others come at a random write."""
    dice, begun = random.Random(seed), []
    set_constant(retry, "RETRY_PAUSES", (0.01, 0.01))
    is_victim = dice.randrange(int(os.environ["WORLD_SIZE"])) == rank()
    steps_before, writes, fatal_write = dice.randrange(-1, 6), itertools.count(), dice.randrange(20)

    def strike():
        Path(f"{path}.struck").touch()

    def send_signal():
        strike()
        sender = f"kill -s {fault[3:]} -- {dice.choice(['', '-'])}{os.getpid()}"  # To the rank, or its workers too.
        os.posix_spawn("/bin/sh", ["sh", "-c", sender], {}, setpgroup=0)

    def arm(longest):
        if fault in ("SIGKILL", "SIGTERM") and is_victim:
            timer = threading.Timer(dice.uniform(0, longest), send_signal)
            timer.daemon = True
            timer.start()

    def before(run):
        begun.append(run.progress.step)
        if begun[-1] - begun[0] == steps_before and begun.count(begun[-1]) == 1:
            arm(0.02)
        if fault in SURVIVABLE and begun[-1] - begun[0] >= 6:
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

    train = toy.loader(toy.Sequences(poisoned={4}), sampler, num_workers=workers)
    run = {"precision": precision, "timeout": "20s", "leave_out": "loss.before"}  # Faults belong to one launch.
    toy.train(path, run=run, train=train, micro_batches=3, epochs=EPOCHS, save_every=2, before=before)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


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
    for number in itertools.count():
        if dealt.total() >= faults:
            return dealt, number
        ranks, path = 1 + number % 3, folder / str(number)
        job = dice.choice(["fp32", "bf16", "fp16"]), dice.choice(["fixed", "dynamic"])
        while dealt.total() < faults and not is_finished(path):
            fault = dice.choice(sorted(FAULTS, key=dealt.__getitem__)[:3])  # So that even a short soak has each kind.
            if fault == "damaged file":
                dealt[fault] += damage(path, dice)
            results = attempt(ranks, launch, path, *job, dice.choice([0, 0, 1]), fault, dice.random(), timeout=90)
            was_struck = (marker := Path(f"{path}.struck")).exists()
            marker.unlink(missing_ok=True)
            dealt[fault] += was_struck
            harmless = fault in SURVIVABLE or not was_struck
            for result in results:
                expected = result is None or getattr(result, "code", None) == 75
                assert expected or (not harmless and (result == KILLED or isinstance(result, RuntimeError))), results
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
    parser.add_argument("--faults", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        dealt, runs = soak(Path(folder), args.faults, args.seed)
    print(*(f"{count:5}  {fault}" for fault, count in dealt.items()), sep="\n")
    print(
        f"{dealt.total()} faults in {time.monotonic() - began:.0f} s. All {runs} runs ended on the unbroken run's bits."
    )


if __name__ == "__main__":
    main()
