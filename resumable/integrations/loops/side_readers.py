"""A wrapped loader that the script reads with `next`, beside a loop over steps."""

import contextlib
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from resumable.data.cursor import Cursor
from resumable.data.passes import PassKeys, choose_pass
from resumable.errors import ResumableError
from resumable.integrations.loops.level import Level, Site
from resumable.integrations.loops.variables import attributes_of_self, is_small
from resumable.integrations.session import Session
from resumable.objects.frames import Variable, key_of_local, read_variables, set_local

# A script may look at a few batches before its loops. One that takes more has a loop that is not wrapped.
_MOST_ITEMS_OUTSIDE = 8


class _Position(NamedTuple):
    cursor: Cursor
    taken: int
    variables: dict[str, Any]

    def capture(self) -> dict[str, Any]:
        return {
            "keys": list(self.cursor.keys),
            "index": self.taken,
            "data_at_start": self.cursor.capture_start(),
            "variables": self.variables,
        }


# By holder, the positions of the readers that have begun, and the saved ones of those that have not.
_Positions = tuple[dict[int, _Position], dict[int, tuple[Any, Mapping[str, Any]]]]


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

    def position(self) -> _Position:
        """Where it is, with the counters of the generators around it."""
        variables = read_variables(self.generators).items()
        counters = {key: each.value for key, each in variables if each.namespace is None and is_small(each.value)}
        return _Position(self._cursor, self._cursor.index, counters)

    def move_to(self, saved: Mapping[str, Any]) -> None:
        """Go on from a position that has been `saved`."""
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
        self._rewound: _Positions | None = None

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
        begun, waiting = self._rewound or (self._by_holder, self._waiting)
        return _holder(value) in begun or _holder(value) in waiting

    def capture(self, variables: Mapping[str, Variable]) -> dict[str, Any]:
        """By key, the position of the reader in each of some `variables` that has one."""
        positions, waiting = self._rewound or self._present()
        stored = {}
        for key, value in _iterators_in(variables):
            if _holder(value) in waiting:
                stored[key] = waiting[_holder(value)][1]
            elif position := positions.get(_holder(value)):
                stored[key] = position.capture()
        return stored

    def mark(self) -> None:
        """Between two steps, note where the readers are."""
        self._marked = self._present() if self._by_holder or self._waiting else ({}, {})

    def rewind(self, undo: contextlib.ExitStack) -> None:
        """Let `capture` give the positions of the `mark`, until `undo` is closed."""
        undo.callback(setattr, self, "_rewound", None)
        self._rewound = self._marked

    def restore(self, stored: Mapping[str, Any], variables: Mapping[str, Variable]) -> None:
        """Move the readers in some `variables` to their `stored` positions, now or when they are first read."""
        for key, value in _iterators_in(variables):
            if key not in stored:
                continue
            if reader := self._by_holder.get(_holder(value)):
                reader.move_to(stored[key])
            else:
                self._waiting[_holder(value)] = value, stored[key]

    def _present(self) -> _Positions:
        return {holder: reader.position() for holder, reader in self._by_holder.items()}, dict(self._waiting)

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
