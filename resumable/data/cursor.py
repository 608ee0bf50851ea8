"""A place in one pass over a script's data."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from resumable.data.pass_start import PassStart
from resumable.data.passes import Items, Pass, PassKeys


class Cursor:
    """Takes the items of one pass. Nothing is read until the first is asked for.

    Args:
        data: What it goes through.
        keys: For the pass.
        index: The number of the first item to take.
        saved_start: At a resume, what `capture_start` has given for this pass.
    """

    def __init__(
        self, data: Pass, keys: PassKeys, index: int = 0, saved_start: Mapping[str, Any] | None = None
    ) -> None:
        self.data = data
        self.keys = keys
        self.index = index
        self._saved_start = saved_start or {}
        self._start: PassStart | None = None
        self._items: Items | None = None

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self._items is None:
            with self.starting():
                return next(self)
        item = next(self._items)
        self.index += 1
        return item

    def take(self, count: int) -> list[Any]:
        """The next `count` items, or as many as there are."""
        with self.starting():
            return list(itertools.islice(self, count))

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Surround the first reads. A resumed pass gets to its place from the state that the data had at its start."""
        if self._items is not None:
            yield
            return
        self._start = self.data.note_start()
        self._items = self.data.items(self.keys, self.index)
        with self._start.for_a_moment(self._saved_start):
            yield

    def capture_start(self) -> dict[str, Any]:
        """The state that the data had when the pass began, as far as it has another now."""
        changed = self._start.capture() if self._start else {}
        merged = changed | dict(self._saved_start)
        for path in changed.keys() & self._saved_start.keys():
            if type(changed[path]) is dict:
                merged[path] = changed[path] | self._saved_start[path]
        return merged

    def close(self) -> None:
        """End the data's workers."""
        if self._items is not None:
            self._items.close()
