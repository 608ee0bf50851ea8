"""Trying again when the storage fails in a way that may pass."""

import time
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from resumable.errors import ResumableError

T = TypeVar("T")

# Seconds before each further attempt at failed I/O.
RETRY_PAUSES = (0.5, 1.5, 3.0, 10.0, 15.0, 30.0)


def is_storage_fault(error: BaseException) -> bool:
    """Whether the storage has failed, and not the code that uses it."""
    if isinstance(error, OSError):
        return True
    if isinstance(error, ResumableError) or type(error).__module__ == "builtins":
        return False
    # Each store's client has error classes of its own, so they are known by where they were raised.
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(base.__module__ == "fsspec.spec" for owner in owners for base in type(owner).__mro__)


def with_retries(work: Callable[[], T], wait: Callable[[float], Any] = time.sleep) -> T:
    """Do `work`, and again while the storage fails in a way that may pass. `wait` returns True to give up."""
    for pause in RETRY_PAUSES:
        try:
            return work()
        except Exception as error:
            if not is_storage_fault(error) or isinstance(error, PermissionError | FileNotFoundError) or wait(pause):
                raise
    return work()
