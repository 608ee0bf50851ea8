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
    """Whether the storage has failed, and not the code that uses it.

    Args:
        error: An error that was caught, with its traceback.
    """
    if isinstance(error, OSError):
        return True
    if isinstance(error, ResumableError) or type(error).__module__ == "builtins":
        return False
    # Each store's client has error classes of its own, so they are known by where they were raised.
    for frame, _ in traceback.walk_tb(error.__traceback__):
        owner = type(frame.f_locals.get("self"))
        if any(base.__module__ == "fsspec.spec" for base in owner.__mro__):
            return True
    return False


def with_retries(work: Callable[[], T], wait: Callable[[float], Any] = time.sleep) -> T:
    """Do some work, and try it again for about a minute while the storage fails in a way that may pass.

    Args:
        work: It must be safe to repeat.
        wait: Waits for a number of seconds. It may return True to give up, as `threading.Event.wait` does.

    Returns:
        What `work` returns. If the last attempt fails too, its error is raised.
    """
    for pause in RETRY_PAUSES:
        try:
            return work()
        except Exception as error:
            may_pass = is_storage_fault(error) and not isinstance(error, PermissionError | FileNotFoundError)
            if not may_pass:
                raise
            gives_up = wait(pause)
            if gives_up:
                raise
    return work()
