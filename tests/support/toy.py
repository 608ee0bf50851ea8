"""A small job with everything that makes a resume hard, and the comparison of two runs.

It also runs on released code, so it keeps to what the first release offers.
"""

import contextlib
import math
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import resumable as rs
from samplers import DistributedDynamicBatchSampler, StatefulDistributedSampler
from tests.support.devices import DEVICE
from tests.support.ranks import rank

OWN_PREEMPTION = "run.preempt() was called"  # The cause, as the ledger stores it.


class Sequences(torch.utils.data.Dataset):
    """Of 1 to 7 frames, augmented from all three global generators. A sample in `poisoned` is NaN."""

    def __init__(self, size=23, augment=True, poisoned=()):
        self.lengths = [1 + index * 5 % 7 for index in range(size)]
        self.augment, self.poisoned, self.reads = augment, poisoned, []

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        self.reads.append(index)
        frames = torch.sin(torch.arange(self.lengths[index] * 5.0) * (index + 1)).reshape(-1, 5)
        if self.augment:
            frames = frames * random.uniform(0.9, 1.1) + np.random.normal(0, 0.1) + 0.1 * torch.randn(frames.shape)
        return index, frames * math.nan if index in self.poisoned else frames


def collate(samples):
    ids = torch.tensor([index for index, _ in samples])
    frames = torch.cat([frames for _, frames in samples])
    return {"ids": ids, "frames": frames, "labels": torch.cat([torch.full((len(f),), i % 3) for i, f in samples])}


class Net(nn.Module):
    """Prime sizes, with tied, frozen and unused parameters. `plain` leaves out what depends on the batch's make-up."""

    def __init__(self, plain=False):
        super().__init__()
        self.first, self.second, self.tied = nn.Linear(5, 7), nn.Linear(7, 7), nn.Linear(7, 7)
        self.norm, self.dropout = (nn.Identity(), nn.Identity()) if plain else (nn.BatchNorm1d(1), nn.Dropout(0.2))
        self.head, self.unused = nn.Linear(7, 3), nn.Linear(3, 3)
        self.tied.weight = self.second.weight
        self.first.bias.requires_grad_(False)

    def forward(self, frames):
        hidden = self.dropout(self.norm(self.first(frames)[:, None])[:, 0].tanh())
        return self.head(self.tied(self.second(hidden).tanh()))


def loss(model, batch):
    logits, labels = model(batch["frames"]), batch["labels"]
    # "ids" puts each step's samples into the history.
    metrics = {"acc": (logits.argmax(1) == labels).double().mean(), "ids": rs.Sum((2 ** (batch["ids"] % 50)).sum())}
    return rs.Output(F.cross_entropy(logits, labels), len(labels), metrics=metrics, predictions=batch["ids"])


def loader(data=None, sampler="fixed", batch_size=2, **options):
    data = Sequences() if data is None else data
    if sampler == "fixed":
        return rs.Loader(data, StatefulDistributedSampler(data, batch_size), collate_fn=collate, **options)
    return rs.Loader(data, DistributedDynamicBatchSampler(data.lengths, 5 * batch_size), collate_fn=collate, **options)


def adamw(model, lr=0.02):
    groups = [[p for p in model.parameters() if (p.ndim > 1) == matrices] for matrices in (True, False)]
    return torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0.0}], lr)


def open_run(path, **options):
    # A scale that soon overflows and soon grows, so that short fp16 runs depend on it.
    scale = rs.LossScale(initial=2.0**17, growth_interval=2)
    defaults = {"seed": 1, "resume": True, "verbose": False, "device": DEVICE, "loss_scale": scale}
    return rs.Run(path, **defaults | options)


def train(path, *, run=None, model=Net, loss=loss, stop_at=None, before=None, **options):
    """`run` holds options for Run, and the rest are fit's. `before(run)` is called before each training batch."""
    with open_run(path, **run or {}) as opened:

        def watched(model, batch):
            if model.training and before:
                before(opened)
            if model.training and rank() == 0 and stop_at in ("every step", opened.progress.step + 1):
                opened.preempt()
            return loss(model, batch)

        defaults = {
            "optimizer": adamw,
            "scheduler": lambda optimizer: rs.optim.WarmupLR(optimizer, 4),
            "train": loader(),
            "valid": loader(Sequences(11, augment=False), batch_size=3),
            "epochs": 3,
            "micro_batches": 2,
            "clip_norm": 0.5,
        }
        return opened.fit(model(), watched, **defaults | options).state_dict()


@contextlib.contextmanager
def until_preempted(by=OWN_PREEMPTION):
    """The block may end in a preemption with this cause. Any other exit, such as a real SIGTERM's, goes on its way."""
    try:
        yield
    except SystemExit as ending:
        if getattr(ending, "cause", None) != by:
            raise


@contextlib.contextmanager
def preempted(by=OWN_PREEMPTION):
    """The block must end in a preemption with this cause."""
    with until_preempted(by):
        yield
        raise AssertionError("the run was not preempted")


def with_stops(script, path, *args, **options):
    """Launch a script again until it no longer calls run.preempt(). Returns the number of launches."""
    for launches in range(1, 500):
        with until_preempted():
            script(path, *args, **options)
            return launches
    raise AssertionError("the run never ends")


def train_until(path, step, **options):
    with until_preempted():
        train(path, stop_at=step, **options)
    assert rs.read(path).progress.step == step


def outcome(path):
    """All that the promise covers, bit for bit."""
    view = rs.read(path)
    best = view.progress.best_step and rs.bundle.digest(view.weights("best"))
    return {
        "status": view.status,
        "progress": view.progress,
        "skips": view.skips,
        "best": best,
        **{f"state of {name}": rs.bundle.digest(part) for name, part in view.state().items()},
        **{tag: [(step, value.hex()) for step, value in view.history(tag)] for tag in view.tags},
    }


def samples_by_step(path):
    history = rs.read(path).history("train/ids")
    return [[index for index in range(50) if int(bits) >> index & 1] for _, bits in history]


def same_bits(one, other):
    return rs.bundle.digest(dict(one)) == rs.bundle.digest(dict(other))
