"""Sharing the cases of a test between `make test` and `make soak`."""

import itertools

import pytest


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
