"""A resume notices what changes the experiment, and is not refused for what does not."""

import dataclasses
import functools
import importlib
import itertools
import logging
import os
import random
import signal
import sys
import time
import types

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import Subset

import resumable as rs
from tests.support import toy
from tests.support.cases import sample
from tests.support.errors import all_fail, in_order, raises
from tests.support.ranks import attempt, on_ranks


def with_config(path, config, steps, run=None, **options):
    toy.train(path, run={"config": config, **(run or {})}, max_steps=steps, valid=None, **options)


@pytest.mark.parametrize("name", ["timeout", "time_limit", "engine", "workers", "num_workers", "resume", "save_every"])
def test_a_nested_key_that_only_shares_an_options_name_is_a_setting(tmp_path, name):
    for path, value in ("a", 100), ("b", 200):
        with_config(tmp_path / path, {"env": {name: value}, name: value}, 1)
    assert rs.diff(tmp_path / "a", tmp_path / "b").settings.keys() - {"config.engine"} == {f"config.env.{name}"}
    with raises(rs.SettingsChanged, in_order(f"config.env.{name}", 100, 200)):
        with_config(tmp_path / "a", {"env": {name: 200}, name: 100}, 2)
    with_config(tmp_path / "a", {"env": {name: 100}, name: 200}, 2)


def test_a_nested_key_that_is_passed_on_as_that_option_is_free(tmp_path):
    for steps, (resume, workers, every, limit) in enumerate([(False, 0, 5, None), (True, 1, 7, "2h")], 1):
        config = {"trainer": {"resume": resume, "save_every": every, "time_limit": limit}, "data": {"workers": workers}}
        run = {"resume": resume, "time_limit": limit}
        with_config(tmp_path, config, steps, run, save_every=every, train=toy.loader(num_workers=workers))


class Noise:
    def __init__(self, strength, inner=None):
        self._strength, self.inner, self.myself = strength, inner, self

    def apply(self, x):
        return x


class Focal(nn.Module):
    def __init__(self, gamma):
        super().__init__()
        self.gamma, self.layer = gamma, nn.Linear(2, 2)


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def scaled(factor):
    return lambda x: x * factor


def compiled(source):
    return eval(compile(source, __file__, "eval"))


HOLDERS = {
    "object": Noise,
    "nested in a list": lambda value: [Noise(0, {"deep": [Noise(value)]})],
    "slots": Slotted,
    "array": lambda value: Noise(np.full(3, value)),
    "own module": Focal,
    "library module": lambda value: nn.Sequential(nn.CrossEntropyLoss(label_smoothing=value / 10)),
    "class": lambda value: type("Settings", (), {"rate": value}),
    "method": lambda value: Noise(value).apply,
    "partial": lambda value: functools.partial(print, Noise(value)),
    "closure": scaled,
    "default": lambda value: lambda x, factor=value: x * factor,
    "constant": lambda value: compiled(f"lambda x: x * {value}"),
    "operator": lambda value: compiled(f"lambda x: x {'+-'[value - 1]} 1"),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_what_an_object_or_a_function_in_the_config_holds_is_a_setting(tmp_path, holder):
    for steps in 1, 2:
        with_config(tmp_path, {"model": {"part": HOLDERS[holder](1)}}, steps)
    changed = {"model": {"part": HOLDERS[holder](2)}}
    with raises(rs.SettingsChanged, "config.model.part()"):
        with_config(tmp_path, changed, 3)
    with_config(tmp_path, changed, 3, {"may_change": ["model.part"]})


def test_objects_that_are_no_settings_do_not_stop_a_resume(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    for steps in 1, 2:
        args = types.SimpleNamespace(resume=steps > 1, out=str(tmp_path / "run"), api_key=f"dummy-key-{steps:04d}")
        with SummaryWriter(tmp_path / str(steps)) as writer:
            config = {"log": logging.getLogger("a"), "writer": writer, "noise": Noise(1, vars(args)), "act": torch.relu}
            with_config(tmp_path / "run", config | {"dice": Noise(random.Random())}, steps)
    assert "dummy-key" not in str(rs.read(tmp_path / "run").starts)


def test_edited_code_is_named_and_the_run_goes_on(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tmp_path)
    (file := tmp_path / "my_network.py").write_text("WIDTH = 1")
    monkeypatch.setitem(sys.modules, "my_network", importlib.import_module("my_network"))
    for steps in 1, 2, 3, 4:
        if steps == 3:
            file.write_text("WIDTH = 2")
        toy.train(tmp_path / "run", max_steps=steps)
    assert [str(file) in str(start["notes"]) for start in rs.read(tmp_path / "run").starts] == [
        False,
        False,
        True,
        False,
    ]
    capsys.readouterr()
    file.write_text("WIDTH = 3")
    toy.train(tmp_path / "run", max_steps=4)  # It has finished, so its result is that of the earlier code.
    assert str(file) in capsys.readouterr().err


@dataclasses.dataclass
class Boxed:
    inner: object


FORMS = {
    "object": Noise,
    "slots": Slotted,
    "namespace in a dataclass": lambda x: Boxed(types.SimpleNamespace(x=x)),
    "object in an object": lambda x: Noise(Noise({"x": x})),
    "floats": torch.Tensor.tolist,
    "sparse": torch.Tensor.to_sparse,
    "strings in an array": lambda x: np.array([str(number) for number in x.flatten().tolist()]),
    "image": lambda x: Image.fromarray(x.numpy()),
}


def with_batches(path, collate, scale, steps):
    with toy.open_run(path) as run:
        data = rs.Loader(list(torch.arange(32.0).view(16, 2) * scale), batch_size=2, collate_fn=collate)
        run.fit(nn.Linear(1, 1), lambda model, batch: model.bias.sum(), train=data, max_steps=steps)


@pytest.mark.parametrize("form", FORMS)
def test_other_training_data_is_refused_in_batches_of_any_make(tmp_path, form):
    def collate(rows):
        return FORMS[form](torch.stack(rows))

    for steps in 1, 2:
        with_batches(tmp_path, collate, 1, steps)
    with raises(rs.SettingsChanged, in_order("step", 3)):
        with_batches(tmp_path, collate, 2, 3)


def test_a_timing_in_the_batch_is_no_change_of_data(tmp_path):
    began = itertools.count()

    def collate(rows):
        return {"x": torch.stack(rows), "seconds": next(began) + time.process_time()}

    for steps in 1, 2:
        with_batches(tmp_path, collate, 1, steps)
    with pytest.raises(rs.SettingsChanged):
        with_batches(tmp_path, collate, 2, 3)


class Louder(toy.Sequences):
    def __getitem__(self, index):
        index, frames = super().__getitem__(index)
        return index, 10 * frames


class Unseeded(toy.Sequences):
    def __getitem__(self, index):
        index, frames = super().__getitem__(index)
        return index, frames + np.random.default_rng().random()


def test_replaced_validation_data_is_refused_until_named_and_then_scored_afresh(tmp_path):
    toy.train(tmp_path, epochs=1, valid=toy.loader(toy.Sequences(11)))
    toy.train(tmp_path, epochs=2, valid=toy.loader(toy.Sequences(11), batch_size=5, num_workers=1))
    replaced = {"epochs": 3, "valid": toy.loader(Louder(11)), "loss": lambda *both: toy.loss(*both).loss + 9}
    with raises(rs.SettingsChanged, "'valid'"):
        toy.train(tmp_path, **replaced)
    toy.train(tmp_path, run={"may_change": ["valid"]}, **replaced)
    assert rs.read(tmp_path).progress.best_step == rs.read(tmp_path).info("best")["step"] == 18


def test_validation_data_that_is_never_the_same_twice_does_not_stop_a_resume(tmp_path):
    for epochs in 1, 2:
        toy.train(tmp_path, epochs=epochs, valid=toy.loader(Unseeded(11)))


def validating_by_hand(path, steps, data, **options):
    with toy.open_run(path, **options) as run:
        model, _ = run.prepare(toy.Net(), toy.adamw)
        for step in run.steps(toy.loader(), max_steps=steps):
            for batch in step:
                step.backward(toy.loss(model, batch))
            step.update()
            run.validate(model, toy.loss, toy.loader(data or toy.Sequences(4 + step.number)))


@pytest.mark.slow
def test_validation_data_in_an_own_loop_is_compared_on_every_rank(tmp_path):
    on_ranks(2, validating_by_hand, tmp_path, 2, toy.Sequences(11))
    all_fail(2, [rs.SettingsChanged, "'valid'"], validating_by_hand, tmp_path, 3, Louder(11))
    on_ranks(2, validating_by_hand, tmp_path, 3, Louder(11), may_change=["data"])
    assert rs.read(tmp_path).progress.best_step == 3


def test_a_loop_that_chooses_other_data_for_each_validation_resumes(tmp_path):
    for steps in 1, 2, 3, 4:
        validating_by_hand(tmp_path / "resumed", steps, None)
    validating_by_hand(tmp_path / "unbroken", 4, None)
    assert toy.outcome(tmp_path / "resumed") == toy.outcome(tmp_path / "unbroken")


class Curriculum(torch.utils.data.Dataset):
    epoch = 0

    def __len__(self):
        return 16

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return torch.full((2,), (index + 1) / 16 * (1 + self.epoch))


def split_from_one_set(path, signal_at=None, every=None, fail_in_closing=False):
    """The training set's epoch reaches the validation set, and the score reaches the weights."""
    with toy.open_run(path) as run:

        def loss(model, x):
            if model.training and run.progress.step + 1 == signal_at:
                os.kill(os.getpid(), signal.SIGTERM)
            if fail_in_closing and run.progress.step == 6:
                raise ZeroDivisionError
            return model(x).square().mean()

        whole = Curriculum()
        run.fit(
            nn.Linear(2, 1),
            loss,
            scheduler=lambda optimizer: torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0),
            train=rs.Loader(Subset(whole, range(8)), batch_size=2),
            valid=rs.Loader(Subset(whole, range(8, 16)), batch_size=2),
            validate_every=every,
            micro_batches=2,
            epochs=3,
        )


@pytest.mark.parametrize("every", sample([None, 1, 3], quick=[1]))
@pytest.mark.parametrize("signal_at", [3, 4, 6])
def test_an_owed_validation_sees_the_epoch_that_it_would_have_seen(tmp_path, every, signal_at):
    split_from_one_set(tmp_path / "unbroken", every=every)
    with toy.until_preempted(by="SIGTERM"):
        split_from_one_set(tmp_path / "stopped", signal_at, every)
    split_from_one_set(tmp_path / "stopped", every=every)
    assert toy.outcome(tmp_path / "stopped") == toy.outcome(tmp_path / "unbroken")


def test_so_does_a_closing_validation(tmp_path):
    split_from_one_set(tmp_path / "unbroken", every=4)
    with pytest.raises(ZeroDivisionError):
        split_from_one_set(tmp_path / "stopped", every=4, fail_in_closing=True)
    split_from_one_set(tmp_path / "stopped", every=4)
    assert toy.outcome(tmp_path / "stopped") == toy.outcome(tmp_path / "unbroken")


@pytest.mark.slow
def test_so_does_every_rank(tmp_path):
    on_ranks(2, split_from_one_set, tmp_path / "unbroken", every=1)
    for signal_at in 3, 4:
        assert [error.code for error in attempt(2, split_from_one_set, tmp_path / "stopped", signal_at, 1)] == [75, 75]
    on_ranks(2, split_from_one_set, tmp_path / "stopped", every=1)
    assert toy.outcome(tmp_path / "stopped") == toy.outcome(tmp_path / "unbroken")
