"""Faults that strike a data set's reads. They count in files, so that a worker's replacement knows of them."""

import itertools
import multiprocessing
import os
import signal
import time

import torch
from torch import nn
from torch.utils import data

import resumable as rs
from tests.support import sources
from tests.support.ranks import rank


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def segfault():
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)  # Without a report on standard error.
    os.kill(os.getpid(), signal.SIGSEGV)


def hang():
    time.sleep(1000)


def freeze():
    """Not even the worker's other threads answer."""
    os.kill(os.getpid(), signal.SIGSTOP)


def fail():
    raise OSError("truncated file")


class Fault:
    """Calls `act` at the first `times` reads of each of some `samples`, or with None at every read."""

    def __init__(self, folder, act, samples, times=1):
        self.folder, self.act, self.samples, self.times = folder / "strikes", act, samples, times
        self.folder.mkdir(parents=True, exist_ok=True)

    def __call__(self, number):
        if number not in self.samples or is_a_probe():
            return
        for attempt in itertools.count() if self.times is None else range(self.times):
            try:
                (self.folder / f"{number}-{attempt}").touch(exist_ok=False)
            except FileExistsError:
                continue
            return self.act()

    @property
    def strikes(self):
        return len(list(self.folder.iterdir()))


def no_fault(number):
    pass


def is_a_probe():
    """A run also reads a few samples in forks of its own, to learn about the data."""
    return multiprocessing.current_process().name.startswith("ForkProcess")


class Numbers(data.Dataset):
    """Each sample draws from all global generators, also before it fails."""

    def __init__(self, fault=no_fault):
        self.fault = fault
        self.scale = [1.0]

    def __len__(self):
        return sources.SIZE

    def __getitem__(self, index):
        sample = sources.sample(index)
        self.fault(index)
        return {**sample, "x": sample["x"] * self.scale[0]}


class NumbersInBulk(Numbers):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def shards(files, fault=no_fault):
    def decode(record):
        sample = sources.decode(record)
        fault(sample["id"])
        return sample

    return rs.Shards(f"{files}/tar/*", decode, cache=files / "cache")


def train(path, loader, valid=None, **options):
    sources.train(path, lambda done: loader, make_valid=valid and (lambda done: valid), **options)


def protected_script(path, loader, **options):
    run = rs.protect(path, seed=1, verbose=False, **options)
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    seen = []
    for _ in run.loop(range(2)):
        for batch in run.loop(loader):
            optimizer.zero_grad()
            (model(batch["x"].float()[:, None]) - 1).square().mean().backward()
            optimizer.step()
            seen.append(batch["id"].tolist())
    return {"rank": rank(), "seen": seen, **model.state_dict()}


def notes_of(path):
    return " ".join(note for start in rs.read(path).starts for note in start["notes"])
