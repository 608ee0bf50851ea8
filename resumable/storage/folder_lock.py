"""One writer for a run's folder.

Two guards work together. The kernel's lock (`flock`) refuses a second writer outright, and ends with its process
however that ends. But an object store has no such lock, many cluster file systems show it to one node only, and
`rm -rf` takes it away. So each writer also leaves a numbered claim, and checks before it writes that its claim is
still there and still the newest. Nobody can know whether a writer on another machine is dead, so the newest one wins.
"""

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from resumable.errors import Busy, Fenced
from resumable.storage.checked_json import seal, unseal
from resumable.storage.file_locks import NO_LOCKS, is_locked, running_kernel, try_lock
from resumable.storage.files import create, delete, is_remote, list_names, make_folder, read_bytes, write_atomically

# Readers take the lock for an instant to see whether it is free, and a killed process takes a moment to end.
_LOCK_WAIT_SECONDS = 2.0
_HEARTBEAT_SECONDS = 10.0
_SILENT_WHEN_DEAD = 60.0
_LARGEST_CLAIM = 1000
# The descriptors by which this process holds the kernel's locks.
_held: set[int] = set()


def _forget_in_child() -> None:
    # A forked loader worker would otherwise keep the lock of a parent that has been killed.
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_forget_in_child)


@dataclass(frozen=True)
class Claim:
    """One writer's mark in a folder.

    Args:
        run: The folder.
        number: It becomes the start's number, so that no two writers share a file's name.
        token: Tells it from the claim of the same number in a folder that was deleted and made again.
    """

    run: Path
    number: int
    token: str

    @property
    def path(self) -> Path:
        """The file that holds the claim. It is written once."""
        return _claim_path(self.run, self.number)

    def is_intact(self) -> bool:
        """Whether the folder is still the one that was claimed, so that this start's file names are its own."""
        return _read(self.path).get("token") == self.token

    def is_newest(self) -> bool:
        """Whether the claim is intact, and no later writer has taken over."""
        return self.is_intact() and _newest_claim(self.run) == self.number

    def require_intact(self) -> None:
        """Raise `Fenced` unless `is_intact`."""
        if not self.is_intact():
            raise Fenced(
                f"{self.run} was deleted, moved or replaced while this process was running in it, "
                "so this process writes nothing more there. Start the script again with the folder that you mean."
            )


class Lease:
    """The right to write to a folder, held by rank 0 until `close`. Get one from `acquire`.

    A thread renews it every few seconds, and notices when another process has taken over.

    Args:
        claim: The writer's.
        descriptor: Holds the kernel's lock, if there is one.
    """

    def __init__(self, claim: Claim, descriptor: int | None = None) -> None:
        self._descriptor = descriptor
        self._why_lost: str | None = None
        self._has_written = False
        self.claim = claim
        self._closed = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, name="resumable-lease", daemon=True)
        self._heartbeat.start()

    def begin_writing(self) -> None:
        """Call before the first write. From then on, earlier writers stay fenced out for good."""
        self.confirm()
        self._has_written = True

    def confirm(self) -> None:
        """Raise `Fenced` if the folder is no longer ours. Otherwise any later start sees all that is written so far."""
        self.raise_if_lost()
        try:
            self.claim.require_intact()
        except Fenced as error:
            self._why_lost = str(error)
            raise
        if _newest_claim(self.claim.run) > self.claim.number:
            self._why_lost = (
                f"Another process has taken over {self.claim.run}, so this one commits nothing more. "
                "If both are meant to run, give each a folder of its own."
            )
        self.raise_if_lost()

    def raise_if_lost(self) -> None:
        """Like `confirm`, but from what the heartbeat last saw, so that it never waits for the storage."""
        if self._why_lost:
            raise Fenced(self._why_lost)

    def hand_on(self) -> "Lease":
        """End this lease, and return one for the next start, which takes over the kernel's lock."""
        self.confirm()
        self._closed.set()
        self._heartbeat.join()
        return Lease(_make_claim(self.claim.run, self.claim.number + 1), self._descriptor)

    def close(self) -> None:
        """Give the folder back. On a file system, a launch that wrote nothing leaves no claim behind."""
        self._closed.set()
        self._heartbeat.join()
        with contextlib.suppress(Exception):  # Silence says the same, only later.
            if self.claim.is_intact():
                # In an object store, only its closed claim shows that a killed writer before it is gone too.
                if self._has_written or is_remote(self.claim.run):
                    self._say_alive_at(0)
                else:
                    delete(_heartbeat_path(self.claim.path))
                    delete(self.claim.path)
        _unlock(self._descriptor)

    def _beat(self) -> None:
        while not self._closed.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(Exception):  # The next save reports a fault that lasts.
                self.confirm()
                self._say_alive_at(time.time())

    def _say_alive_at(self, moment: float) -> None:
        write_atomically(_heartbeat_path(self.claim.path), seal({"alive": moment}))


def acquire(run: Path, vet: Callable[[], int]) -> Lease:
    """Become the folder's writer.

    Args:
        run: The folder, which is made if need be.
        vet: Gives the next start's number, or raises: a launch that will be refused anyway must not take over.

    Raises:
        Busy: The kernel's lock shows that another process is writing there.
    """
    descriptor = None if is_remote(run) else _lock(run)
    try:
        return Lease(_make_claim(run, vet()), descriptor)
    except BaseException:
        _unlock(descriptor)
        raise


def succeed(claim: Claim) -> Lease | None:
    """Take over from the writer that has made a `claim`, and is gone or stuck. None if another process was first."""
    successor = Claim(claim.run, claim.number + 1, uuid.uuid4().hex)
    try:
        # It holds no lock, and is not meant to keep the run's next start waiting.
        create(successor.path, seal({"alive": 0, "token": successor.token, "locked_by": None}))
    except FileExistsError:
        return None
    return Lease(successor)


def is_held(run: Path) -> bool:
    """Whether a process is writing to a folder. One that was killed on another machine counts for another minute.

    Args:
        run: The folder.
    """
    locked = _is_locked(run)
    if locked:
        return True
    return _seems_alive(run, trusts_kernel=locked is not None)


def is_held_elsewhere(run: Path) -> bool:
    """Whether a writer whose lock this kernel cannot see has been heard from within the last minute.

    Args:
        run: The folder.
    """
    return _seems_alive(run, trusts_kernel=True)


def _seems_alive(run: Path, trusts_kernel: bool) -> bool:
    path = _claim_path(run, _newest_claim(run))
    claim = _read(path)
    if trusts_kernel and claim.get("locked_by") == running_kernel():
        return False  # This kernel would show its lock if it were alive.
    last_sign = _read(_heartbeat_path(path)) or claim
    return time.time() - last_sign.get("alive", 0) < _SILENT_WHEN_DEAD


def _make_claim(run: Path, least: int) -> Claim:
    token = uuid.uuid4().hex
    locked_by = running_kernel() if _is_locked(run) else None
    record = seal({"alive": time.time(), "token": token, "locked_by": locked_by})
    number = max(_newest_claim(run) + 1, least)
    while True:
        try:
            create(_claim_path(run, number), record)
        except FileExistsError:
            number += 1
        else:
            return Claim(run, number, token)


def _claim_path(run: Path, number: int) -> Path:
    return run / "claims" / f"{number:04d}"


def _heartbeat_path(claim: Path) -> Path:
    return claim.with_name(f"{claim.name}.alive")


def _newest_claim(run: Path) -> int:
    return max((int(name) for name in list_names(run / "claims") if name.isdecimal()), default=0)


def _read(path: Path) -> dict[str, Any]:
    try:
        return unseal(read_bytes(path, _LARGEST_CLAIM)) or {}
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return {}


def _lock(run: Path) -> int | None:
    """Take the kernel's lock, and return the descriptor that holds it. None where the file system has no locks."""
    make_folder(run)
    descriptor = os.open(run / "lock", os.O_RDWR | os.O_CREAT, 0o666)
    _held.add(descriptor)
    deadline = time.monotonic() + _LOCK_WAIT_SECONDS
    try:
        while not try_lock(descriptor, shared=False):
            if time.monotonic() > deadline:
                raise Busy(f"Another process is running in {run}. Wait for it, end it, or use another folder.")
            time.sleep(0.02)
    except BaseException as error:
        _unlock(descriptor)
        if isinstance(error, OSError) and error.errno in NO_LOCKS:
            return None
        raise
    return descriptor


def _unlock(descriptor: int | None) -> None:
    if descriptor in _held:
        _held.remove(descriptor)
        os.close(descriptor)


def _is_locked(run: Path) -> bool | None:
    """Whether this kernel knows of a lock on the folder. None if it cannot be asked."""
    return None if is_remote(run) else is_locked(run / "lock")
