"""Python's cycle collector rescans every object of the process, torch's included, while many new ones are made."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Turn the cycle collector off, for work that makes many objects and no garbage. This often halves its time."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()
