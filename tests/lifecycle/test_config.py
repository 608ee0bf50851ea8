"""What a resume sees of the objects in a config: their settings, but no secret and nothing that passes."""

import dataclasses
import datetime
import functools
import inspect
import os
import re
import time
import types
import uuid
import weakref
from pathlib import Path

import pydantic
import pytest
import scipy.stats
import torch
from torch import nn

import resumable as rs
from resumable.lifecycle.config import Config, inside_objects
from resumable.storage.secrets import Redactor

SECRET = "Zq8dummy7Xw2secret9Lk4"
ROTATED = "Rt5dummy1Yb6rotated3Mn8"


def config_of(values, run="run"):
    return Config(values, Path(run), Redactor(None))


def changes(saved, present):
    """The keys that both configs have, and that differ. Inside an object, a resume compares no others."""
    saved = config_of({"part": saved}).settings
    present = config_of({"part": present}).settings
    return [key for key in saved.keys() & present.keys() if saved[key] != present[key]]


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Wrapper:
    def __init__(self, value):
        self._value = value

    def __repr__(self):
        return "Wrapper(***)"


class Database(pydantic.BaseModel):
    login: str = pydantic.Field(repr=False)


@dataclasses.dataclass
class Account:
    login: str = dataclasses.field(repr=False)


def closure(key):
    return lambda: key


MARKED_AS_SECRET = {
    "under a secret's name": lambda secret: {"api_key": Holder(value=secret)},
    "in a secret section": lambda secret: {"storage_options": {"client": Holder(value=secret)}},
    "attribute with a secret's name": lambda secret: Holder(auth=Holder(value=secret), password=secret),
    "masked wrapper": Wrapper,
    "pydantic": lambda secret: Database(login=secret),
    "dataclass": lambda secret: Holder(account=Account(secret)),
    "url": lambda secret: Holder(url=f"postgres://me:{secret}@h.invalid/db"),
}
UNMARKED = {
    "private attribute": lambda secret: Holder(_key=secret),
    "any attribute": lambda secret: Holder(value=secret),
    "list": lambda secret: Holder(pool=[secret]),
    "closure": closure,
}


@pytest.mark.parametrize("holder", MARKED_AS_SECRET | UNMARKED)
def test_no_string_in_an_object_is_stored_and_a_credential_may_be_rotated(holder):
    make = (MARKED_AS_SECRET | UNMARKED)[holder]
    for secret in SECRET, "dummy":
        assert secret not in str(config_of({"part": make(secret)}).settings)
        assert secret not in str(inside_objects("", {"part": make(secret)}))
    assert not changes(make(SECRET), make(ROTATED))


@pytest.mark.parametrize("holder", MARKED_AS_SECRET)
def test_a_marked_credential_may_be_rotated_even_if_it_is_a_word(holder):
    assert not changes(MARKED_AS_SECRET[holder]("dummy"), MARKED_AS_SECRET[holder]("other"))


def test_a_credential_that_is_a_dicts_key_is_not_stored():
    assert SECRET not in str(config_of({"part": Holder(calls={SECRET: 0})}).settings)
    assert not changes(Holder(calls={SECRET: 0}), Holder(calls={ROTATED: 0}))


class FocalLoss(nn.Module):
    def __init__(self, alpha):
        super().__init__()
        self.register_buffer("alpha", torch.tensor([alpha, 1.0]))
        self.register_buffer("queue", torch.randn(4, 4))


def subclass(value):
    return type("Settings", (type("Base", (), {"rate": value}),), {})


SETTINGS = {
    "string": lambda value: Holder(mode=["nearest", "bilinear"][value - 1]),
    "column": lambda value: Holder(key=["image", "label"][value - 1]),
    "class name": lambda value: Holder(head=["Wav2Vec2ForPreTraining", "Wav2Vec2ForMaskedLanguage"][value - 1]),
    "revision": lambda value: Holder(revision=f"{value}cc175b9c0f1b6a831c399e269772661"),
    "class weights": lambda value: nn.CrossEntropyLoss(weight=torch.tensor([1.0, value])),
    "class weights or none": lambda value: nn.CrossEntropyLoss(weight=[None, torch.ones(2)][value - 1]),
    "positive weight": lambda value: nn.BCEWithLogitsLoss(pos_weight=torch.full((2, 2), float(value))),
    "own loss": FocalLoss,
    "class attribute": lambda value: subclass(value)(),
    "inherited": subclass,
    "dict key": lambda value: Holder(chances={["flip", "crop"][value - 1]: 0.5}),
    "one of many dict keys": lambda value: Holder(chances=dict.fromkeys([value, *range(10, 30)], 0.5)),
    "keyword": lambda value: Holder(loss=functools.partial(print, **[{}, {"end": 1}][value - 1])),
    "sign": lambda value: Holder(direction=torch.tensor([(-1.0) ** value, 1.0])),
    "scipy": lambda value: scipy.stats.beta(value, 1),
    "scipy keyword": lambda value: scipy.stats.norm(scale=value),
    "torch distribution": lambda value: Holder(mix=torch.distributions.Beta(float(value), 1.0)),
    "pattern": lambda value: Holder(pattern=re.compile("a" * value)),
    "namespace": lambda value: Holder(options=types.SimpleNamespace(rate=value)),
    "round number near the clock": lambda value: Holder(tokens=int(time.time()) // 10**5 * 10**5 + value * 10**4),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_changed_setting_in_an_object_shows(setting):
    make = SETTINGS[setting]
    assert not changes(make(1), make(1))
    assert changes(make(1), make(2))


NO_SETTINGS = {
    "time": lambda: Holder(began=time.time(), laps=[time.time()], deadline=time.time() + 86400),
    "nanoseconds": lambda: Holder(began=time.time_ns(), tick=time.monotonic_ns()),
    "timer": lambda: Holder(began=time.perf_counter()),
    "captured time": lambda: closure(time.time()),
    "date": lambda: Holder(name=f"run-{datetime.datetime.now().isoformat()}", began=datetime.datetime.now()),
    "uuid": lambda: Holder(name=str(uuid.uuid4())),
    "initial weights": lambda: Holder(layer=nn.Linear(2, 2), weights=list(nn.Linear(2, 2).parameters())),
    "normalised weights": lambda: nn.utils.spectral_norm(nn.Linear(2, 2)),
    "objects as keys": lambda: Holder(seen={(each := Holder()): 1, id(each): 2}),
}


@pytest.mark.parametrize("kind", NO_SETTINGS)
def test_what_is_new_at_every_start_is_no_setting(kind):
    assert not changes(NO_SETTINGS[kind](), NO_SETTINGS[kind]())


def test_the_process_id_is_no_setting():
    assert inside_objects("", {"data": Holder(pid=os.getpid(), size=3)}) == {"data().size": 3}


class Catalog(Holder):
    @property
    def items(self):
        return [1, 2]


class Touchy(Holder):
    def __getattr__(self, name):
        raise KeyError(name)

    def __repr__(self):
        raise ZeroDivisionError


class Unreachable(dict):
    def items(self):
        raise ConnectionError


def test_what_cannot_be_read_is_passed_over_and_the_rest_is_compared():
    def make(rate):
        return Catalog(gone=weakref.proxy(Holder()), remote=Unreachable(a=1), touchy=Touchy(rate=rate), rate=rate)

    assert sorted(changes(make(1), make(2))) == ["config.part().rate", "config.part().touchy.rate"]


def test_a_string_in_an_object_is_free_if_it_is_the_folder_or_an_option(tmp_path):
    config = config_of({"args": Holder(out=str(tmp_path), engine="ddp", mode="ddp")}, tmp_path)
    assert config.free_keys({"engine": ["ddp"]}) == {"config.args().out", "config.args().engine"}


@pytest.mark.parametrize(
    ("name", "value", "given", "is_free"),
    [
        ("time_limit", 3600, "3600s", True),
        ("time_limit", 1.5, "90min", True),
        ("time_limit", 100, "3600s", False),
        ("time_limit", 3600, None, False),
        ("timeout", 10, "10min", True),
        ("timeout", 30, inspect.signature(rs.Run).parameters["timeout"].default, False),
        ("engine", 1, "ddp", False),
    ],
)
def test_a_nested_number_is_free_if_it_is_passed_on_with_a_unit(name, value, given, is_free):
    free = config_of({"trainer": {name: value}}).free_keys({name: [given]})
    assert (f"config.trainer.{name}" in free) == is_free
