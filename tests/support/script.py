"""The toy job as a script, for launchers. Steps are slow while the file `--slow-while` exists."""

import argparse
import os
import time
from pathlib import Path

import torch

from resumable.distributed import slurm
from tests.support import toy
from tests.support.ranks import die

parser = argparse.ArgumentParser()
parser.add_argument("out")
parser.add_argument("--slow-while", type=Path)
parser.add_argument("--resume", action="store_true")
parser.add_argument("--engine", default="ddp")
parser.add_argument("--local_rank")
parser.add_argument("--pace", type=float, default=0.1)
parser.add_argument("--epochs", type=int, default=6)
parser.add_argument("--kill", type=int, nargs="*", default=[], help="the last rank dies once at each of these steps")
args = parser.parse_args()


def before(run):
    if args.slow_while and args.slow_while.exists():
        time.sleep(args.pace)
    if run.rank == run.ranks - 1 and run.progress.step in args.kill:
        marker = Path(f"{args.out}.killed-{run.progress.step}")
        if not marker.exists():
            marker.touch()
            die()


if os.environ.get("SLOW_SCONTROL"):  # As on a busy cluster, where the other ranks would be gone long before.
    requeue = slurm.requeue
    slurm.requeue = lambda asked: time.sleep(5) or requeue(asked)

torch.set_num_threads(1)
options = {"train": toy.loader(num_workers=1, persistent_workers=True), "epochs": args.epochs, "save_every": 5}
run = {"verbose": True, "resume": args.resume, "timeout": "60s", "engine": args.engine}
toy.train(args.out, run=run, before=before, **options)
