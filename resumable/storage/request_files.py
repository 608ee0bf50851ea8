"""Requests to a live run, as files in its folder, so that they reach it from any machine."""

import contextlib
import threading
import time
from pathlib import Path

from resumable.storage.files import delete, is_remote, list_names, write_atomically
from resumable.storage.folder_lock import Claim

_REQUESTS = {"save", "stop"}
_LOCAL_SECONDS = 0.25
_REMOTE_SECONDS = 5.0
_SILENT_AFTER = 3.0


def send(run: Path, request: str) -> None:
    """Leave a request for the process that is running in a folder.

    Args:
        run: The run's folder.
        request: "save" or "stop".
    """
    write_atomically(run / "requests" / request, b"")


def waiting(run: Path) -> set[str]:
    """The requests that a run has not picked up yet.

    Args:
        run: The run's folder.
    """
    return _REQUESTS.intersection(list_names(run / "requests"))


class Inbox:
    """Picks up requests in a thread, so that a store which stops answering holds up no step.

    Args:
        claim: This start's claim on the run's folder.
    """

    def __init__(self, claim: Claim) -> None:
        self._claim = claim
        self._pick_up()  # These were meant for an earlier start.
        self._received: set[str] = set()
        self._unanswered_since: float | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._keep_looking, name="resumable-inbox", daemon=True).start()

    def take(self) -> set[str]:
        """The requests that have come since the last call."""
        taken = set()
        while self._received:  # One at a time, as the thread may add another meanwhile.
            taken.add(self._received.pop())
        return taken

    def holds(self, request: str) -> bool:
        """Whether this `request` has come, and has not been taken."""
        return request in self._received

    @property
    def store_is_silent(self) -> bool:
        """Whether the storage has failed to answer for some seconds."""
        since = self._unanswered_since
        return since is not None and time.monotonic() - since > _SILENT_AFTER

    def close(self) -> None:
        """Stop looking."""
        self._closed.set()

    def _keep_looking(self) -> None:
        pause = _REMOTE_SECONDS if is_remote(self._claim.run) else _LOCAL_SECONDS
        while not self._closed.wait(pause):
            if self._unanswered_since is None:
                self._unanswered_since = time.monotonic()
            with contextlib.suppress(Exception):  # The next save reports a fault that lasts.
                self._received.update(self._pick_up())
                self._unanswered_since = None

    def _pick_up(self) -> set[str]:
        requests = waiting(self._claim.run)
        if requests and not self._claim.is_newest():  # They are for the process that has taken over.
            return set()
        for request in requests:
            delete(self._claim.run / "requests" / request)
        return requests
