"""Opening and closing a protected run, and deciding how each of its wrapped iterables is read."""

import contextlib
import sys
import threading
import types
from collections.abc import Iterator, Mapping
from os import PathLike
from typing import Any, Protocol

import torch

from resumable.errors import Preempted, ResumableError
from resumable.integrations import process_end
from resumable.integrations.logged_values import LoggedValues
from resumable.integrations.loops.level import Level, Site, callers_of
from resumable.integrations.loops.nest import Nest
from resumable.integrations.options import ProtectOptions
from resumable.lifecycle.state.script.discovery import device_among
from resumable.lifecycle.stop_requests import Request
from resumable.objects.control_flow import is_leaving_loop
from resumable.objects.frames import raise_in, read_variables


class Reader(Protocol):
    """Gives the items of one wrapped iterable."""

    def take(self) -> Any:
        """The next item. Raises StopIteration at the end."""

    def drop(self) -> None:
        """Note that the script wants no more."""


class Dispatcher:
    """Takes all the calls of a script. It opens the run at the first loop, when the script has made its process group.

    Args:
        path: The run's folder or URL.
        options: The user's.
    """

    def __init__(self, path: str | PathLike[str], options: ProtectOptions) -> None:
        self._path = path
        self._options = options
        self._thread = threading.get_ident()
        self._nest: Nest | None = None
        self._logged_early = LoggedValues()
        self._is_closed = False

    def choose_reader(self, iterable: Any, iterator_id: int, caller: types.FrameType) -> Reader:
        """Decide how an `iterable` is read, now that a `caller` first asks the iterator with this `iterator_id`."""
        self._require_open()
        site = Site.of(caller)
        if self._nest and self._nest.has_trained and not torch.is_grad_enabled():
            return _PlainReader(iterable)  # A validation, which may run on one rank alone.
        nest = self._nest or self._open(site)
        with self.closing_on_error():
            nest.end_abandoned_loops(caller)
            if site.loop is None:
                return nest.side_readers.begin(iterable, iterator_id, site)
            level = nest.enter(iterable, iterator_id, site)
            return _LoopReader(self, nest, level) if level else _PlainReader(iterable)

    def log(self, values: Mapping[str, Any]) -> None:
        """Note some `values` for the history."""
        self._require_open()
        if self._nest:
            self._nest.session.logged.add(values, prefix="train/" if self._nest.is_in_step else "")
        else:
            self._logged_early.add(values)

    def request(self, request: Request) -> None:
        """Ask all ranks to obey a `request` when this step ends."""
        if not (self._nest and self._nest.levels):
            raise ResumableError("That belongs to a step. Call it inside a loop of run.loop(...).", kind="too_early")
        if self._nest.session.has_begun:  # Otherwise this code has run before.
            self._nest.session.lifecycle.request(request)

    @property
    def is_in_loop(self) -> bool:
        """Whether the script is inside one of the run's loops."""
        stack = set(callers_of(sys._getframe()))
        return self._nest is not None and any(level.is_running(stack) for level in self._nest.levels)

    @property
    def has_unfinished_loop(self) -> bool:
        """Whether a stage has begun, and has not come to its end."""
        return self._nest is not None and bool(self._nest.levels)

    @property
    def is_in_own_thread(self) -> bool:
        """Whether this is the script's thread. The garbage collector may call from any."""
        return threading.get_ident() == self._thread

    def close(self, error: BaseException | None = None) -> None:
        """End the run, perhaps by an `error`."""
        self._is_closed = True
        process_end.forget(self)
        if nest := self._nest:
            self._nest = None
            nest.close(error)

    def close_if_idle(self) -> None:
        """End the run, as the script no longer refers to it. If an error has ended a loop, wait to hear which."""
        if self.is_in_own_thread and not self.has_unfinished_loop:
            with contextlib.suppress(Preempted):
                self.close()

    @contextlib.contextmanager
    def closing_on_error(self) -> Iterator[None]:
        """End the run if the `with` block raises."""
        try:
            yield
        except BaseException as error:
            self.close(error)
            raise

    def _open(self, site: Site) -> Nest:
        values = [variable.value for variable in read_variables(site.frames_up_to(None)).values()]
        self._nest = Nest(self._path, self._options, device_among(values))
        self._nest.session.logged = self._logged_early
        process_end.close_at_end(self)
        return self._nest

    def _require_open(self) -> None:
        if self._is_closed:
            raise _ended()


class _LoopReader:
    """Reads for a `for` statement."""

    def __init__(self, dispatcher: Dispatcher, nest: Nest, level: Level) -> None:
        self._dispatcher = dispatcher
        self._nest = nest
        self._level = level

    def take(self) -> Any:
        level = self._level
        if self._nest.session.is_closed:
            raise _ended()
        is_running = level in self._nest.levels
        if level.ending == "exhausted" and not is_running:
            raise StopIteration
        try:  # As `closing_on_error` does, but this runs in every step.
            if not (is_running and level.site.is_asking):
                raise ResumableError(
                    f"The iterator of one run.loop(...) is read in two places, of which one is in {level.site.line}. "
                    "Let one `for` statement take all its items, or take them all with next() in a loop over steps.",
                    kind="wrapped_loop",
                )
            return self._nest.advance(level)
        except StopIteration:
            raise
        except BaseException as error:
            self._dispatcher.close(error)
            raise

    def drop(self) -> None:
        level = self._level
        if level not in self._nest.levels:
            return
        if not (is_leaving_loop(level.site.frame) and self._dispatcher.is_in_own_thread):
            level.ending = "failed"  # The script may yet catch the error.
            level.close()
            return
        try:
            with self._dispatcher.closing_on_error():
                self._nest.leave(level)
        except BaseException as error:
            raise_in(level.site.frame, error)


class _PlainReader:
    """Reads as the script would without the run."""

    def __init__(self, iterable: Any) -> None:
        self._items = iter(iterable)

    def take(self) -> Any:
        return next(self._items)

    def drop(self) -> None:
        return


def _ended() -> ResumableError:
    return ResumableError(
        "This run has ended. To go on with it, call rs.protect again, and build the model and the optimizer anew, as a "
        "script does when it is started again.",
        kind="run_ended",
    )
