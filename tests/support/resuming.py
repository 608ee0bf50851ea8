"""Running a script unbroken and with a stop after every step, and comparing the two."""

import torch
from torch import nn

import resumable as rs
from tests.support import toy
from tests.support.ranks import on_ranks


def both_ways(script, folder, **options):
    script(folder / "unbroken", stops=False, **options)
    return toy.with_stops(script, folder / "stopped", stops=True, **options)


def assert_exact(script, folder, ranks=1, **options):
    """`script(path, stops)` must call `run.preempt()` in every step if it `stops`. Returns the stopped run's view."""
    if ranks > 1:
        launches = on_ranks(ranks, both_ways, script, folder, **options)[0]
    else:
        launches = both_ways(script, folder, **options)
    assert launches == rs.read(folder / "stopped").progress.step > 3
    assert toy.outcome(folder / "stopped") == toy.outcome(folder / "unbroken")
    return rs.read(folder / "stopped")


def rows(count=12):
    return torch.arange(count * 4.0).reshape(count, 4).sin()


def small_model():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))


def square(model, batch):
    return model(batch).square().mean()


def fitting(path, stops=False, model=small_model, make_loss=lambda: square, run=None, **options):
    """Six steps of `fit` with three validations. Each launch builds its own model and loss, as a new process would."""
    defaults = {
        "train": rs.Loader(rows(), batch_size=2),
        "valid": rs.Loader(rows(4), batch_size=2),
        "optimizer": lambda model: torch.optim.Adam(model.parameters(), 0.05),
        "validate_every": 2,
        "epochs": None,
        "max_steps": 6,
        "micro_batches": 2,
        "scheduler": None,
        "clip_norm": None,
    }
    stop_at = "every step" if stops is True else stops or None
    return toy.train(path, run=run, model=model, loss=make_loss(), stop_at=stop_at, **defaults | options)
