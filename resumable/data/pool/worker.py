"""One of a loader's workers, as the training process sees it."""

import contextlib
import pickle
import signal
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch._utils import ExceptionWrapper

from resumable.data.pool.channel import Channel
from resumable.data.pool.launchers import Ending
from resumable.data.pool.parcels import Parcel
from resumable.data.pool.patience import Patience
from resumable.data.pool.pinning import Inbox, PinningInbox
from resumable.data.pulse import NO_SAMPLE, Pulse

_LOOK_SECONDS = 0.05
_SECONDS_TO_EXIT = 1.0
_BYTES_OF_PROGRESS = 64 << 10  # More than a loop that only logs or polls will move.
_HINTS: dict[int, str] = {
    signal.SIGKILL: ", as when memory runs out",
    signal.SIGBUS: ", as when /dev/shm is full",
}


class WorkerLost(Exception):
    """A worker has died or got stuck, and has been ended.

    Args:
        what: Completes a sentence about the worker, such as "was killed by SIGSEGV".
        place: That in its batch of the sample which it was reading, if that is known.
        advice: For an error's message, after a space.
    """

    def __init__(self, what: str, place: int | None, advice: str = "") -> None:
        super().__init__(what)
        self.what = what
        self.place = place
        self.advice = advice


class Worker:
    """A process that answers its tasks in order.

    Args:
        start: Starts the process, which gets this end of its connection.
        pulse: The process's.
        patience: The loader's.
        pins: Whether its answers go to pinned memory.

    Attributes:
        losses: How many workers in a row were lost before this one without giving an answer.
        tasks: How many it has yet to answer.
    """

    def __init__(self, start: Callable[[socket.socket], Ending], pulse: Pulse, patience: Patience, pins: bool) -> None:
        self.losses = 0
        self.tasks = 0
        self._pulse = pulse
        self._patience = patience
        self._has_answered = False
        self._has_ended = False
        pulse.place = NO_SAMPLE
        pulse.reads = 0
        pulse.long_waits = 0
        pulse.process_id = 0
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        with theirs:  # Once only the process has it, its death ends the connection.
            self._end_process = start(theirs)
        self._inbox = PinningInbox(self._channel) if pins else Inbox(self._channel)

    def ask(self, task: Any) -> None:
        """Give it one more `task`. This never waits, and does not notice a dead worker."""
        self.tasks += 1
        self._channel.send(Parcel(pickle.dumps(task)))

    def answer(self) -> Any:
        """Wait for the answer to its oldest task.

        Raises:
            WorkerLost: If the worker has died, or has shown no sign of life for too long.
        """
        try:
            seconds, answer = self._inbox.take(_LOOK_SECONDS) or self._wait()
        except EOFError:
            raise self._lost(_how_it_ended(self.end(_SECONDS_TO_EXIT))) from None
        self._patience.learn(seconds, is_first=not self._has_answered)
        self._has_answered = True
        self.tasks -= 1
        self.losses = 0
        if isinstance(answer, ExceptionWrapper):
            answer.reraise()
        return answer

    def hang_up(self) -> None:
        """Tell it to end after its present task."""
        self._pulse.must_end = True
        self._channel.hang_up()

    def end(self, seconds: float) -> int | None:
        """Kill it unless it ends within so many `seconds`. Returns its exit code, if that is known."""
        if self._has_ended:
            return None
        self._has_ended = True
        try:
            return self._end_process(seconds)
        finally:
            self._inbox.close()

    def _wait(self) -> Any:
        signs = self._signs_of_life()
        # The looks are counted, and not the clock, which also runs while the whole job is suspended.
        looks = 0
        while looks * _LOOK_SECONDS < (limit := self._limit()):
            if answer := self._inbox.take(_LOOK_SECONDS):
                return answer
            earlier_signs = signs
            signs = self._signs_of_life()
            is_alive = signs != earlier_signs or self._pulse.long_waits > 0
            looks = 0 if is_alive else looks + 1
        self.end(0)
        raise self._lost(
            f"was stuck for {limit:.3g} seconds", " If it is only slow, give the loader a longer timeout=."
        )

    def _limit(self) -> float:
        has_started = self._has_answered or self._pulse.reads > 1
        return self._patience.seconds(not has_started, self.losses)

    def _signs_of_life(self) -> tuple[int, int, int]:
        return self._pulse.reads, self._pulse.beats, _bytes_moved(self._pulse.process_id) // _BYTES_OF_PROGRESS

    def _lost(self, what: str, advice: str = "") -> WorkerLost:
        place = self._pulse.place
        return WorkerLost(what, None if place == NO_SAMPLE else place, advice)


def _bytes_moved(process_id: int) -> int:
    """How much a process has read and written, where Linux tells. It grows during a download of the user's own."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        counters = dict(line.split(": ") for line in Path(f"/proc/{process_id}/io").read_text().splitlines())
        return int(counters["rchar"]) + int(counters["wchar"])
    return 0


def _how_it_ended(exit_code: int | None) -> str:
    if exit_code is None:
        return "has died"
    if exit_code >= 0:
        return f"has exited with the code {exit_code}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-exit_code, f'signal {-exit_code}')}{_HINTS.get(-exit_code, '')}"
