"""Signals that ask a run to end: noted by its ranks, and kept from its loader workers."""

import atexit
import contextlib
import multiprocessing
import multiprocessing.resource_tracker
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from resumable.errors import Preempted

ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
BY_CTRL_C = "Ctrl-C"
CAN_SHIELD_WORKERS = sys.platform == "linux"


class Signals:
    """While there is work to save, a signal is only noted. At other times it raises `Preempted` at once."""

    def __init__(self) -> None:
        self.cause: str | None = None
        self._at_once, self._process = False, os.getpid()
        self._previous: dict[int, Any] = {}

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in ENDING:
                # What nohup or a shell's `&` has turned off stays off.
                if number not in (signal.SIGHUP, signal.SIGINT) or signal.getsignal(number) != signal.SIG_IGN:
                    self._previous[number] = signal.signal(number, self._receive) or signal.SIG_DFL

    def restore(self) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())
        if self.cause and not _is_interactive():
            # Schedulers repeat themselves, and torch takes a while to unload. The exit code should still be ours.
            atexit.register(signal.signal, signal.SIGTERM, signal.SIG_IGN)

    def defer(self) -> None:
        self._at_once = False

    def act_at_once(self) -> None:
        self._at_once = True
        if self.cause:
            self._at_once = False
            raise Preempted(self.cause)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # A child of the user's, such as a Pool's, has inherited this handler.
            self.restore()
            signal.raise_signal(number)
            return
        self.cause = self.cause or (BY_CTRL_C if number == signal.SIGINT else signal.Signals(number).name)
        if number == signal.SIGINT:
            # The kernel's own action needs no turn of the interpreter, but it would end a notebook.
            signal.signal(number, signal.default_int_handler if _is_interactive() else signal.SIG_DFL)
            if not self._at_once:
                os.write(2, b"\nSaving when this step ends. Press Ctrl-C again to quit at once.\n")
        if self._at_once:
            self.act_at_once()


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules


@contextlib.contextmanager
def starting_workers(method: str | None) -> Iterator[None]:
    """Processes started inside are born with the signals blocked, so there is no instant at which one kills them."""
    if method == "spawn":
        multiprocessing.resource_tracker.ensure_running()  # Starting it unblocks them.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ENDING if method in ("fork", "spawn") else ())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def shield_worker(then: Callable[[int], None] | None, worker: int) -> None:
    """Launchers signal every process of a job, and a dead worker would fail the step that is about to be saved."""
    signal.pthread_sigmask(signal.SIG_BLOCK, ENDING)
    threading.Thread(target=_follow_rank, args=(os.getppid(),), daemon=True).start()
    if then:
        then(worker)


def _follow_rank(parent: int) -> None:
    """End when the rank says so, or has ended, even in the middle of a sample."""
    rank = multiprocessing.parent_process()
    assert rank
    while rank.is_alive() and os.getppid() == parent:
        received = signal.sigtimedwait([signal.SIGTERM], 0.25)
        if received and received.si_pid == rank.pid:
            break
    os._exit(0)
