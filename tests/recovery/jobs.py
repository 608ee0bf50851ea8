"""Jobs in which a step changes all kinds of state before its update. Each calls `fault` at several points of a step."""

import csv
import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import resumable as rs
from tests.support import toy
from tests.support.devices import DEVICE
from tests.support.faults import never
from tests.support.ranks import rank

LEAVE_OUT = ["*fault*"]


class Restless(nn.Module):
    """Its output depends on all that its earlier forward passes have left, which differs between the ranks."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Linear(6, 1))
        self.register_buffer("scratch", torch.zeros(4), persistent=False)
        self.calls = 0
        self.trace = torch.zeros(4, device=DEVICE)
        self.dice = random.Random(3)

    def forward(self, x):
        if self.training:
            self.calls += 1
            self.trace.lerp_(x.mean(0), 0.3)
            self.scratch.add_(x[0])
        return self.layers(x + self.trace + self.scratch / 9) * (1 + self.calls / 50 + self.dice.random() / 9)


def rows(count=24):
    return torch.arange(count * 4.0).reshape(count, 4).sin()


class Rows(IterableDataset):
    """A stream with a state of its own, which shares itself out."""

    def __init__(self, ranks):
        self.ranks = ranks
        self.place = 0

    def __iter__(self):
        own = rows()[rank() :: self.ranks]
        while self.place < len(own):
            self.place += 1
            yield own[self.place - 1] + torch.rand(4)
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Countdown:
    """A sampler whose order depends on how often it has run."""

    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(np.random.default_rng(self.passes).permutation(24).tolist())


def data_of(kind, ranks):
    if kind == "stream":
        return rs.Loader(Rows(ranks), batch_size=3)
    return rs.Loader(rows(), Countdown() if kind == "sampler" else None, batch_size=3)


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.02)


def fitting(path, fault=never, data="indexed", model=Restless, run=None, loss=None, **options):
    """Eight steps. `fault` is called before and after each forward pass, also in the two validations."""

    def usual_loss(model, batch):
        fault()
        value = model(batch).square().mean()
        fault()
        return value

    with toy.open_run(path, leave_out=LEAVE_OUT, **run or {}) as opened:
        defaults = {"valid": rs.Loader(rows(6), batch_size=3), "epochs": 2, "micro_batches": 2, "optimizer": adam}
        opened.fit(model(), loss or usual_loss, train=data_of(data, opened.ranks), **defaults | options)


def own_loop(path, fault=never, run=None):
    """Two optimizers, of which the first has had its update when the second half of a step fails."""
    with toy.open_run(path, leave_out=LEAVE_OUT, **run or {}) as opened:
        model, optimizer = opened.prepare(Restless(), adam)
        critic, critics_optimizer = opened.prepare(nn.Linear(4, 1), adam)
        seen = opened.track("seen", {"sum": torch.zeros(4, device=DEVICE), "sizes": list(range(70))})
        with open(f"{path}.{rank()}.csv", "a") as file:
            opened.track("rows", file)
            for step in opened.steps(rs.Loader(rows(), batch_size=3), epochs=2, micro_batches=2):
                optimizer.param_groups[0]["lr"] *= 0.9
                file.write(f"{step.number}\n")
                fault()
                model.eval()
                for batch in step:
                    seen["sum"] += batch.sum(0)
                    seen["sizes"].append(len(batch))
                    fault()
                    step.backward((critic(batch) - model(batch).detach()).square().mean(), critics_optimizer)
                model.train()
                step.update(critics_optimizer)
                for batch in step:
                    step.backward((model(batch) - critic(seen["sum"]) / len(seen["sizes"])).square().mean(), optimizer)
                    fault()
                step.update(optimizer, ends_step=True)


class Meter:
    def __init__(self):
        self.total = 0.0


def protected(path, fault=never):
    """A script as people write them. Returns all that it has computed."""
    run = rs.protect(path, seed=1, verbose=False, leave_out=LEAVE_OUT)
    model = Restless().to(DEVICE)
    loader = DataLoader(rows()[rank() :: 2], batch_size=3, shuffle=True)
    if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = adam(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)
    seen = 0
    losses = []
    scores = []
    with open(f"{path}.{rank()}.csv", "a") as file:
        writer = csv.writer(file)
        for epoch in run.loop(range(2)):
            meter = Meter()
            for x in run.loop(loader):
                seen += len(x)
                x *= 2
                writer.writerow([epoch, seen])
                fault()
                optimizer.zero_grad()
                loss = model(x.to(DEVICE)).square().mean() * (1 + meter.total / 9)
                meter.total += loss.item()
                losses.append(loss.item())
                fault()
                loss.backward()
                fault()
                optimizer.step()
                scheduler.step()
            model.eval()
            scores.append(meter.total)
            fault()
            model.train()
    run.close()
    return rs.bundle.digest([seen, losses, scores, model.state_dict()])


def written(path, ranks=1):
    return [path.with_name(f"{path.name}.{number}.csv").read_text() for number in range(ranks)]
