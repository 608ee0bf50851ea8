"""Noticing quickly whether any of many objects has changed. It needs no loop in Python."""

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any


class Watch:
    """Register all that is to be watched, call `begin`, and then ask `has_changed` as often as needed."""

    def __init__(self) -> None:
        self._tables: list[Mapping[str, Any]] = []
        self._getters: list[Any] = []
        self._iterables: list[Iterable[Any]] = []
        self._sized: list[Sized] = []
        self._first: tuple[list[Any], list[int]] | None = None

    def add_entries(self, table: Mapping[str, Any], names: Sequence[str]) -> None:
        """Watch which objects a `table` has under some `names`."""
        if names:
            self._tables.append(table)
            self._getters.append(operator.itemgetter(*names, names[0]))  # With two or more, it always gives a tuple.

    def add_items(self, iterable: Iterable[Any]) -> None:
        """Watch which objects an `iterable` gives."""
        self._iterables.append(iterable)

    def add_length(self, container: Sized) -> None:
        """Watch the length of a `container`."""
        self._sized.append(container)

    def begin(self) -> None:
        """Note how everything is now."""
        self._first = self._look()

    def has_changed(self) -> bool:
        """Whether anything differs from how it was at `begin`. Before that, it does."""
        if self._first is None:
            return True
        first_objects, first_lengths = self._first
        try:
            objects, lengths = self._look()
        except KeyError:
            return True
        return lengths != first_lengths or not are_identical(objects, first_objects)

    def _look(self) -> tuple[list[Any], list[int]]:
        groups = itertools.chain(map(operator.call, self._getters, self._tables), self._iterables)
        return list(itertools.chain.from_iterable(groups)), list(map(len, self._sized))


def are_identical(items: list[Any], others: list[Any]) -> bool:
    """Whether `items` and `others` are the very same objects."""
    return len(items) == len(others) and all(map(operator.is_, items, others))
