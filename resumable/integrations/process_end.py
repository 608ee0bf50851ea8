"""Ending runs that no `with` block surrounds: at an error that nothing catches, and when the process ends."""

import contextlib
import multiprocessing.util
import os
import sys
import threading
from types import TracebackType
from typing import Any, Protocol

from resumable.errors import Preempted


class Closable(Protocol):
    """A run that is open."""

    @property
    def is_in_loop(self) -> bool:
        """Whether one of its loops is running."""

    @property
    def has_unfinished_loop(self) -> bool:
        """Whether one of its loops has begun, and has not come to its end."""

    @property
    def is_in_own_thread(self) -> bool:
        """Whether the caller's thread is the one that runs its loops."""

    def close(self, error: BaseException | None = None) -> None:
        """End it, perhaps by an `error`."""


class _OpenRuns:
    def __init__(self) -> None:
        self.runs: list[Closable] = []
        self._watched_process: int | None = None
        self._earlier_hook: Any = None

    def add(self, run: Closable) -> None:
        if self._watched_process != os.getpid():
            self._watched_process = os.getpid()
            self.runs = []
            # Unlike a function of atexit, this also runs in a child of multiprocessing.
            multiprocessing.util.Finalize(None, self.close_all, exitpriority=100)
            # That is too late for a rescue, as concurrent.futures takes no more work then. This comes before.
            threading._register_atexit(self._close_unfinished)  # type: ignore[attr-defined]
            if shell := getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)():
                shell.events.register("post_run_cell", self._after_cell)
        if sys.excepthook != self._on_uncaught:
            self._earlier_hook = sys.excepthook
            sys.excepthook = self._on_uncaught
        self.runs.append(run)

    def close_all(self, error: BaseException | None = None) -> None:
        for run in self.runs[::-1]:
            with contextlib.suppress(Preempted):  # A late signal asks for what is happening anyway.
                run.close(error)

    def _close_unfinished(self) -> None:
        for run in self.runs[::-1]:
            if run.has_unfinished_loop and run.is_in_own_thread:
                with contextlib.suppress(Preempted):
                    run.close()

    def _on_uncaught(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        hook = self._earlier_hook
        self._earlier_hook = sys.__excepthook__  # The earlier hook may itself wrap this one.
        try:
            self.close_all(error)
        except Exception as clearer:
            error = clearer
        finally:
            hook(type(error), error, error.__traceback__)
            self._earlier_hook = hook

    def _after_cell(self, result: Any) -> None:
        """A notebook goes on after an error. Only one that has ended a loop ends the run."""
        for run in self.runs[::-1]:
            if result.error_in_exec and run.has_unfinished_loop:
                run.close(result.error_in_exec)


_open_runs = _OpenRuns()


def close_at_end(run: Closable) -> None:
    """Close a `run` when the process ends, and with the error if one ends it."""
    _open_runs.add(run)


def forget(run: Closable) -> None:
    """Note that a `run` has been closed."""
    if run in _open_runs.runs:
        _open_runs.runs.remove(run)


def close_idle_runs() -> None:
    """Close the runs that are between their loops. A script that protects another is done with them."""
    for run in _open_runs.runs[::-1]:
        if not run.is_in_loop:
            run.close()
