"""Sharing the cases of a test between `make test`, `make soak` and the devices."""

import itertools

import pytest

from tests.support.devices import DEVICE


def exhaustive(*values, **options):
    """A case that only `make soak` runs, as the other cases cover each of its parts."""
    return pytest.param(*values, marks=pytest.mark.exhaustive, **options)


def slow(*values, **options):
    """A case that `make quick` leaves out."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def cross(*axes, always):
    """Every combination of the axes' values. `make test` runs those in `always`, which must use every value."""
    combinations = list(itertools.product(*axes))
    assert all(case in combinations for case in always)
    for place, axis in enumerate(axes):
        assert {case[place] for case in always} == set(axis), "a value would be left to the soak alone"
    return [case if case in always else exhaustive(*case) for case in combinations]


def sample(cases, quick):
    """All of `cases`, of which `make quick` runs only those in `quick`."""
    assert all(case in cases for case in quick)
    return [case if case in quick else slow(case) for case in cases]


def on_devices(cases, *chosen):
    """All of `cases` on the CPU. An accelerator runs the `chosen` ones, also those that the CPU leaves to the soak."""
    if DEVICE == "cpu":
        return cases
    known = [_values_of(case) for case in cases]
    assert all(_values_of(case) in known for case in chosen)
    return [pytest.param(*_values_of(case), marks=pytest.mark.device) for case in chosen]


def _values_of(case):
    if hasattr(case, "marks"):  # It was made by pytest.param.
        return tuple(case.values)
    return case if isinstance(case, tuple) else (case,)
