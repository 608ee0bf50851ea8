"""A wrapped loader that the script reads with `next`, beside a loop over steps."""

import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from resumable.data.cursor import Cursor
from resumable.data.passes import PassKeys, choose_pass
from resumable.errors import ResumableError
from resumable.integrations.loops.level import Level, Site
from resumable.integrations.loops.variables import attributes_of_self, is_small
from resumable.integrations.session import Session
from resumable.objects.frames import Variable, key_of_local, read_variables, set_local

# A script may look at a few batches before its loops. One that takes more has a loop that is not wrapped.
_MOST_ITEMS_OUTSIDE = 8


class SideReader:
    """Reads a wrapped iterable for `next`.

    Args:
        cursor: At the beginning of a pass.
        site: Where its first item is asked for.
        after_draw: Is called after each item.
    """

    def __init__(self, cursor: Cursor, site: Site, after_draw: Callable[[], None]) -> None:
        self.generators = site.generators
        self._cursor = cursor
        self._after_draw = after_draw

    def take(self) -> Any:
        """The next item."""
        try:
            return next(self._cursor)
        finally:
            self._after_draw()

    def drop(self) -> None:
        """End the data's workers."""
        self._cursor.close()

    def capture(self) -> dict[str, Any]:
        """Its position, with the counters of the generators around it."""
        variables = read_variables(self.generators).items()
        return {
            "keys": list(self._cursor.keys),
            "index": self._cursor.index,
            "data_at_start": self._cursor.capture_start(),
            "variables": {
                key: each.value for key, each in variables if each.namespace is None and is_small(each.value)
            },
        }

    def move_to(self, saved: Mapping[str, Any]) -> None:
        """Go on from a position that `capture` has `saved`."""
        self.drop()
        self._cursor = Cursor(self._cursor.data, PassKeys(*saved["keys"]), saved["index"], saved["data_at_start"])
        for frame in self.generators:
            for name in frame.f_code.co_varnames[frame.f_code.co_argcount :]:
                if (key := key_of_local(frame, name)) in saved["variables"]:
                    set_local(frame, name, saved["variables"][key])


class SideReaders:
    """A run's side readers. Each is saved under the variable that holds it, or holds the generator that reads it.

    Args:
        session: The run.
        levels: The loops that are running. The list is the caller's, and changes.
    """

    def __init__(self, session: Session, levels: Sequence[Level]) -> None:
        self._session = session
        self._levels = levels
        self._by_holder: weakref.WeakValueDictionary[int, SideReader] = weakref.WeakValueDictionary()
        self._waiting: dict[int, tuple[Any, Mapping[str, Any]]] = {}  # For holders that have not been read yet.

    def begin(self, iterable: Any, iterator_id: int, site: Site) -> SideReader:
        """Begin to read an `iterable`, for the iterator with this `iterator_id`, which is first asked at a `site`."""
        reader = SideReader(Cursor(choose_pass(iterable), self._session.keys.of_side_pass()), site, self._after_draw)
        self._session.state.note_use(iterable)
        for holder in iterator_id, *map(id, site.generators):
            self._by_holder[holder] = reader
            if holder in self._waiting:
                reader.move_to(self._waiting.pop(holder)[1])
        return reader

    def holds_one(self, value: Any) -> bool:
        """Whether `value` holds a reader."""
        return _holder(value) in self._by_holder or _holder(value) in self._waiting

    def capture(self, variables: Mapping[str, Variable]) -> dict[str, Any]:
        """By key, the position of the reader in each of some `variables` that has one."""
        stored = {}
        for key, value in _iterators_in(variables):
            if _holder(value) in self._waiting:
                stored[key] = self._waiting[_holder(value)][1]
            elif reader := self._by_holder.get(_holder(value)):
                stored[key] = reader.capture()
        return stored

    def restore(self, stored: Mapping[str, Any], variables: Mapping[str, Variable]) -> None:
        """Move the readers in some `variables` to their `stored` positions, now or when they are first read."""
        for key, value in _iterators_in(variables):
            if key not in stored:
                continue
            if reader := self._by_holder.get(_holder(value)):
                reader.move_to(stored[key])
            else:
                self._waiting[_holder(value)] = value, stored[key]

    def _after_draw(self) -> None:
        keys = self._session.keys
        keys.seed_after_draw()
        if not self._levels and keys.draws > _MOST_ITEMS_OUTSIDE:
            raise ResumableError(
                "The items of run.loop(...) are taken outside any wrapped `for` statement, so the run could never "
                "save. Wrap the loop that takes the steps, as in `for step in run.loop(range(steps)):`. Write a "
                "`while` loop or a comprehension as such a statement.",
                kind="no_loop",
            )


def _iterators_in(variables: Mapping[str, Variable]) -> Iterator[tuple[str, Any]]:
    values = itertools.chain(
        ((key, variable.value) for key, variable in variables.items()),
        ((f"{key}.{name}", value) for key, name, value in attributes_of_self(variables)),
    )
    return ((key, value) for key, value in values if issubclass(type(value), Iterator))


def _holder(value: Any) -> int:
    return id(value.gi_frame if inspect.isgenerator(value) else value)
