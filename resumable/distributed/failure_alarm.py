"""Waking the ranks that wait for one that has failed.

gloo notices a closed connection. NCCL does not: its kernels spin until the timeout, and so does a host that waits for
them. So a rank that fails says so in the process group's store, where a thread on each of the others looks.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch.distributed as dist

_POLL_SECONDS = 0.5


class FailureAlarm:
    """One flag that any rank can set.

    Args:
        store: The ranks' common store.
        name: One that no earlier process group has had, as torchrun's store outlives a restart.
    """

    def __init__(self, store: dist.Store, name: str) -> None:
        self._store = store
        self._key = f"resumable/failed/{name}"

    def sound(self) -> None:
        """Tell the other ranks that this one has failed."""
        with contextlib.suppress(RuntimeError):  # A store that is gone is an alarm in itself.
            self._store.set(self._key, "")

    @contextlib.contextmanager
    def listening(self, react: Callable[[], None], patience: float) -> Iterator[None]:
        """Listen in a thread until the `with` block ends.

        Args:
            react: Is called in that thread when a rank has failed.
            patience: How many seconds the block then has to end by itself.
        """
        has_ended = threading.Event()

        def listen() -> None:
            while not has_ended.wait(_POLL_SECONDS):
                if self._has_sounded():
                    if not has_ended.wait(patience):
                        react()
                    return

        thread = threading.Thread(target=listen, name="resumable-alarm", daemon=True)
        thread.start()
        try:
            yield
        finally:
            has_ended.set()
            thread.join(2 * _POLL_SECONDS)  # It may be stuck on a store whose machine is gone.

    def _has_sounded(self) -> bool:
        try:
            return self._store.check([self._key])
        except RuntimeError:  # Without torchrun, the store lives in rank 0's process.
            return True
