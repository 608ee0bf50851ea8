"""One writer for a run's folder. The kernel holds the lock, so it ends with its process however that ends."""

import fcntl
import os
import time
from pathlib import Path

from resumable.errors import ResumableError

# Readers take the lock for an instant to see whether it is free, and a killed process takes a moment to end.
_PATIENCE = 2.0
_held: set[int] = set()


def _forget_in_child() -> None:
    # A forked loader worker would otherwise keep the lock of a parent that has been killed.
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_forget_in_child)


class Lock:
    def __init__(self, run: Path) -> None:
        self._descriptor = os.open(run / "lock", os.O_RDWR | os.O_CREAT, 0o666)
        _held.add(self._descriptor)
        deadline = time.monotonic() + _PATIENCE
        while not _try(self._descriptor, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                self.close()
                raise ResumableError(
                    f"Another process is running in {run}. Wait for it, end it, or use another folder."
                )
            time.sleep(0.02)

    def close(self) -> None:
        _held.discard(self._descriptor)
        os.close(self._descriptor)


def is_locked(run: Path) -> bool:
    try:
        with (run / "lock").open("rb") as file:
            return not _try(file.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _try(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
