"""The toy job with faults, each of which strikes once. Steps are slow while the file `--slow-while` exists."""

import argparse
import ctypes
import os
import signal
import sys
import time
from pathlib import Path

from tests.support import toy
from tests.support.faults import commit_each_save_at_once
from tests.support.ranks import die

FAULTS = {
    "kill": die,
    "error": lambda: 1 / 0,
    "exit": lambda: sys.exit(3),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "hang": lambda: time.sleep(3600),
    "stick": lambda: ctypes.PyDLL(None).sleep(3600),  # In C and with the GIL, so that no thread of its own can help.
}

parser = argparse.ArgumentParser()
parser.add_argument("out")
parser.add_argument("--slow-while", type=Path)
parser.add_argument("--slow-by", type=float, default=0.1, help="seconds for each micro-batch")
parser.add_argument("--engine", default="ddp")
parser.add_argument("--timeout", default="60s")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--faults", nargs="*", default=[], help="each as KIND:RANK:STEP")
args = parser.parse_args()


def before(run):
    if args.slow_while and args.slow_while.exists():
        time.sleep(args.slow_by)
    for fault in args.faults:
        kind, rank, step = fault.split(":")
        marker = Path(f"{args.out}.{fault}")
        if (run.rank, run.progress.step) == (int(rank), int(step)) and not marker.exists():
            marker.touch()
            FAULTS[kind]()


if args.faults:
    commit_each_save_at_once()
run = {"verbose": True, "resume": False, "timeout": args.timeout, "engine": args.engine, "seed": args.seed}
train = toy.loader(num_workers=1, persistent_workers=True)
toy.train(args.out, run=run, before=before, train=train, epochs=6, save_every=5)
