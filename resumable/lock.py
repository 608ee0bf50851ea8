"""One writer for a run's folder.

On a file system the kernel holds a lock, which ends with its process however that ends, and a second writer is
refused. In an object store nobody can know whether the last writer is dead, so the newest one takes over.
"""

import contextlib
import errno
import fcntl
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from resumable.errors import Busy, Fenced
from resumable.storage import create, is_remote, make_folder, names, publish, read_bytes, seal, unseal

# Readers take the lock for an instant to see whether it is free, and a killed process takes a moment to end.
_PATIENCE = 2.0
_HEARTBEAT_SECONDS = 10.0
_SILENT_WHEN_DEAD = 60.0
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # As on Lustre without its flock option.
_held: set[int] = set()


def _forget_in_child() -> None:
    # A forked loader worker would otherwise keep the lock of a parent that has been killed.
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_forget_in_child)


def acquire(run: Path, vet: Callable[[], int]) -> "Lock | Lease":
    """`vet` gives the next start's number, or raises: a launch that will be refused anyway must not take over."""
    if not is_remote(run):
        make_folder(run)
        try:
            return Lock(run)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
    return Lease(run, vet())


def is_held(run: Path) -> bool:
    if not is_remote(run):
        with contextlib.suppress(OSError), (run / Lock.marker).open("rb") as file:
            return not _try(file.fileno(), fcntl.LOCK_SH)
    newest = _newest_claim(run)
    claim = unseal(read_bytes(run / _claim_name(newest), 1000)) if newest else None
    return time.time() - (claim or {}).get("alive", 0) < _SILENT_WHEN_DEAD


class Lock:
    marker, number, is_lost = "lock", 0, False

    def __init__(self, run: Path) -> None:
        self._descriptor = os.open(run / self.marker, os.O_RDWR | os.O_CREAT, 0o666)
        _held.add(self._descriptor)
        deadline = time.monotonic() + _PATIENCE
        try:
            while not _try(self._descriptor, fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    raise Busy(f"Another process is running in {run}. Wait for it, end it, or use another folder.")
                time.sleep(0.02)
        except BaseException:
            self.close()
            raise

    def confirm(self) -> None:
        """A lock cannot be taken away."""

    def close(self) -> None:
        _held.discard(self._descriptor)
        os.close(self._descriptor)


class Lease:
    """A claim, made by a conditional write, whose number becomes the start's: no two writers share a file's name."""

    def __init__(self, run: Path, least: int) -> None:
        self._run, self.number, self.is_lost = run, max(_newest_claim(run), least - 1), False
        while True:
            self.number += 1
            self.marker = _claim_name(self.number)
            with contextlib.suppress(FileExistsError):
                create(run / self.marker, seal({"alive": time.time()}))
                break
        self._closed = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="resumable-lease", daemon=True)
        self._heart.start()

    def confirm(self) -> None:
        """Raise if a later start has taken over. If none has, any later start sees all that is written so far."""
        self.is_lost = self.is_lost or _newest_claim(self._run) > self.number
        if self.is_lost:
            raise Fenced(f"Another process has taken over {self._run}, so this one commits nothing more.")

    def close(self) -> None:
        self._closed.set()
        self._heart.join()
        with contextlib.suppress(Exception):  # Silence says the same, only later.
            publish(self._run / self.marker, seal({"alive": 0}))

    def _beat(self) -> None:
        while not self._closed.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(Exception):
                self.confirm()
                publish(self._run / self.marker, seal({"alive": time.time()}))


def _claim_name(number: int) -> str:
    return f"claims/{number:04d}"


def _newest_claim(run: Path) -> int:
    return max((int(name) for name in names(run / "claims") if name.isdecimal()), default=0)


def _try(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
