"""One running loop, and its position."""

import itertools
import linecache
import re
import time
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from resumable.data.cursor import Cursor
from resumable.data.lazy_batches import harmless_fingerprint
from resumable.data.passes import Pass, PassKeys
from resumable.objects.control_flow import ForLoop, for_loop_at, instruction_of
from resumable.objects.frames import is_generator
from resumable.objects.ownership import is_users_frame, package_of_frame
from resumable.storage.bundle.state_tree import is_storable

NO_ITEM: Any = object()
_RETURN = re.compile(r"\breturn [^#\n]*[^#\s]")


class Site(NamedTuple):
    """Where in the script an item is asked for.

    Args:
        frame: The function or the module that asks.
        loop: Its `for` statement, or None if it asks in another way.
        generators: The frames of those that pass the item on to it, such as tqdm's, innermost first.
    """

    frame: types.FrameType
    loop: ForLoop | None
    generators: list[types.FrameType]

    @classmethod
    def of(cls, caller: types.FrameType) -> "Site":
        """Find the site from the frame of the `caller` of `next`."""
        generators = []
        while is_generator(caller) and caller.f_back:
            generators.append(caller)
            caller = caller.f_back
        return cls(caller, for_loop_at(caller.f_code, caller.f_lasti), generators)

    @property
    def name(self) -> str:
        """What tells it from others, also after the script has been edited."""
        return self.frame.f_code.co_qualname

    @property
    def key(self) -> tuple[types.CodeType, int]:
        """What tells its `for` statement from all others in this process."""
        assert self.loop
        return self.frame.f_code, self.loop.head

    @property
    def is_asking(self) -> bool:
        """Whether its `for` statement is asking for an item now."""
        return self.loop is not None and self.frame.f_lasti == self.loop.head

    @property
    def line(self) -> str:
        """Where it is, for a message."""
        return f"line {self.frame.f_lineno} of {self.frame.f_code.co_filename}"

    def own_return(self) -> str | None:
        """If the function is at a `return` statement that differs from its last one, that statement."""
        code = self.frame.f_code
        last_line = max(line for *_, line in code.co_lines() if line)
        here = _RETURN.search(linecache.getline(code.co_filename, self.frame.f_lineno))
        last = _RETURN.search(linecache.getline(code.co_filename, last_line))
        return here[0] if here and not (last and last[0] == here[0]) else None

    def frames_up_to(self, outer: "Site | None") -> list[types.FrameType]:
        """The frames with the script's variables, from this site up to an `outer` one or just its own."""
        frames = [*self.generators, self.frame]
        if outer:
            frames += itertools.takewhile(lambda frame: frame is not outer.frame, callers_of(self.frame))
        own = package_of_frame(self.frame)  # The script may be part of an installed package.
        return [frame for frame in frames if is_users_frame(frame) or package_of_frame(frame) == own]


def callers_of(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    """A `frame`, and those that have led to it."""
    while frame is not None:
        yield frame
        frame = frame.f_back


class Level:
    """A loop that has been entered.

    Args:
        site: Its `for` statement.
        outer: The loop around it, if there is one.
        place: A key for where it is among all the run's loops.
        data: What it goes through.

    Attributes:
        index: How many of its iterations are over.
        item: The next one's item, from when it is drawn until the script gets it.
        ending: None while it runs. Then "exhausted", "left" after a `break`, or "failed".
        inner: For each loop that has ended in the present iteration, what a resume needs in order to pass it.
        has_inner: Whether any of its iterations has had a loop inside.
        at_entry: The milestone from when it was entered, if a resume must draw its items again.
        at_iteration: The one from when the present iteration began.
        groups: How many groups of objects there were once it had been entered.
        outputs: The names of the files that it writes, each with whether the present iteration has opened it.
        record: If it had ended before the checkpoint that the script is on its way to, what that says of it.
        is_after_step: Whether a step has ended since the run last had the chance to save.
        is_saved: Whether it has ended, and the checkpoint that this start goes on from says so already.
        first_items: Until its second item, the check of what stands around it.
        first_step: How many steps were over when the present iteration began. None between iterations.
        first_hook: The number that torch would have given to a hook then.
        failure: The error from drawing the next item, which waits until the step before it has been recorded.
        older: What existed when the present iteration began, or its last inner loop ended.
    """

    def __init__(self, site: Site, outer: "Level | None", place: int, data: Pass) -> None:
        self.site = site
        self.place = place
        self.data = data
        self.frames = site.frames_up_to(outer.site if outer else None)
        self.loops = {frame: loop for frame in self.frames if (loop := for_loop_at(frame.f_code, frame.f_lasti))}
        self.index = 0
        self.item = NO_ITEM
        self.seconds_waited = 0.0
        self.ending: str | None = None
        self.inner: list[dict[str, Any]] = []
        self.has_inner = False
        self.at_entry: dict[str, Any] = {}
        self.at_iteration: dict[str, Any] = {}
        self.groups = 0
        self.outputs: list[tuple[str, bool]] = []
        self.record: dict[str, Any] | None = None
        self.is_after_step = False
        self.is_saved = False
        self.first_items: Any = None
        self.first_step: int | None = None
        self.first_hook = 0
        self.failure: BaseException | None = None
        self.older: Any = None
        self._cursor: Cursor | None = None

    @property
    def limit(self) -> int | None:
        """Where it ends, if it goes through a range. That is where a script has its number of epochs or steps."""
        iterable = self.data.iterable
        return iterable.stop if type(iterable) is range else None

    def open(self, keys: PassKeys, saved_start: Mapping[str, Any] | None = None) -> None:
        """Draw the item at `index`, under some `keys`. At a resume, the data first goes back to its `saved_start`."""
        self._cursor = Cursor(self.data, keys, self.index, saved_start)
        self.draw()

    def draw(self) -> None:
        """Take the next item from the data, or note that there is none."""
        assert self._cursor
        began = time.perf_counter()
        self.item = NO_ITEM
        self.item = next(self._cursor, NO_ITEM)
        self.seconds_waited = time.perf_counter() - began
        if self.item is NO_ITEM:
            self.ending = "exhausted"

    def hand_over(self) -> Any:
        """Return the item, and keep no hold on it."""
        if self.failure:
            raise self.failure
        item = self.item
        self.item = NO_ITEM
        return item

    def close(self) -> None:
        """End the data's workers."""
        if self._cursor:
            self._cursor.close()

    def is_running(self, stack: set[types.FrameType]) -> bool:
        """Whether the script, which has these frames on its `stack`, is inside this loop's body."""
        frame, loop, generators = self.site
        assert loop
        is_inside = instruction_of(frame) in loop.inside or any(each in stack for each in generators)
        return self.ending is None and frame in stack and is_inside

    def mark(self) -> dict[str, Any]:
        """A copy of its attributes. A step may write to its item, so that is left out if it can be drawn again."""
        return {**vars(self), "inner": self.inner.copy(), "item": NO_ITEM if self.data.can_seek else self.item}

    def capture(self) -> dict[str, Any]:
        """Its position, for a checkpoint."""
        stored = {
            "name": self.site.name,
            "index": self.index,
            "ending": self.ending,
            "inner": self.inner,
            "has_inner": self.has_inner,
            "at_entry": self.at_entry,
            "at_iteration": self.at_iteration,
            "data_at_start": self._cursor.capture_start() if self._cursor else {},
            "return": self.site.own_return() if self.ending == "left" else None,
            "first": self.data.first,
        }
        if self.item is not NO_ITEM:
            stored["next"] = harmless_fingerprint(self.item)
            if not self.data.can_seek and is_storable(self.item):  # Drawing it again may give another.
                stored["item"] = self.item
        return stored
