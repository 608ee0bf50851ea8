"""Signals that ask a run to end. Its ranks note them, and its loader workers are shielded from them.

This is the one place that installs signal handlers.
"""

import atexit
import contextlib
import multiprocessing
import multiprocessing.resource_tracker
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from types import FrameType
from typing import Any

from resumable.errors import Preempted

ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_INTERRUPT = signal.SIGURG  # Hardly anything sends it, and by default it does nothing.
BY_CTRL_C = "Ctrl-C"
CAN_SHIELD_WORKERS = sys.platform == "linux"

_Handler = Callable[[int, FrameType | None], None]


@contextlib.contextmanager
def noting_signals(numbers: Iterable[int] = ENDING, *, even_if_ignored: bool = False) -> Iterator[list[int]]:
    """Note signals in a list instead of acting on them, and put the earlier handlers back afterwards.

    Call it in the main thread.

    Args:
        numbers: The signals to note.
        even_if_ignored: Whether to also note those that the process ignores, as it does SIGHUP under nohup.

    Yields:
        A list to which each signal's number is added as it arrives.
    """
    numbers = tuple(numbers)
    received: list[int] = []
    handlers = _Handlers()
    try:
        may_stay_ignored = () if even_if_ignored else numbers
        handlers.install(lambda number, frame: received.append(number), numbers, may_stay_ignored)
        yield received
    finally:
        handlers.restore()


class Signals:
    """A run's signal handlers.

    While there is work to save, a signal is only noted, in `cause`. At other times it raises `Preempted` at once.
    """

    def __init__(self) -> None:
        self.cause: str | None = None  # The first signal's name, or BY_CTRL_C.
        self._acts_at_once = False
        self._process_id = os.getpid()
        self._handlers = _Handlers()
        self._arrivals: _Arrivals | None = None
        self._interruption: Callable[[], None] | None = None

    def install(self) -> None:
        """Take over the signals in `ENDING`. Outside the main thread, where Python forbids that, do nothing."""
        if threading.current_thread() is threading.main_thread():
            # What nohup or a shell's `&` has turned off stays off.
            self._handlers.install(self._receive, ENDING, may_stay_ignored=(signal.SIGHUP, signal.SIGINT))
            self._handlers.install(self._obey_interruption, [_INTERRUPT], may_stay_ignored=())
            self._arrivals = _Arrivals()

    def unheard_cause(self) -> str | None:
        """From any thread, `cause`, or a signal that the main thread is too stuck to have heard."""
        number = self._arrivals.first_ending() if self._arrivals else None
        return self.cause or (_name_of(number) if number else None)

    def interrupt(self, action: Callable[[], None]) -> None:
        """From another thread, make the main thread call `action` before its next line, even if it sleeps or reads."""
        self._interruption = action
        signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)

    def restore(self) -> None:
        """Put back the handlers that were there before `install`."""
        if self._arrivals:
            self._arrivals.close()
            self._arrivals = None
        self._handlers.restore()
        if self.cause and not is_interactive():
            # Schedulers repeat themselves, and torch takes a while to unload. The exit code should still be ours.
            atexit.register(signal.signal, signal.SIGTERM, signal.SIG_IGN)

    def defer(self) -> None:
        """From now on only note a signal, as there is work that must be saved first."""
        self._acts_at_once = False

    def act_at_once(self) -> None:
        """From now on raise `Preempted` as soon as a signal arrives.

        Raises:
            Preempted: If a signal has been noted already.
        """
        self._acts_at_once = True
        if self.cause:
            self._acts_at_once = False  # A second signal must not interrupt the clean-up.
            raise Preempted(self.cause)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process_id:  # A child of the user's, such as a Pool's, has inherited this handler.
            self.restore()
            signal.raise_signal(number)
            return
        if not self.cause:
            self.cause = _name_of(number)
        if number == signal.SIGINT:
            # A second Ctrl-C quits. The kernel's own action needs no turn of the interpreter, but would end a notebook.
            signal.signal(number, signal.default_int_handler if is_interactive() else signal.SIG_DFL)
            if not self._acts_at_once:
                os.write(2, b"\nSaving when this step ends. Press Ctrl-C again to quit at once.\n")
        if self._acts_at_once:
            self.act_at_once()

    def _obey_interruption(self, number: int, frame: FrameType | None) -> None:
        action = self._interruption
        self._interruption = None
        if action:
            action()


@contextlib.contextmanager
def holding_interruptions() -> Iterator[None]:
    """Make a `Signals.interrupt` wait until the `with` block has ended."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [_INTERRUPT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _name_of(number: int) -> str:
    return BY_CTRL_C if number == signal.SIGINT else signal.Signals(number).name


class _Arrivals:
    """Python runs a handler only between two lines of the main thread. But it writes each signal to a pipe at once."""

    def __init__(self) -> None:
        self._first_ending: int | None = None
        self._reading, self._writing = socket.socketpair()
        self._reading.setblocking(False)
        self._writing.setblocking(False)
        earlier = signal.set_wakeup_fd(self._writing.fileno(), warn_on_full_buffer=False)
        if earlier == -1:
            _arrivals_in_use.add(self)
        else:  # There is only one such pipe, and an event loop needs its own.
            signal.set_wakeup_fd(earlier)

    def first_ending(self) -> int | None:
        """The first of the signals in `ENDING` that has arrived."""
        with contextlib.suppress(OSError):
            while not self._first_ending and (numbers := self._reading.recv(4096)):
                self._first_ending = next((number for number in numbers if number in ENDING), None)
        return self._first_ending

    def close(self) -> None:
        """Stop listening."""
        if self in _arrivals_in_use:
            _arrivals_in_use.remove(self)
            if (present := signal.set_wakeup_fd(-1)) != self._writing.fileno():
                signal.set_wakeup_fd(present)
        self._reading.close()
        self._writing.close()


def _close_arrivals_in_child() -> None:
    for arrivals in list(_arrivals_in_use):  # Or the child's signals would pass for ours.
        arrivals.close()


_arrivals_in_use: set[_Arrivals] = set()
os.register_at_fork(after_in_child=_close_arrivals_in_child)


class _Handlers:
    """Replaces signal handlers, and remembers the earlier ones."""

    def __init__(self) -> None:
        self._earlier: dict[int, Any] = {}

    def install(self, handler: _Handler, numbers: Iterable[int], may_stay_ignored: Container[int]) -> None:
        """Handle each of `numbers`, except those in `may_stay_ignored` that the process ignores now."""
        for number in numbers:
            if number in may_stay_ignored and signal.getsignal(number) == signal.SIG_IGN:
                continue
            # A handler that was installed outside Python comes back as None, and cannot be put back.
            self._earlier[number] = signal.signal(number, handler) or signal.SIG_DFL

    def restore(self) -> None:
        """Put the earlier handlers back."""
        while self._earlier:
            number, handler = self._earlier.popitem()
            signal.signal(number, handler)


def is_interactive() -> bool:
    """Whether this is a notebook or a prompt."""
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules


@contextlib.contextmanager
def starting_workers(method: str | None) -> Iterator[None]:
    """Block the ending signals while workers start. They inherit that, so there is no instant at which one kills them.

    Args:
        method: The workers' start method. Only "fork" and "spawn" pass the block on, so any other blocks nothing.
    """
    if method == "spawn":
        multiprocessing.resource_tracker.ensure_running()  # Starting it later would unblock the signals.
    blocked = ENDING if method in ("fork", "spawn") else ()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def shield_worker(then: Callable[[int], None] | None, worker: int) -> None:
    """Make this worker process ignore the ending signals, and end with its rank instead.

    Launchers signal every process of a job, and a dead worker would fail the step that is about to be saved.

    Args:
        then: The user's `worker_init_fn`, which is called afterwards.
        worker: The worker's number.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, ENDING)
    threading.Thread(target=_follow_rank, args=(os.getppid(),), daemon=True).start()
    if then:
        then(worker)


def _follow_rank(parent_id: int) -> None:
    """End this worker when its rank sends SIGTERM or has ended, even in the middle of a sample."""
    rank = multiprocessing.parent_process()
    assert rank
    while rank.is_alive() and os.getppid() == parent_id:
        received = signal.sigtimedwait([signal.SIGTERM], 0.25)
        if received and received.si_pid == rank.pid:
            break
    os._exit(0)
