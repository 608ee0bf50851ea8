"""Making the next windows of shards ready in other threads, while training reads the present ones."""

import contextlib
import io
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from typing import IO, Any

from resumable.data.shards.sharded_data import Preparation, ShardedData
from resumable.data.workers import BatchRequest, Order

_THREADS = 8  # A store gives each connection only a small part of a machine's bandwidth.
_WINDOWS_AHEAD = 1
_LOWEST_PRIORITY = 19
_END_SECONDS = 2.0  # How long to wait for a thread that is stuck on a store.
_FORK_SECONDS = 30.0  # The same before a fork. A thread that is stuck so long only waits for the network.
_BLOCK_BYTES = 1 << 20


class _ForkGate:
    """Makes a fork wait until each thread is between two blocks of its work.

    A loader's worker would otherwise inherit whatever lock a thread holds, such as that of an import, and hang on it.
    """

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(before=self._close, after_in_parent=self._open, after_in_child=self._reset)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        self._enter()
        try:
            yield
        finally:
            self._leave()

    def let_fork_pass(self) -> None:
        self._leave()
        self._enter()

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._workers: set[int] = set()
        self._forks = 0

    def _enter(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._forks)
            self._workers.add(threading.get_ident())

    def _leave(self) -> None:
        with self._changed:
            self._workers.discard(threading.get_ident())
            self._changed.notify_all()

    def _close(self) -> None:
        with self._changed:
            self._forks += 1
            self._changed.wait_for(lambda: self._workers <= {threading.get_ident()}, _FORK_SECONDS)

    def _open(self) -> None:
        with self._changed:
            self._forks -= 1
            self._changed.notify_all()


_fork_gate = _ForkGate()


class ReadAhead:
    """Does preparations in the order in which they are added. Whoever needs a shard sooner prepares it, or waits."""

    def __init__(self) -> None:
        self._waiting: deque[Preparation] = deque()
        self._threads: set[threading.Thread] = set()
        self._lock = threading.Lock()
        self._is_cancelled = threading.Event()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # A loader's copy gets threads of its own.

    def add(self, preparations: list[Preparation]) -> None:
        """Begin with some `preparations` once the earlier ones have."""
        with self._lock:
            self._waiting += preparations
            for _ in range(min(len(self._waiting), _THREADS - len(self._threads))):
                # A daemon, as a preempted process must not wait for a download.
                thread = threading.Thread(target=self._work, args=(self._is_cancelled,), daemon=True)
                self._threads.add(thread)
                thread.start()

    def cancel(self) -> None:
        """Give up all that has been added."""
        with self._lock:
            threads = self._threads - {threading.current_thread()}
            self._threads = set()
            self._waiting.clear()
            self._is_cancelled.set()
            self._is_cancelled = threading.Event()
        deadline = time.monotonic() + _END_SECONDS
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _work(self, is_cancelled: threading.Event) -> None:
        if sys.platform == "linux":  # Only there does a thread have a priority of its own. Training must go first.
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _LOWEST_PRIORITY)
        while True:
            with self._lock:
                if is_cancelled.is_set() or not self._waiting:
                    self._threads.discard(threading.current_thread())
                    return
                prepare = self._waiting.popleft()
            # Whoever reads the shard tries again, and reports the error.
            with contextlib.suppress(Exception), _fork_gate.working():
                prepare(is_cancelled)


def following_windows(
    requests: Iterable[BatchRequest], corpus: ShardedData, order: Order, read_ahead: ReadAhead
) -> Iterator[BatchRequest]:
    """Pass on one epoch's requests, each with the shards to keep open, and prepare each stream's next window.

    Args:
        requests: This rank's. A request's slot is the number of its stream.
        corpus: What they are for.
        order: Theirs. It has a `ShardSampler`.
        read_ahead: Does the work.
    """
    sampler, seed = order
    window_by_slot: dict[int, int] = {}
    in_use: frozenset[int] = frozenset()
    line: list[int] = []
    prepared: set[int] = set()  # Places in the line.
    for request in requests:
        if not line:
            line = sampler.window_order(seed, request.epoch)
            place_of = {window: place for place, window in enumerate(line)}
            if request.purpose == "train" and not hasattr(corpus, "set_epoch"):  # Otherwise its shards will be others.
                line += sampler.window_order(seed, request.epoch + 1)
        window = sampler.window_of[sampler.shard_of(request.samples[-1])[0]]
        if window_by_slot.get(request.slot) != window:
            window_by_slot[request.slot] = window
            in_use = frozenset(shard for each in window_by_slot.values() for shard in sampler.windows[each])
            places = range(place_of[window], min(place_of[window] + _WINDOWS_AHEAD + 1, len(line)))
            for place in places:
                if place not in prepared:
                    read_ahead.add(corpus.preparations(sampler.windows[line[place]]))
            prepared.update(places)
        yield request._replace(shards_in_use=in_use)


def read_through(path: str, span: range, is_cancelled: threading.Event) -> None:
    """Read a `span` of the file at `path` until `is_cancelled`, so that scattered reads find it in memory."""
    buffer = bytearray(min(_BLOCK_BYTES, len(span)))
    with open(path, "rb", buffering=0) as file:
        file.seek(span.start)
        for _ in span[::_BLOCK_BYTES]:
            if is_cancelled.is_set():
                return
            file.readinto(buffer)
            _fork_gate.let_fork_pass()


class GivingUp(io.RawIOBase):
    """A file whose writes fail once its work has been cancelled.

    Args:
        target: Gets the bytes until then.
        is_cancelled: Says when.
    """

    def __init__(self, target: IO[bytes], is_cancelled: threading.Event) -> None:
        self._target = target
        self._is_cancelled = is_cancelled

    def writable(self) -> bool:
        """It is."""
        return True

    def write(self, data: Any) -> int:
        """Pass `data` on."""
        if self._is_cancelled.is_set():
            raise CancelledError
        _fork_gate.let_fork_pass()
        return self._target.write(data)
