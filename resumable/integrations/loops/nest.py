"""What happens when a script's loop is entered, goes on and ends. Read `Nest.advance` first."""

import collections
import contextlib
import sys
import threading
import types
from collections.abc import Iterator, Mapping
from os import PathLike
from typing import Any, Protocol

import torch

from resumable.data.cursor import Cursor
from resumable.data.passes import choose_pass
from resumable.errors import Preempted, ResumableError
from resumable.integrations import process_end
from resumable.integrations.logged_values import LoggedValues
from resumable.integrations.loops import wrappers
from resumable.integrations.loops.level import Level, Site, callers_of
from resumable.integrations.loops.side_readers import SideReader, SideReaders
from resumable.integrations.loops.stage import Stage
from resumable.integrations.loops.way_back import WayBack, length_of
from resumable.integrations.options import ProtectOptions, patterns_in
from resumable.integrations.session import Session
from resumable.lifecycle.state.script.discovery import device_among
from resumable.lifecycle.stop_requests import Request
from resumable.objects.changes import ChangeApplier, ChangePacker
from resumable.objects.control_flow import is_leaving_loop
from resumable.objects.frames import raise_in, read_variables
from resumable.samplers import derive_key

# A script may look at a few batches before its loops. One that takes more has a loop that is not wrapped.
_MOST_ITEMS_OUTSIDE = 8
_MOST_STAGES_AT_A_SITE = 2


class Reader(Protocol):
    """Gives the items of one wrapped iterable."""

    def take(self) -> Any:
        """The next item. Raises StopIteration at the end."""

    def drop(self) -> None:
        """Note that the script wants no more."""


class Nest:
    """The loops of a run, of which those that are running are inside each other.

    Args:
        path: The run's folder or URL.
        options: The user's.
    """

    def __init__(self, path: str | PathLike[str], options: ProtectOptions) -> None:
        self._path = path
        self._options = options
        self._thread = threading.get_ident()
        self._opened: Session | None = None
        self._way_back: WayBack | None = None
        self._logged = LoggedValues()  # Until the run is open.
        self._levels: list[Level] = []
        self._stage: Stage | None = None
        self._stages: list[dict[str, Any]] = []  # Of those that have ended.
        self._side_readers = SideReaders()
        self._place: tuple[int | str, ...] = ()  # What the generators were last keyed by.
        self._draws_here = 0  # From side readers, since then.
        self._checked_sites: set[tuple[types.CodeType, int]] = set()
        self._stages_by_site: collections.Counter[tuple[types.CodeType, int]] = collections.Counter()
        self._has_trained = False
        self._is_closed = False

    @property
    def _session(self) -> Session:
        assert self._opened
        return self._opened

    # What the script asks for.

    def choose_reader(self, iterable: Any, iterator: Any, caller: types.FrameType) -> Reader:
        """Decide how a wrapped `iterable` is read, now that a `caller` asks its `iterator` for the first item."""
        site = Site.of(caller)
        self._require_open()
        if self._has_trained and not torch.is_grad_enabled():
            return _Unwrapped(iterable)  # A validation, which may run on one rank alone.
        self._open(site)
        with self._closing_on_error():
            self._end_abandoned_loops(caller)
            if site.loop is None:
                return self._new_side_reader(iterable, id(iterator), site)
            outer = self._levels[-1] if self._levels else None
            if (
                outer and outer.older is None
            ):  # No resume could get here, as nothing was noted when its iteration began.
                outer.has_inner = True
                return _Unwrapped(iterable)
            return _Looping(self, self._enter(iterable, id(iterator), site, outer))

    def log(self, values: Mapping[str, Any]) -> None:
        """Note some `values` for the history."""
        self._require_open()
        is_in_step = self._opened is not None and self._session.is_in_step and not self._levels[-1].inner
        (self._session.logged if self._opened else self._logged).add(values, prefix="train/" if is_in_step else "")

    def request(self, request: Request) -> None:
        """Ask all ranks to obey a `request` when this step ends."""
        if not self._levels:
            raise ResumableError("That belongs to a step. Call it inside a loop of run.loop(...).", kind="too_early")
        if self._session.has_begun:  # Otherwise this code has run before.
            self._session.lifecycle.request(request)

    def take(self, level: Level) -> Any:
        """Return the next item of a `level` to its `for` statement."""
        if level not in self._levels or self._session.is_closed:
            self._require_open()
            if level.ending == "exhausted":
                raise StopIteration
        assert level.site.loop
        try:
            if level not in self._levels or level.site.frame.f_lasti != level.site.loop.head:
                raise ResumableError(
                    f"The iterator of one run.loop(...) is read in two places, of which one is in {level.site.line}. "
                    "Let one `for` statement take all its items, or take them all with next() in a loop over steps.",
                    kind="wrapped_loop",
                )
            return self.advance(level)
        except StopIteration:
            raise
        except BaseException as error:
            self.close(error)
            raise

    def advance(self, level: Level) -> Any:
        """Finish the iteration that a `level` is in, if any, save if that is due, and return its next item."""
        session = self._session
        if level.first_step is not None:
            self._end_iteration(level)
        if level.ending:
            self._end_loop(level)
            raise StopIteration
        if session.has_begun:
            if not session.is_in_step and level.is_after_step:
                session.settle()
            session.state.release()
            session.begin_step()
        assert self._stage
        self._stage.begin_iteration(level, is_on_way_back=not session.has_begun)
        level.first_step = session.lifecycle.progress.step if session.has_begun else -1
        self._key(level.place, level.index)
        return level.hand_over()

    def leave(self, level: Level) -> None:
        """Note that the script has dropped the iterator of a `level`."""
        if level not in self._levels or self._session.is_closed:
            return
        if not is_leaving_loop(level.site.frame) or threading.get_ident() != self._thread:
            level.ending = "failed"  # The script may yet catch the error.
            level.close()
            return
        try:
            with self._closing_on_error():
                self._end_loops_inside(level)
                self._break(level)
        except BaseException as error:
            raise_in(level.site.frame, error)

    # Entering a loop.

    def _open(self, site: Site) -> None:
        if self._opened:
            return
        values = [variable.value for variable in read_variables(site.frames_up_to(None)).values()]
        self._opened = session = Session(self._path, self._options, device_among(values), client=self)
        session.logged = self._logged
        process_end.close_at_end(self)
        if session.checkpoint:
            with self._closing_on_error():
                self._way_back = WayBack(session, session.checkpoint)

    def _enter(self, iterable: Any, iterator_id: int, site: Site, outer: Level | None) -> Level:
        session = self._session
        place = derive_key(outer.place, outer.index, len(outer.inner)) if outer else derive_key(len(self._stages))
        level = Level(site, outer, place, choose_pass(iterable))
        self._levels.append(level)
        if outer:
            outer.has_inner = True
        else:
            self._stage = Stage(session, self._levels, patterns_in(self._options), self._side_readers, self._stage)
        assert self._stage
        self._stage.take_in(level, outer)
        self._has_trained |= any(group.found.optimizers for group in session.state.groups)
        level.data = choose_pass(iterable, session.state.loaders)
        session.state.note_use(iterable)

        if self._way_back:
            self._follow_way_back(self._way_back, level, outer, iterator_id)
            return level
        assert site.loop
        if (site.frame.f_code, site.loop.head) not in self._checked_sites:
            self._checked_sites.add((site.frame.f_code, site.loop.head))
            level.first_items = wrappers.FirstItems(iterator_id, site, is_stage=outer is None)
        if not level.data.can_seek:
            level.at_entry = self._stage.milestones.take(with_schedules=False)
        level.is_after_step = session.lifecycle.owes_validation
        level.open(session.keys.of_pass(place))
        if not session.has_begun:
            session.begin()
        return level

    def _follow_way_back(self, way: WayBack, level: Level, outer: Level | None, iterator_id: int) -> None:
        assert self._stage
        session = self._session
        depth = len(self._levels) - 1
        if not outer and len(self._stages) < len(way.stages):
            level.record = way.pass_stage(level, len(self._stages))
        elif outer:
            level.record = way.pass_inner_loop(level, outer, depth, self._stage.milestones)
        if level.record:
            level.ending = "left"
            return
        if not way.enter(level, depth, self._stage.milestones, iterator_id):
            return
        self._way_back = None
        others_go_on = any(session.world.gather(level.ending is None))
        level.is_saved = way.is_at_end_of_stage and not others_go_on and not session.lifecycle.owes_validation
        if level.ending and others_go_on:
            session.begin_step()
            self._record_step(level, samples=0)

    def _new_side_reader(self, iterable: Any, iterator_id: int, site: Site) -> SideReader:
        keys = self._session.keys.of_pass("cursor", *self._place, self._draws_here)
        reader = SideReader(Cursor(choose_pass(iterable), keys), site, after_draw=self._key_after_draw)
        self._session.state.note_use(iterable)
        self._side_readers.add(reader, iterator_id)
        return reader

    # Ending an iteration or a loop.

    def _end_iteration(self, level: Level) -> None:
        self._end_loops_inside(level)
        if self._way_back:
            raise self._way_back.lost(f"the script has come to no such loop inside that in {level.site.line}")
        if level.first_items:
            level.first_items.check_second()
            level.first_items = None
        assert self._stage
        is_step = level.first_step == self._session.lifecycle.progress.step
        self._stage.end_iteration(level)
        level.index += 1
        level.draw()
        level.is_after_step = True
        if is_step:
            self._record_step(level, level.samples)

    def _break(self, level: Level, is_late: bool = False) -> None:
        """End a loop that the script has left. If that `is_late` to be noticed, the code after the loop has run."""
        if self._way_back:
            raise self._way_back.lost(f"the script has left the loop in {level.site.line} before that")
        assert self._stage
        is_step = level.first_step == self._session.lifecycle.progress.step
        level.ending = "left"
        self._stage.end_iteration(level)
        if is_step:
            self._record_step(level, level.samples)
        self._end_loop(level, is_late)

    def _record_step(self, level: Level, samples: int) -> None:
        assert self._stage
        session = self._session
        ends_epoch = len(self._levels) > 1 or type(level.data.iterable) is not range
        any_goes_on = session.end_step(samples, level.ending is None, ends_epoch, level.seconds_waited)
        if session.lifecycle.progress.step == 1:
            self._stage.check_first_step()
        while level.ending and any_goes_on:  # This rank has run out first, and must still take part in the saves.
            session.settle()
            session.begin_step()
            any_goes_on = session.end_step(0, goes_on=False, ends_epoch=ends_epoch)

    def _end_loop(self, level: Level, is_late: bool = False) -> None:
        assert self._stage
        session = self._session
        level.close()
        if level is self._levels[0]:
            self._stages.append(level.record or self._save_stage(level))
            self._note_needs()
            self._stage.end(is_on_way_back=not session.has_begun)
            self._levels.clear()
        else:
            if session.has_begun and not (session.is_in_step or is_late):
                session.stop_if_preempted()
            self._levels.pop()
            self._stage.end_inner_loop(level, self._levels[-1])
        self._key(level.place, "end")

    def _save_stage(self, level: Level) -> dict[str, Any]:
        """The code after a stage runs again at each resume, and must then see the state that it sees now."""
        session = self._session
        has_steps = session.lifecycle.owes_validation or level.index > 0 or level.ending == "left"
        if has_steps and not level.is_saved:
            session.settle(must_save=True)
        session.state.release()
        checkpoint = session.pause()
        self._advise_on_repeats(level)
        saved = [checkpoint.start, checkpoint.step] if checkpoint and has_steps else None
        length = length_of(level) if level.ending == "exhausted" else None
        return {"name": level.site.name, "checkpoint": saved, "length": length}

    def _note_needs(self) -> None:
        if needs := [stage["checkpoint"] for stage in self._stages if stage["checkpoint"]]:
            self._session.state.description["needs"] = needs

    def _advise_on_repeats(self, level: Level) -> None:
        assert level.site.loop
        site = level.site.frame.f_code, level.site.loop.head
        self._stages_by_site[site] += 1
        if self._stages_by_site[site] == _MOST_STAGES_AT_A_SITE + 1:
            self._session.lifecycle.note(
                f"The loop in {level.site.line} is inside one that is not wrapped. So the run keeps a checkpoint for "
                "each of its passes, and a resume runs the code after each again. Wrap the outer loop in run.loop too."
            )

    def _end_loops_inside(self, level: Level) -> None:
        while self._levels[-1] is not level:
            self._break(self._levels[-1], is_late=True)

    def _end_abandoned_loops(self, caller: types.FrameType) -> None:
        """Those that a caught error has ended, or a `break` while a variable still held their iterator."""
        stack = set(callers_of(caller))
        while self._levels and not self._levels[-1].is_running(stack):
            self._break(self._levels[-1], is_late=True)

    # Randomness.

    def _key(self, *place: int | str) -> None:
        self._place = place
        self._draws_here = 0
        self._session.keys.seed(*place)

    def _key_after_draw(self) -> None:
        self._draws_here += 1
        self._session.keys.seed(*self._place, "draw", self._draws_here)
        if not self._levels and self._draws_here > _MOST_ITEMS_OUTSIDE:
            error = ResumableError(
                "The items of run.loop(...) are taken outside any wrapped `for` statement, so the run could never "
                "save. Wrap the loop that takes the steps, as in `for step in run.loop(range(steps)):`. Write a "
                "`while` loop or a comprehension as such a statement.",
                kind="no_loop",
            )
            self.close(error)
            raise error

    # As the client of the script's state.

    def capture(self, packer: ChangePacker) -> dict[str, Any]:
        """The position, the variables and the side readers. A `packer` makes plain data of any value."""
        assert self._stage
        position = {"stages": self._stages, "levels": [level.capture() for level in self._levels]}
        return position | self._stage.capture(packer)

    def restore(self, stored: Mapping[str, Any], applier: ChangeApplier) -> None:
        """Put back the variables and the side readers that were `stored`, through an `applier`."""
        assert self._stage
        self._stage.restore(stored, applier)

    # The run's end.

    @property
    def is_in_loop(self) -> bool:
        """Whether the script is inside one of these loops."""
        stack = set(callers_of(sys._getframe()))
        return not self._session.is_closed and any(level.is_running(stack) for level in self._levels)

    @property
    def has_unfinished_loop(self) -> bool:
        """Whether a stage has begun, and has not come to its end."""
        return bool(self._levels)

    def close(self, error: BaseException | None = None) -> None:
        """End the run, perhaps by an `error`."""
        self._is_closed = True
        process_end.forget(self)
        levels = list(self._levels)
        self._levels.clear()
        self._stage = None
        for level in levels:
            level.close()
        if not self._opened:
            return
        if error is None and any(level.ending == "failed" for level in levels):
            error = None if self._session.lifecycle.launch.listener.signals.cause else _LeftByError()
        if error is None and self._way_back and not self._session.is_closed and not levels:
            self._session.lifecycle.launch.console.warning(str(self._way_back.lost("the script has ended before that")))
        self._session.state.groups.clear()
        self._session.close(error)

    def close_if_possible(self) -> None:
        """End the run, as the script no longer refers to it. An error on its way may still say why."""
        if threading.get_ident() == self._thread and not self._levels:
            with contextlib.suppress(Preempted):
                self.close()

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close(error)
            raise

    def _require_open(self) -> None:
        if self._is_closed or (self._opened and self._session.is_closed):
            raise ResumableError(
                "This run has ended. To go on with it, call rs.protect again, and build the model and the optimizer "
                "anew, as a script does when it is started again.",
                kind="run_ended",
            )


class _LeftByError(Exception):
    def __init__(self) -> None:
        super().__init__("an error or sys.exit() has ended the loop")


class _Looping:
    """Reads for a `for` statement."""

    def __init__(self, nest: Nest, level: Level) -> None:
        self._nest = nest
        self._level = level

    def take(self) -> Any:
        return self._nest.take(self._level)

    def drop(self) -> None:
        self._nest.leave(self._level)


class _Unwrapped:
    """Reads as the script would without the run."""

    def __init__(self, iterable: Any) -> None:
        self._items = iter(iterable)

    def take(self) -> Any:
        return next(self._items)

    def drop(self) -> None:
        return
