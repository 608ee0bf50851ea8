"""All that may ask a run to save or to end: the script, signals, the clock, the command, and a later start."""

import contextlib
import enum
import math
import os
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from resumable.distributed import slurm
from resumable.distributed.signals import BY_CTRL_C, Signals
from resumable.errors import EXIT_PREEMPTED
from resumable.lifecycle.check_plan import BY_CHECK
from resumable.storage.files import is_remote, list_names
from resumable.storage.folder_lock import Lease
from resumable.storage.request_files import Inbox

# Causes of a preemption. Ledgers store them, and later starts compare them.
BY_CALL = "run.preempt() was called"
BY_COMMAND = "`resumable stop`"
BY_CLOCK = "the time limit is near"

_EXIT_SECONDS = 30.0
# How long a run that has to end waits for a silent store. Slurm, torchrun and Kubernetes all kill it after 30 s.
_PATIENCE_WITH_STORE = 20.0


class Action(enum.Enum):
    """What a request asks for when the step ends."""

    SAVE = "save, and go on"
    STOP = "finish the run, as early stopping does"
    PREEMPT = "save, and exit with 75"
    NAME_KERNEL = "record that a kernel with no deterministic form has run"
    MIRROR = "give the other ranks a new copy of the state that only this one has"


class Request(NamedTuple):
    """One rank's wish, which all ranks obey.

    Args:
        action: What to do.
        cause: Why, for a preemption; or the kernel's name.
    """

    action: Action
    cause: str = ""


SAVE = Request(Action.SAVE)
STOP = Request(Action.STOP)


def preemption_in(requests: Iterable[Request]) -> str | None:
    """The cause of a preemption among `requests`, if there is one. Every rank picks the same of several."""
    causes = {request.cause for request in requests if request.action is Action.PREEMPT}
    return BY_CHECK if BY_CHECK in causes else min(causes, default=None)  # After any other, a script may start again.


class Listener:
    """Hears what comes from outside. Each rank hears signals, and rank 0 also reads the clock and the request files.

    Args:
        run: The run's folder.
        time_limit: The seconds from now that the process may take, or None.
    """

    def __init__(self, run: Path, time_limit: float | None) -> None:
        self.signals = Signals()
        self._run = run
        self._lease: Lease | None = None
        self._inbox: Inbox | None = None
        self._cause: str | None = None  # Of a preemption that no signal to this process has asked for.
        self._closed = threading.Event()
        self._began = time.monotonic()
        self._deadline = self._began + (time_limit or math.inf)
        self._last_poll: float | None = None
        self._longest_step = 0.0
        self._longest_save = 0.0
        self._has_asked_to_time_a_save = False

    def open(self, requeue: Callable[[str], None]) -> None:
        """Begin to listen. `requeue` gets the cause if the process has to end without saving."""
        self.signals.install()
        if is_remote(self._run):
            threading.Thread(target=self._guard_exit, args=(requeue,), name="resumable-exit", daemon=True).start()

    def lead(self, lease: Lease) -> None:
        """On rank 0, which holds the `lease`: also listen to the folder and to Slurm's clock."""
        if self._inbox:
            self._inbox.close()
        self._lease = lease
        self._inbox = Inbox(lease.claim)
        if end := slurm.end_time():
            self._deadline = min(self._deadline, time.monotonic() + end - time.time())

    def close(self) -> None:
        """Stop listening, and put the process's own signal handlers back."""
        self._closed.set()
        if self._inbox:
            self._inbox.close()
        self.signals.restore()

    @property
    def store_is_silent(self) -> bool:
        """Whether rank 0 has had no answer from the storage for some seconds."""
        return self._inbox is not None and self._inbox.store_is_silent

    def poll(self) -> set[Request]:
        """This rank's requests. From the first call on there is work to lose, so a signal waits for the next call."""
        self.signals.defer()
        requests = set()
        if self._lease and self._inbox:
            self._lease.raise_if_lost()
            commands = self._inbox.take()
            if "stop" in commands:
                self._cause = BY_COMMAND
            wants_save = self._read_clock()
            if wants_save or "save" in commands:
                requests.add(SAVE)
        if cause := self.signals.cause or self._cause:
            requests.add(Request(Action.PREEMPT, cause))
        return requests

    def unheard_cause(self) -> str | None:
        """From another thread, why the process should end, although the training thread is too stuck to `poll`."""
        if self._inbox and self._inbox.holds("stop"):
            return BY_COMMAND
        if time.monotonic() + 2 * self._longest_save + self._seconds_to_exit() >= self._deadline:
            return BY_CLOCK
        return self.signals.unheard_cause() or self._cause

    def note_preemption(self, cause: str) -> None:
        """Note that the ranks have agreed to end for `cause`, which another rank may have heard of."""
        self._cause = self._cause or cause

    def note_save(self, seconds: float) -> None:
        """Note that a save has taken `seconds`, which the last save before the time limit will need too."""
        self._longest_save = max(self._longest_save, seconds)

    def _read_clock(self) -> bool:
        """Ask to end if the time limit is near. Returns whether to save once, to learn how long that takes."""
        if self._deadline == math.inf:
            return False
        now = time.monotonic()
        self._longest_step = max(self._longest_step, now - (self._last_poll or now))
        self._last_poll = now
        budget = self._deadline - self._began
        # Until the next look, a save that may be under way, the last save, and leaving.
        needed = 2 * (self._longest_step + self._longest_save) + self._seconds_to_exit()
        if now + needed >= self._deadline:
            self.note_preemption(BY_CLOCK)
            return False
        if now < self._began + budget / 2 or self._longest_save or self._has_asked_to_time_a_save:
            return False
        self._has_asked_to_time_a_save = True
        return True

    def _seconds_to_exit(self) -> float:
        return min(_EXIT_SECONDS, (self._deadline - self._began) / 10)

    def _guard_exit(self, requeue: Callable[[str], None]) -> None:
        """End a process that has been told to end, but is stuck on a store that does not answer.

        A store's client cannot be interrupted, and may wait for minutes. So the process ends as a kill would end it,
        which is always safe, but with the exit code and the requeue of a preemption.
        """
        while not self._closed.wait(0.25):
            cause = self.signals.cause or self._cause
            # A second Ctrl-C quits at once anyway, and unlike this it spares a notebook.
            if cause is None or cause == BY_CTRL_C or self._store_answers() or self._closed.is_set():
                continue
            message = (
                f"The store has not answered for {_PATIENCE_WITH_STORE:g} s, so the run ends without saving ({cause}). "
                "A resume goes on from its last checkpoint.\n"
            )
            with contextlib.suppress(OSError):
                os.write(2, message.encode())  # The stuck thread may hold the locks of logging.
            try:
                requeue(cause)
            finally:
                os._exit(EXIT_PREEMPTED)

    def _store_answers(self) -> bool:
        answered = threading.Event()

        def keep_asking() -> None:
            while not (answered.is_set() or self._closed.wait(1)):
                with contextlib.suppress(Exception):
                    list_names(self._run / "requests")
                    answered.set()

        threading.Thread(target=keep_asking, name="resumable-ask", daemon=True).start()
        return answered.wait(_PATIENCE_WITH_STORE)
