"""The kernel's locks on files (`flock`). A lock ends with the last process that holds it, however that ends."""

import contextlib
import errno
import fcntl
import platform
from pathlib import Path
from typing import IO

# How a file system says that it has no locks, as Lustre does without its flock option.
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def try_lock(descriptor: int, *, shared: bool) -> bool:
    """Lock an open file without waiting. Closing the file unlocks it.

    Args:
        descriptor: The open file.
        shared: Whether others may hold shared locks at the same time.

    Returns:
        Whether the lock was free, and is now held.

    Raises:
        OSError: With an errno from `NO_LOCKS`, if the file system has no locks.
    """
    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def unlock(descriptor: int) -> None:
    """Give up the lock on an open file's `descriptor`, also for the child processes that have inherited it."""
    fcntl.flock(descriptor, fcntl.LOCK_UN)


def hold_shared_lock(file: IO[bytes]) -> None:
    """Wait for a shared lock, which child processes inherit with the file. Where there are no locks, do nothing.

    Args:
        file: Open for reading.
    """
    with contextlib.suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_SH)


def is_locked(path: Path, *, count_shared: bool = False) -> bool | None:
    """Whether this kernel knows of a lock on a file. To find out, the file is locked for an instant.

    Args:
        path: A local file.
        count_shared: Whether shared locks count too. It takes the right to write to the file, and two processes that
            ask in the same instant may see each other.

    Returns:
        None if there is no telling, because the file is missing or its file system has no locks.
    """
    try:
        with path.open("r+b" if count_shared else "rb") as file:
            return not try_lock(file.fileno(), shared=not count_shared)
    except OSError:
        return None


def running_kernel() -> str:
    """Name the kernel that holds this machine's locks and cached pages. Containers share it, and a reboot ends it."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return boot.read_text().strip() if boot.exists() else platform.node()
