"""Holding Python's cycle collector back, where it would waste time or do harm."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Turn the cycle collector off, for work that makes many objects and no garbage.

    It would rescan every object of the process, torch's included, which often takes half of the time.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def leave_parents_garbage() -> None:
    """In a fork, never collect the parent's garbage. Its finalizers may delete files, or wait for absent threads."""
    gc.freeze()
