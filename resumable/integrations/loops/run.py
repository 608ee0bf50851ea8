"""What `rs.protect` returns for a plain loop."""

import sys
import weakref
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any, TypeVar

from resumable.data.passes import StandIn
from resumable.errors import ResumableError
from resumable.integrations.loops.dispatcher import Dispatcher, Reader
from resumable.integrations.options import ProtectOptions
from resumable.lifecycle.stop_requests import BY_CALL, SAVE, Action, Request

T = TypeVar("T")


class ProtectedRun:
    """A run that a script's own loops drive. `rs.protect` makes it.

    It opens at the first loop, and ends with the script, when nothing refers to it any more, or at `close`.

    Args:
        path: The run's folder or URL.
        options: Those of `rs.protect`.

    Example:
        >>> run = rs.protect("runs/sum", verbose=False)
        >>> total = 0
        >>> for number in run.loop(range(5)):
        ...     total += number
        ...     run.log(total=total)
        >>> run.close()
        >>> rs.read("runs/sum").history("train/total")[-1]
        (5, 10.0)
    """

    def __init__(self, path: str | PathLike[str], options: ProtectOptions) -> None:
        self._dispatcher = Dispatcher(path, options)
        weakref.finalize(self, self._dispatcher.close_if_idle).atexit = False

    def loop(self, iterable: Iterable[T]) -> Iterable[T]:
        """Wrap what a `for` statement goes through, as with tqdm. At a resume, it goes on from where it was.

        Args:
            iterable: A range, a list, a `DataLoader`, a generator, or anything else that can be looped over.

        Returns:
            A stand-in for it, with its length and its attributes.
        """
        if not (hasattr(type(iterable), "__iter__") or hasattr(type(iterable), "__getitem__")):
            raise ResumableError(
                f"run.loop takes what a `for` statement goes through, but got {iterable!r:.80}. "
                "For a number of steps, write run.loop(range(steps)).",
                kind="not_iterable",
            )
        if type(iterable) is StandIn:  # It has been wrapped already.
            return iterable
        return StandIn(iterable, lambda: _LoopIterator(iterable, self, self._dispatcher))

    def log(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Record metrics in the run's history and in TensorBoard. Each is the mean over the ranks that log it.

        In a step, a name without a slash gets "train/" before it. After an epoch, values belong to its last step.

        Args:
            values: Numbers or tensors with one element, by name, such as {"valid/loss": 0.3}.
            **more: The same, as keywords.
        """
        self._dispatcher.log({**(values or {}), **more})

    def save(self) -> None:
        """Save when this step ends. As with `preempt`, it is enough that one rank calls it."""
        self._dispatcher.request(SAVE)

    def preempt(self) -> None:
        """Save when this step ends, and raise SystemExit(75). A resume goes on with the next step."""
        self._dispatcher.request(Request(Action.PREEMPT, BY_CALL))

    def close(self) -> None:
        """End the run and free its folder now. A script needs this only to read its own finished run."""
        self._dispatcher.close()


class _LoopIterator:
    """Python tells an iterator nothing of a `break`. But it drops the iterator then, which ends its life at once."""

    def __init__(self, iterable: Any, run: ProtectedRun, dispatcher: Dispatcher) -> None:
        self._iterable = iterable
        self._run = run  # It stays open while a loop may still go on.
        self._dispatcher = dispatcher
        self._reader: Reader | None = None

    def __iter__(self) -> "_LoopIterator":
        return self

    def __next__(self) -> Any:
        if self._reader is None:
            self._reader = self._dispatcher.choose_reader(self._iterable, id(self), sys._getframe(1))
        return self._reader.take()

    def __del__(self) -> None:
        if self._reader is not None:
            self._reader.drop()
