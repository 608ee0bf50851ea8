"""Keeping a rank's connections out of its forks.

The other ranks learn of a failure when this rank's connections close. A forked loader worker would hold them open.
"""

import contextlib
import os
import stat
from collections.abc import Iterator

# By descriptor, the socket's inode, which tells it from a later one that has got the same descriptor.
_own: dict[int, int] = {}


@contextlib.contextmanager
def kept_from_forks() -> Iterator[None]:
    """Close the sockets that the block opens in every process that is forked from this one later."""
    before = _open_sockets()
    yield
    _own.update(_open_sockets().items() - before.items())


def _open_sockets() -> dict[int, int]:
    names = os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else []
    return {int(name): inode for name in names if (inode := _inode_of_socket(int(name))) is not None}


def _inode_of_socket(descriptor: int) -> int | None:
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_ino if stat.S_ISSOCK(status.st_mode) else None


def _close_in_child() -> None:
    while _own:
        descriptor, inode = _own.popitem()
        if _inode_of_socket(descriptor) == inode:
            # The number stays taken, as the fork's copy of the process group may still close it.
            nothing = os.open(os.devnull, os.O_RDWR)
            os.dup2(nothing, descriptor, inheritable=False)
            os.close(nothing)


os.register_at_fork(after_in_child=_close_in_child)
