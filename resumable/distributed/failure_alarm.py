"""Waking the ranks that wait for one that has failed.

gloo notices a closed connection. NCCL within a machine does not: its kernels spin until the timeout, and so does a host
that waits for them. So a rank that fails says so in the process group's store, where a thread on each of the others
looks. For a rank that is killed, its neighbour on the same machine says so.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import torch.distributed as dist

_POLL_SECONDS = 0.5


class Process(NamedTuple):
    """A rank's process.

    Args:
        host: Its machine's name.
        pid: Its number there.
        birth: When it began, which tells it from a process with the same number in another container.
    """

    host: str
    pid: int
    birth: str | None

    @classmethod
    def own(cls, host: str) -> Self:
        """Describe this process, which runs on `host`."""
        return cls(host, os.getpid(), _birth(os.getpid()))

    def is_seen_alive(self) -> bool:
        """Whether this machine shows it running. Without /proc, it never does."""
        return self.birth is not None and _birth(self.pid) == self.birth


class FailureAlarm:
    """One flag that any rank can set.

    Args:
        store: The ranks' common store.
        name: One that no earlier process group has had, as torchrun's store outlives a restart.
        processes: Each rank's.
        rank: This rank.
    """

    def __init__(self, store: dist.Store, name: str, processes: Sequence[Process], rank: int) -> None:
        self._store = store
        self._key = f"resumable/failed/{name}"
        others = [*processes[rank + 1 :], *processes[:rank]]
        neighbours = (other for other in others if other.host == processes[rank].host and other.is_seen_alive())
        self._neighbour = next(neighbours, None)
        self._has_failed_itself = False

    def sound(self) -> None:
        """Tell the other ranks that this one has failed. It needs no waking itself, however long it takes to end."""
        self._has_failed_itself = True
        self._set_flag()

    @contextlib.contextmanager
    def listening(self, react: Callable[[], None], patience: float) -> Iterator[None]:
        """Listen in a thread until the `with` block ends.

        Args:
            react: Is called in that thread when a rank has failed or is gone.
            patience: How many seconds the block then has to end by itself.
        """
        has_ended = threading.Event()

        def listen() -> None:
            while not has_ended.wait(_POLL_SECONDS):
                if self._has_sounded():
                    if not (has_ended.wait(patience) or self._has_failed_itself):
                        react()
                    return

        thread = threading.Thread(target=listen, name="resumable-alarm", daemon=True)
        thread.start()
        try:
            yield
        finally:
            has_ended.set()
            thread.join(2 * _POLL_SECONDS)  # It may be stuck on a store whose machine is gone.

    def _set_flag(self) -> None:
        with contextlib.suppress(RuntimeError):  # A store that is gone is an alarm in itself.
            self._store.set(self._key, "")

    def _has_sounded(self) -> bool:
        with contextlib.suppress(OSError):  # Such as too many open files, which says nothing of the neighbour.
            if self._neighbour and not self._neighbour.is_seen_alive():
                self._set_flag()
                return True
        try:
            return self._store.check([self._key])
        except RuntimeError:  # Without torchrun, the store lives in rank 0's process.
            return True


def _birth(pid: int) -> str | None:
    """The start time of a running process, as proc(5) gives it."""
    try:
        line = Path(f"/proc/{pid}/stat").read_bytes()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    _, _, after_name = line.rpartition(b")")
    state, *fields = after_name.decode().split()
    return None if state in "ZX" else fields[18]
