"""Python's cycle collector rescans every object of the process, torch's included, while many new ones are made."""

import contextlib
import gc
import importlib
from collections.abc import Iterator
from types import ModuleType


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For work that makes many objects and no garbage. It often halves its time."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def import_lastingly(name: str) -> ModuleType:
    """A module's objects are never garbage, so they go straight to the oldest generation, which is rarely scanned."""
    with paused():
        module = importlib.import_module(name)
        if not gc.get_freeze_count():  # What the user has frozen stays so.
            gc.freeze()
            gc.unfreeze()
    return module
