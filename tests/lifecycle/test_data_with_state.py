"""Checking the data at a resume leaves no trace in data sets that change as they are used."""

import os
import signal
import time

import pytest
import torch
from torch import nn
from torch.utils.data import Subset

import resumable as rs
from tests.support import toy
from tests.support.errors import raises

ROWS = torch.linspace(-3, 3, 128).sin().view(32, 4)


def squared_error(model, rows):
    return (model(rows) - rows.sum(1, keepdim=True)).square().mean()


def train(path, train, valid, each_step, loss=squared_error):
    """Its scheduler follows the score, so that the validation data shapes the weights."""
    with toy.open_run(path) as run:
        model, _ = run.prepare(
            nn.Linear(4, 1),
            lambda model: torch.optim.SGD(model.parameters(), 0.05),
            lambda optimizer: torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.6),
        )
        for step in run.steps(train, validation=rs.Validation(model, loss, valid), epochs=4):
            each_step(run, step)
            for batch in step:
                step.backward(loss(model, batch))
            step.update()


def split(data, **options):
    return rs.Loader(Subset(data, range(24)), batch_size=8, **options), rs.Loader(
        Subset(data, range(24, 32)), batch_size=2
    )


def preempt_at(number):
    return lambda run, step: step.number == number and run.preempt()


class Annealed(torch.utils.data.Dataset):
    """Its noise ends with the third epoch. If it `latches`, no earlier epoch brings it back."""

    def __init__(self, latches):
        self.latches = latches
        self.noise = 1.0

    def __len__(self):
        return len(ROWS)

    def set_epoch(self, epoch):
        if epoch >= 2:
            self.noise = 0.0
        elif not self.latches:
            self.noise = 1.0

    def __getitem__(self, index):
        return ROWS[index] * (1 + 3 * self.noise) / 3


@pytest.mark.parametrize("latches", [False, True])
@pytest.mark.parametrize("at", [5, 6, 7])
def test_an_interrupted_validation_sees_the_epoch_that_it_follows(tmp_path, latches, at):
    def send_signal(run, step):
        if step.number == at:
            os.kill(os.getpid(), signal.SIGTERM)

    train(tmp_path / "whole", *split(Annealed(latches)), preempt_at(None))
    with toy.preempted(by="SIGTERM"):
        train(tmp_path / "cut", *split(Annealed(latches)), send_signal)
    train(tmp_path / "cut", *split(Annealed(latches)), preempt_at(None))
    assert toy.outcome(tmp_path / "whole") == toy.outcome(tmp_path / "cut")


class Resized(torch.utils.data.Dataset):
    scale = 1.0

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return ROWS[index] * self.scale


def test_a_validation_set_that_the_loop_changes_by_epoch_is_the_same_set(tmp_path):
    def script(path, stop_at=None):
        valid = Resized()

        def resize(run, step):
            valid.scale = 0.25 * (step.epoch + 1)
            preempt_at(stop_at)(run, step)

        train(path, rs.Loader(ROWS, batch_size=8), rs.Loader(valid, batch_size=4), resize)

    script(tmp_path / "whole")
    with toy.preempted():
        script(tmp_path / "cut", stop_at=6)
    script(tmp_path / "cut")
    assert toy.outcome(tmp_path / "whole") == toy.outcome(tmp_path / "cut")


class OpensOnFirstUse(torch.utils.data.Dataset):
    """As with HDF5 and LMDB, a handle serves only the process that opened it."""

    owner = None

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        self.owner = self.owner or os.getpid()
        assert self.owner == os.getpid(), "a worker has inherited the handle"
        return ROWS[index]


@pytest.mark.slow
def test_workers_inherit_no_handle_from_the_check_of_the_validation_data(tmp_path):
    def loaders():
        return split(OpensOnFirstUse(), num_workers=1, persistent_workers=True)

    train(tmp_path / "whole", *loaders(), preempt_at(None))
    with toy.preempted():
        train(tmp_path / "cut", *loaders(), preempt_at(5))
    train(tmp_path / "cut", *loaders(), preempt_at(None))
    assert toy.outcome(tmp_path / "whole") == toy.outcome(tmp_path / "cut")


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_clock_reading_in_the_batch_hides_no_change_of_its_tensors(tmp_path, workers):
    def script(scale, stop_at=None):
        def timed(samples):
            return {"rows": torch.stack(samples), "loaded_at": time.time()}

        training = rs.Loader(ROWS, batch_size=8, collate_fn=timed, num_workers=workers)
        valid = rs.Loader(ROWS * scale, batch_size=8, collate_fn=timed)
        train(tmp_path, training, valid, preempt_at(stop_at), lambda model, batch: squared_error(model, batch["rows"]))

    for stop_at in (5, 6):
        with toy.preempted():
            script(scale=1, stop_at=stop_at)
    with raises(rs.SettingsChanged, "data.valid"):
        script(scale=2)
