"""All that may ask a run to save or to end from outside: signals, the clock, the command, and a later start."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from resumable.distributed import slurm
from resumable.distributed.signals import BY_CTRL_C, Signals
from resumable.errors import EXIT_PREEMPTED
from resumable.storage.files import is_remote, list_names
from resumable.storage.folder_lock import Claim, Lease
from resumable.storage.request_files import Inbox

PREEMPT = "preempt:"  # A request, followed by its cause.
BY_CALL, BY_COMMAND, BY_CLOCK = "run.preempt() was called", "`resumable stop`", "the time limit is near"
# Whatever the job's record says, these ask Slurm for another turn.
WANTS_REQUEUE = (BY_CALL, BY_CLOCK, "SIGUSR1", "SIGUSR2")

_EXIT_SECONDS = 30.0
# How long a run that has to end waits for a silent store. Slurm, torchrun and Kubernetes all kill it after 30 s.
_PATIENCE_WITH_STORE = 20.0


def cause_in(requests: set[str]) -> str | None:
    return min((request.removeprefix(PREEMPT) for request in requests if request.startswith(PREEMPT)), default=None)


class Watch:
    """Each rank hears signals. Rank 0, which holds the lease, also reads the clock and the mail."""

    claim: Claim  # On every rank, once the folder is taken.

    def __init__(self, run: Path, time_limit: float | None) -> None:
        self._run, self.signals = run, Signals()
        self.lease: Lease | None = None
        self.save_seconds = 0.0  # The longest that a save has taken.
        self._inbox: Inbox | None = None
        self._began = time.monotonic()
        self._deadline = self._began + (time_limit or math.inf)
        self._cause: str | None = None
        self._polled: float | None = None
        self._longest_gap = 0.0
        self._has_timed_save = False
        self._closed = threading.Event()

    def open(self, requeue: Callable[[str], None]) -> None:
        """Begin to listen. `requeue` gets the cause if the process has to end without saving."""
        self.signals.install()
        if is_remote(self._run):
            threading.Thread(target=self._guard_exit, args=(requeue,), name="resumable-exit", daemon=True).start()

    def close(self) -> None:
        """Stop listening, and put the process's own signal handlers back."""
        self._closed.set()
        self.signals.restore()

    def lead(self, lease: Lease, cleanup: contextlib.ExitStack) -> None:
        """On rank 0: also listen to the folder and to Slurm's clock, until `cleanup` ends."""
        self.lease = lease
        self._inbox = cleanup.enter_context(contextlib.closing(Inbox(lease.claim)))
        if end := slurm.end_time():
            self._deadline = min(self._deadline, time.monotonic() + end - time.time())

    @property
    def store_is_silent(self) -> bool:
        """Whether rank 0 has had no answer from the storage for some seconds."""
        return self._inbox is not None and self._inbox.store_is_silent

    def poll(self) -> set[str]:
        """This rank's requests. From the first call on there is work to lose, so signals wait for the next."""
        self.signals.defer()
        requests = self._lead() if self.lease else set()
        if cause := self.signals.cause or self._cause:
            requests.add(PREEMPT + cause)
        return requests

    def hear(self, cause: str) -> None:
        """Note that the ranks have agreed to end, which another rank may have asked for."""
        self._cause = self._cause or cause

    def _lead(self) -> set[str]:
        assert self.lease and self._inbox
        self.lease.raise_if_lost()
        now = time.monotonic()
        self._longest_gap, self._polled = max(self._longest_gap, now - (self._polled or now)), now
        requests = self._inbox.take()
        if "stop" in requests:
            self._cause, requests = BY_COMMAND, set()
        if self._deadline < math.inf:
            budget = self._deadline - self._began
            # Until the next look, a save that may be under way, the last save, and leaving.
            needed = 2 * (self._longest_gap + self.save_seconds) + min(_EXIT_SECONDS, budget / 10)
            if now + needed >= self._deadline:
                self._cause = self._cause or BY_CLOCK
            elif now > self._began + budget / 2 and not (self.save_seconds or self._has_timed_save):
                self._has_timed_save = True
                requests.add("save")
        return requests

    def _guard_exit(self, requeue: Callable[[str], None]) -> None:
        """End a process that has been told to end, but is stuck on a store that does not answer.

        A store's client cannot be interrupted, and may wait for minutes. So the process ends as a kill would end it,
        which is always safe, but with the exit code and the requeue of a preemption.
        """
        while not self._closed.wait(0.25):
            cause = self.signals.cause or self._cause
            # A second Ctrl-C quits at once anyway, and unlike this it spares a notebook.
            if cause in (None, BY_CTRL_C) or self._store_answers() or self._closed.is_set():
                continue
            assert cause
            message = (
                f"The store has not answered for {_PATIENCE_WITH_STORE:g} s, so the run ends without saving ({cause}). "
                "A resume goes on from its last bundle.\n"
            )
            with contextlib.suppress(OSError):
                os.write(2, message.encode())
            try:
                requeue(cause)
            finally:
                os._exit(EXIT_PREEMPTED)

    def _store_answers(self) -> bool:
        answered = threading.Event()

        def ask() -> None:
            while not (answered.is_set() or self._closed.wait(1)):
                with contextlib.suppress(Exception):
                    list_names(self._run / "requests")
                    answered.set()

        threading.Thread(target=ask, name="resumable-ask", daemon=True).start()
        return answered.wait(_PATIENCE_WITH_STORE)
