"""Noticing a hang, in a thread on each rank.

Time alone cannot tell a hang from a long validation or a compiler. So a run has hung only if, for far longer than the
present phase has ever taken, no rank's training thread has moved from its line.
"""

import contextlib
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

from resumable.distributed.process_group import World
from resumable.distributed.signals import BY_CTRL_C, is_interactive
from resumable.errors import Hung, Preempted
from resumable.lifecycle.launch import Launch
from resumable.lifecycle.recovery import stacks
from resumable.lifecycle.recovery.hand_over import HandOver
from resumable.lifecycle.recovery.stacks import Stack

_LEAST_PATIENCE = 120.0
_FACTOR_FOR_VALIDATIONS = 5  # A script may upload files there, or wait for a service that scores its model.
_MARGIN = 10  # Times the longest that the phase has taken.
_PATIENCE_AFTER_SIGNAL = 10.0  # Most schedulers kill after 30 s, and the save needs some of that.
_TICK = 0.25
_SECONDS_TO_COMPARE = 2.0  # For the other ranks to write their stacks.
_SECONDS_TO_OBEY = 2.0  # For the training thread to raise the error itself.
_MOVING = "moving"
_STUCK = "stands still at"
_WAITING = "waits for the other ranks at"


class _Phase(NamedTuple):
    name: str
    step: int
    began: float


class Watchdog:
    """Ends a start that stands still.

    Args:
        launch: Has the run's folder, and hears the signals.
        world: The ranks.
        end_process: Saves and exits in this thread, with the error that the training thread is too stuck to raise.
        is_excused: From the training thread's frames to whether it may wait for any time, as it does for a save.

    Attributes:
        verdict: The error with which it has ended the start, if it has.
    """

    def __init__(
        self,
        launch: Launch,
        world: World,
        end_process: Callable[[BaseException], None],
        is_excused: Callable[[set[FrameType]], bool],
    ) -> None:
        self.verdict: BaseException | None = None
        self._launch = launch
        self._world = world
        self._end_process = end_process
        self._is_excused = is_excused
        self._files = HandOver(launch.path, launch.origin.start)
        self._training_thread = threading.get_ident()
        self._phase: _Phase | None = None
        self._longest: dict[str, float] = {}
        self._closed = threading.Event()
        self._right_to_end = threading.Lock()
        # Only the main thread can be interrupted, and in a notebook a loop may be waiting for its user.
        if threading.current_thread() is threading.main_thread() and not is_interactive():
            threading.Thread(target=self._watch, name="resumable-watchdog", daemon=True).start()

    @property
    def longest_step(self) -> float:
        """The most seconds that a step has taken in this start."""
        return max((seconds for name, seconds in self._longest.items() if "step" in name), default=0.0)

    def enter(self, name: str | None, step: int = 0) -> None:
        """Note that the phase with this `name` begins, in or after a `step`. With None, nothing is watched."""
        now = time.monotonic()
        if ended := self._phase:
            self._longest[ended.name] = max(self._longest.get(ended.name, 0.0), now - ended.began)
        self._phase = _Phase(name, step, now) if name else None

    def close(self) -> None:
        """Stop watching. If the watchdog is ending the process already, the training thread stays here."""
        self._phase = None
        if threading.get_ident() == self._training_thread and not self._closed.is_set():
            self._right_to_end.acquire()
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(_TICK):
            phase = self._phase
            if phase and time.monotonic() - phase.began > 2 * _TICK and (error := self._follow(phase)):
                self._end(error)

    def _follow(self, phase: _Phase) -> BaseException | None:
        """Watch a slow phase until it is over, or return the error for its hang."""
        looks = _Looks(self._training_thread, trusts_cpu=self._world.device.type == "cpu" or self._is_new(phase))
        others = _OtherRanks(self._files, self._world, every=min(_LEAST_PATIENCE, self._world.timeout, 50) / 10)
        while self._phase is phase and not self._closed.wait(_TICK):
            looks.look(self._is_excused)
            others.exchange(is_moving=looks.seconds_idle < _TICK * 2)
            if cause := self._overdue_preemption(phase, looks, others):
                return Preempted(cause)
            seconds = min(looks.seconds_idle, others.seconds_idle)
            if (others.has_verdict or self._has_run_out(phase, looks.stack, seconds)) and self._phase is phase:
                return self._report(phase, looks.stack, seconds)
        return None

    def _is_new(self, phase: _Phase) -> bool:
        return phase.name not in self._longest

    def _overdue_preemption(self, phase: _Phase, looks: "_Looks", others: "_OtherRanks") -> str | None:
        is_overdue = time.monotonic() - phase.began > 2 * self._longest.get(phase.name, 0.0)
        if not is_overdue or min(looks.seconds_still, others.seconds_idle) < _PATIENCE_AFTER_SIGNAL:
            return None
        cause = self._launch.listener.unheard_cause()
        return None if cause == BY_CTRL_C else cause  # A second Ctrl-C does the same.

    def _has_run_out(self, phase: _Phase, stack: Stack, seconds: float) -> bool:
        # A little before the collectives' own timeout, which names no rank.
        longest_wait = self._world.timeout * (1 if self._world.size == 1 else 0.6)
        if self._is_new(phase) or stack.waits_for_loader:
            return seconds >= longest_wait
        least = _LEAST_PATIENCE * (_FACTOR_FOR_VALIDATIONS if phase.name == "validation" else 1)
        patience = max(least, _MARGIN * self._longest[phase.name])
        if seconds < min(patience, longest_wait):
            return False
        # If the step has been ended before, it may only be slow.
        return seconds >= min(patience * 4 ** self._files.earlier_starts_with(_stack_ending(phase)), longest_wait)

    def _report(self, phase: _Phase, stack: Stack, seconds: float) -> Hung:
        """Write this rank's stacks, and find out from the others' which rank is stuck."""
        world = self._world
        own = f"{_WAITING if stack.waits_for_ranks and world.size > 1 else _STUCK} {stack.place}"
        first_lines = {world.rank: own}
        names = [f"rank-{rank}{_stack_ending(phase)}" for rank in range(world.size)]
        with contextlib.suppress(Exception):  # The storage may be what hangs.
            text = self._launch.settings.redactor.text(f"{own}\n\n{stacks.of_all_threads()}")
            self._files.leave(names[world.rank], text.encode(errors="replace"))
            self._files.wait_for(lambda: len(_stack_files(self._files)) >= world.size, _SECONDS_TO_COMPARE)
            for rank, name in _stack_files(self._files).items():
                first_lines[rank], *_ = self._files.read(name).decode().splitlines()

        silent = [rank for rank in range(world.size) if rank not in first_lines]
        culprits = [f"rank {rank} does not answer at all" for rank in silent]
        culprits += [f"rank {rank} {line}" for rank, line in sorted(first_lines.items()) if line.startswith(_STUCK)]
        who = "; ".join(culprits[:4]) or "all ranks wait for each other"
        where = f"step {phase.step:,}" if "step" in phase.name else f"the {phase.name} after step {phase.step:,}"
        message = (
            f"The run has hung in {where}, where nothing has moved for {seconds:.0f} s: {who}. The ranks' stacks are "
            f"in {self._files.path('*.txt')}. Start the job again to resume. If that line is only slow, raise timeout=."
        )
        return Hung(message)

    def _end(self, error: BaseException) -> None:
        self.verdict = error

        def raise_in_training_thread() -> None:
            if not self._closed.is_set():
                self.close()
                raise error

        self._launch.listener.signals.interrupt(raise_in_training_thread)
        if not self._closed.wait(_SECONDS_TO_OBEY) and self._right_to_end.acquire(blocking=False):
            self._end_process(error)


class _Looks:
    """Follows the training thread. It counts its own looks, so that a process which was suspended has lost no time.

    Attributes:
        seconds_still: For how long the thread has been at the same place.
        seconds_idle: The same, unless it has been computing there or has had a good reason to wait.
    """

    def __init__(self, thread: int, trusts_cpu: bool) -> None:
        self.stack = Stack.of(thread)
        self.seconds_still = 0.0
        self.seconds_idle = 0.0
        self._thread = thread
        # A thread that waits for a GPU spins, so there its processor time says nothing.
        self._clock = time.pthread_getcpuclockid(thread) if trusts_cpu and sys.platform == "linux" else None
        self._cpu_seconds = self._read_clock()

    def look(self, is_excused: Callable[[set[FrameType]], bool]) -> None:
        stack = Stack.of(self._thread)
        cpu_seconds = self._read_clock()
        is_still = stack.is_same_as(self.stack) and not is_excused(set(stack.frames))
        is_working = cpu_seconds - self._cpu_seconds > _TICK / 10 or stack.takes_its_time
        self.seconds_still = self.seconds_still + _TICK if is_still else 0.0
        self.seconds_idle = self.seconds_idle + _TICK if is_still and not is_working else 0.0
        self.stack = stack
        self._cpu_seconds = cpu_seconds

    def _read_clock(self) -> float:
        return 0.0 if self._clock is None else time.clock_gettime(self._clock)


class _OtherRanks:
    """In a slow phase, tells the others that this rank is moving, and hears whether any of them is.

    Attributes:
        seconds_idle: Since one of them last said so.
        has_verdict: Whether one of them has found a hang.
    """

    def __init__(self, files: HandOver, world: World, every: float) -> None:
        self.seconds_idle = 0.0
        self.has_verdict = False
        self._files = files
        self._world = world
        self._every = every
        self._next_exchange = time.monotonic() + every
        self._last_sign = b""
        self._has_moved = False

    def exchange(self, is_moving: bool) -> None:
        self.seconds_idle += _TICK
        self._has_moved |= is_moving
        if self._world.size == 1 or time.monotonic() < self._next_exchange:
            return
        with contextlib.suppress(Exception):  # The next save reports a fault that lasts.
            names = self._files.names()
            self.has_verdict = any(name.endswith(".txt") for name in names)
            if _MOVING in names and (sign := self._files.read(_MOVING)) != self._last_sign:
                self._last_sign = sign
                self.seconds_idle = 0.0
            elif self._has_moved:  # One rank's word is enough.
                self._files.leave(_MOVING, f"{self._world.rank} {time.time()}".encode())
        self._has_moved = False
        # More often once it matters, as a rank that has found a hang does not wait long for the others.
        self._next_exchange = time.monotonic() + (min(self._every, 1.0) if self.seconds_idle else self._every)


def _stack_ending(phase: _Phase) -> str:
    return f".step-{phase.step}.txt"


def _stack_files(files: HandOver) -> dict[int, str]:
    names = (name for name in files.names() if name.endswith(".txt"))
    return {int(name.removeprefix("rank-").partition(".")[0]): name for name in names}
