"""All that may ask a run to save or to end from outside: signals, the clock, the command, and a later start."""

import contextlib
import math
import time
from pathlib import Path

from resumable import mailbox
from resumable.cluster import slurm
from resumable.cluster.signals import Signals
from resumable.lock import Lease, Lock
from resumable.storage import is_remote

PREEMPT = "preempt:"  # A request, followed by its cause.
BY_CALL, BY_COMMAND, BY_CLOCK = "run.preempt() was called", "`resumable stop`", "the time limit is near"
# Whatever the job's record says, these ask Slurm for another turn.
WANTS_REQUEUE = (BY_CALL, BY_CLOCK, "SIGUSR1", "SIGUSR2")

_MAIL_SECONDS, _REMOTE_MAIL_SECONDS = 0.25, 5.0
_EXIT_SECONDS = 30.0


def cause_in(requests: set[str]) -> str | None:
    return min((request.removeprefix(PREEMPT) for request in requests if request.startswith(PREEMPT)), default=None)


class Watch:
    """Each rank hears signals. Rank 0, which holds the lock, also reads the clock and the mail."""

    def __init__(self, run: Path, time_limit: float | None) -> None:
        self._run, self.signals = run, Signals()
        self.lock: Lock | Lease | None = None
        self.save_seconds = 0.0  # The longest that a save has taken.
        self._began = time.monotonic()
        self._deadline = self._began + (time_limit or math.inf)
        self._cause: str | None = None
        self._polled: float | None = None
        self._longest_gap = self._next_mail = 0.0
        self._has_timed_save = False

    def lead(self, lock: Lock | Lease) -> None:
        self.lock = lock
        mailbox.take(self._run)  # Meant for an earlier start.
        if end := slurm.end_time():
            self._deadline = min(self._deadline, time.monotonic() + end - time.time())

    def poll(self) -> set[str]:
        """This rank's requests. From the first call on there is work to lose, so signals wait for the next."""
        self.signals.defer()
        requests = self._lead() if self.lock else set()
        if cause := self.signals.cause or self._cause:
            requests.add(PREEMPT + cause)
        return requests

    def _lead(self) -> set[str]:
        assert self.lock
        now, requests = time.monotonic(), set[str]()
        if self.lock.is_lost:
            self.lock.confirm()
        self._longest_gap, self._polled = max(self._longest_gap, now - (self._polled or now)), now
        if now >= self._next_mail:
            self._next_mail = now + (_REMOTE_MAIL_SECONDS if is_remote(self._run) else _MAIL_SECONDS)
            with contextlib.suppress(Exception):  # The next save reports a fault that lasts.
                requests = mailbox.take(self._run)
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
