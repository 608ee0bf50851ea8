"""Checks of an error by its kind and by the values that it shows, and never by its words."""

import contextlib
import re

import pytest

import resumable as rs
from tests.support.ranks import attempt


def _pattern(value):
    """A whole word or number, so that the 5 of a step is not found in 15, or in the name of a scratch folder."""
    if isinstance(value, re.Pattern):
        return value.pattern
    text = str(value)
    if isinstance(value, int | float):
        return rf"(?<![\w/.-]){re.escape(text)}(?![\w/])"
    before = r"(?<!\w)" if text[0].isalnum() else ""
    after = r"(?!\w)" if text[-1].isalnum() else ""
    return before + re.escape(text) + after


def in_order(*values):
    """Values that share a line in this order, such as a setting's name, its saved value and its present one."""
    return re.compile(".*".join(map(_pattern, values)))


def shows(text, *values):
    return all(re.search(_pattern(value), text) for value in values)


def assert_error(error, kind, *values):
    """`kind` is the kind of a ResumableError, or any error's class. The message must show each of `values`."""
    if isinstance(kind, str):
        assert isinstance(error, rs.ResumableError), repr(error)
        assert error.kind == kind, repr(error)
    else:
        assert isinstance(error, kind), repr(error)
        if issubclass(kind, rs.ResumableError):
            assert error.kind == kind.kind, repr(error)
    missing = [value for value in values if not shows(str(error), value)]
    assert not missing, f"{error!r} does not show {missing}"


@contextlib.contextmanager
def raises(kind, *values):
    """Like pytest.raises. It also works around `command.invoke`, which lets the command's errors through."""
    with pytest.raises(rs.ResumableError if isinstance(kind, str) else kind) as caught:
        yield caught
    assert_error(caught.value, kind, *values)


def all_fail(ranks, expected, function, *args, **kwargs):
    """Every rank raises the `expected` error, which is a list of its kind and its values."""
    for result in attempt(ranks, function, *args, **kwargs):
        assert_error(result, *expected)
