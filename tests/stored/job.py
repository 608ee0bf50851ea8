"""The job whose runs are kept here, one folder for each released format. It must never change.

python -m tests.stored.job tests/stored/format-N
"""

import contextlib
import json
import os
import random
import shutil
import sys
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import resumable as rs
from resumable.distributed import environment
from resumable.lifecycle.state import model_state
from resumable.tools.study.folder import Study
from samplers import DistributedDynamicBatchSampler
from tests.support import toy
from tests.support.ranks import on_ranks

LENGTHS = [1 + index * 5 % 7 for index in range(20)]


class Numbers:
    def __len__(self):
        return len(LENGTHS)

    def __getitem__(self, index):
        return torch.tensor([index, random.randrange(100)], dtype=torch.float32)


def loss(model, batch):
    # Whole numbers, which every processor gets alike.
    drawn = {"samples": (2 ** batch[:, 0]).sum(), "noise": batch[:, 1].sum(), "masks": torch.randint(100, ())}
    return rs.Output(model(batch / 100).square().mean(), metrics={name: rs.Sum(n) for name, n in drawn.items()})


def train(path, stop_at=None, engine="ddp", anonymous=False):
    def counted(model, batch):
        if run.progress.step + 1 == stop_at:
            run.preempt()
        return loss(model, batch)

    with contextlib.ExitStack() as stack:
        if anonymous:
            stack.enter_context(mock.patch.multiple("platform", node=lambda: "host", platform=lambda: "Linux"))
            stack.enter_context(mock.patch.object(environment, "_git_commit", lambda: None))
            stack.enter_context(mock.patch.object(model_state, "FROZEN_BYTES", 1))
        stack.enter_context(toy.until_preempted())
        options = {"seed": 1, "seeds": {"order": 2}, "config": {"name": "stored"}, "engine": engine, "device": "cpu"}
        run = stack.enter_context(rs.Run(path, resume=True, verbose=False, **options))
        run.track("words", {"a": (1, 2.5), "b": {3}, "c": torch.arange(3)})
        model = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 3))
        run.fit(
            rs.Model(model, freeze="0.weight", average=0.9),
            counted,
            scheduler=lambda optimizer: rs.optim.WarmupLR(optimizer, 4),
            train=rs.Loader(Numbers(), DistributedDynamicBatchSampler(LENGTHS, 12)),
            valid=rs.Loader(Numbers(), batch_size=10),
            epochs=3,
            micro_batches=2,
        )


def summary(path):
    view = rs.read(path)
    weights = {name: {key: value.tolist() for key, value in view.weights(name).items()} for name in view.bundles}
    facts = {"status": view.status, "progress": vars(view.progress), "history": view.histories(), "weights": weights}
    return json.loads(json.dumps(facts))


def draws(path):
    return json.loads(json.dumps(rs.read(path).histories(["train/samples", "train/noise", "train/masks"])))


def store(folder):
    """A study whose one cell is a fork of a run that began sharded over two ranks."""
    os.makedirs(folder)
    os.chdir(folder)
    study = Study(path=Path("study"), command=["train", "{out}", "{seed}"], variants={"only": {}}, seeds=[1], threads=1)
    study.write()
    on_ranks(2, train, "parent", 6, "fsdp", anonymous=True)
    with mock.patch.object(Path, "resolve", lambda path: path):
        rs.fork("parent", run := study.cells[0].run)
    on_ranks(1, train, run, 7, anonymous=True)
    on_ranks(1, train, "parent")
    Path("expected.json").write_text(json.dumps({"summary": summary(run), "draws": draws("parent")}))
    shutil.rmtree("parent")


if __name__ == "__main__":
    store(sys.argv[1])
