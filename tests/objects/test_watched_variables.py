"""A watch notices each change to the variables that a function uses."""

import pytest

from resumable.objects.slots import Variables
from resumable.objects.watch import Watch


def uses_globals():
    return RATE, LIMIT  # noqa: F821


@pytest.fixture
def namespace(monkeypatch):
    monkeypatch.setitem(globals(), "RATE", 0.5)
    monkeypatch.setitem(globals(), "LIMIT", 3)
    return globals()


def watching(function, apart_from=()):
    watch = Watch()
    Variables(function).add_to(watch, apart_from)
    watch.begin()
    assert not watch.has_changed()
    return watch


def test_a_global_that_is_replaced(namespace):
    watch = watching(uses_globals, apart_from={"RATE"})
    namespace["RATE"] = 0.25
    assert not watch.has_changed()
    namespace["LIMIT"] = 4
    assert watch.has_changed()


def test_a_global_that_is_deleted_or_gets_its_first_value(namespace):
    watch = watching(uses_globals)
    del namespace["LIMIT"]
    assert watch.has_changed()
    watch = watching(uses_globals)
    namespace["LIMIT"] = 3
    assert watch.has_changed()


def test_a_closures_variable_beside_a_global(namespace):
    count = 0
    watch = watching(lambda: (count, RATE))  # noqa: F821
    count += 1
    assert watch.has_changed()
