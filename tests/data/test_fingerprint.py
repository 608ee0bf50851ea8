import enum
import functools
import ipaddress
import logging
import uuid
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.distributions.utils import lazy_property

from resumable.data.fingerprint import fingerprint, same


class Sample:
    def __init__(self, value):
        self._value = torch.tensor([value])
        self._cache = {}

    @functools.cached_property
    def doubled(self):
        return self._value * 2

    @lazy_property
    def tripled(self):
        return self._value * 3


class InheritingSample(Sample):
    pass


class SlottedSample:
    __slots__ = ("__dict__", "value")

    def __init__(self, value):
        self.value = value

    @functools.cached_property
    def doubled(self):
        return self.value * 2


class Validated:
    def __init__(self, value):
        vars(self)["value"] = value

    @property
    def value(self):
        return vars(self)["value"]


class Channel(enum.Flag):
    LEFT = 1
    RIGHT = 2


@pytest.mark.parametrize(
    ("value", "use"),
    [
        (Path("data/1.png"), lambda path: (hash(path), str(path), path.parts)),
        (Sample(1.0), lambda sample: sample.doubled),
        (Sample(1.0), lambda sample: sample.tripled),
        (Sample(1.0), lambda sample: sample._cache.update(size=3)),
        (InheritingSample(1.0), lambda sample: sample.doubled),
        (SlottedSample(1), lambda sample: sample.doubled),
        (Channel.LEFT, lambda channel: ~channel),
        (ipaddress.ip_network("192.0.2.0/24"), lambda network: network.broadcast_address),
        (logging.Logger("samples"), lambda logger: logger.isEnabledFor(logging.INFO)),
    ],
    ids=["path", "cached", "lazy", "named cache", "inherited", "slots", "flag", "network", "logger"],
)
def test_filling_a_cache_changes_nothing(value, use):
    before = fingerprint([value, SimpleNamespace(inner=value)])
    use(value)
    assert fingerprint([value, SimpleNamespace(inner=value)]) == before


@pytest.mark.parametrize(
    "make",
    [
        lambda number: Path(f"data/{number}.png"),
        lambda number: uuid.UUID(int=number),
        lambda number: Fraction(number, 7),
        lambda number: SimpleNamespace(label=number),
        ipaddress.ip_address,
        Channel,
        Sample,
        SlottedSample,
        Validated,
    ],
)
def test_another_value_is_noticed(make):
    assert same(fingerprint([make(1)]), fingerprint([make(1)]))
    assert not same(fingerprint([make(1)]), fingerprint([make(2)]))


def test_objects_stay_out_of_the_parts_that_earlier_releases_stored():
    plain = {"x": torch.ones(3), "name": "a"}
    with_objects = fingerprint({**plain, "path": Path("a"), "sample": Sample(1.0)})
    del with_objects["extra"]
    assert with_objects == fingerprint(plain)
