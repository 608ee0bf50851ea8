"""What a loader's worker shows of itself, in memory that it shares with the training process.

From this the training process tells a stuck worker from one with a long task, and names the sample that has killed one.
Outside a worker, the functions here have no effect.
"""

import contextlib
import ctypes
import os
import time
from collections.abc import Iterator

NO_SAMPLE = -1


class Pulse(ctypes.Structure):
    """One worker's signs of life.

    Attributes:
        process_id: The worker's, once it has started.
        place: That in its batch of the sample which is being read, or `NO_SAMPLE`.
        reads: How many samples it has begun to read.
        beats: Goes up whenever a long task has made progress.
        long_waits: How many waits it is in that have no usual time.
        last_beat: When a batch began or had its last beat, by the worker's clock.
        must_end: Set by the training process, so that the worker begins no further batch.
    """

    _fields_ = (
        ("process_id", ctypes.c_int64),
        ("place", ctypes.c_int64),
        ("reads", ctypes.c_int64),
        ("beats", ctypes.c_int64),
        ("long_waits", ctypes.c_int64),
        ("last_beat", ctypes.c_double),
        ("must_end", ctypes.c_bool),
    )


_own = Pulse()


def show_in(shared: Pulse) -> None:
    """In a worker, make the other functions here write to the `shared` pulse."""
    global _own
    _own = shared
    _own.process_id = os.getpid()


def reading(place: int) -> None:
    """Say that the sample at this `place` of the batch is read next."""
    _own.place = place
    _own.reads += 1


def reading_no_single_sample() -> None:
    """Say that what comes next is about the whole batch."""
    _own.place = NO_SAMPLE


def beat() -> None:
    """Say that a long task has made progress, so that the wait for it begins anew."""
    _own.beats += 1
    _own.last_beat = time.monotonic()


@contextlib.contextmanager
def taking_long() -> Iterator[None]:
    """Surround a wait that has no usual time, such as a shard's download. The worker is not taken for stuck in it."""
    _own.long_waits += 1
    try:
        yield
    finally:
        _own.long_waits -= 1
        beat()
