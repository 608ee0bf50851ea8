"""Calling a function in a forked copy of this process, so that whatever it opens or changes is thrown away."""

import contextlib
import fcntl
import gc
import json
import multiprocessing
import os
import socket
import stat
from collections.abc import Callable
from typing import Any

import torch

from resumable.distributed import signals

# A fork can inherit a lock that another thread was holding, and would then wait for ever.
_ANSWER_SECONDS = 60.0
_EXIT_SECONDS = 5.0
_OPEN_FILES = "/proc/self/fd"


def call_in_fork(function: Callable[[], Any]) -> Any:
    """Call a function in a child process that is shielded from signals as a loader's workers are.

    Args:
        function: Takes no arguments, and returns something that JSON can hold.

    Returns:
        What the function returned. None if it raised an error, crashed or took over a minute, or if no child process
        could be started.
    """
    if multiprocessing.current_process().daemon:  # Python allows it no children.
        return None
    try:
        answer = _ask_child(function)
    except OSError:  # The time is up, or there is no memory for a fork.
        return None
    is_complete = answer.endswith(b"\n")
    return json.loads(answer) if is_complete else None


def _ask_child(function: Callable[[], Any]) -> bytes:
    parent_end, child_end = socket.socketpair()
    child = multiprocessing.get_context("fork").Process(target=_answer, args=(function, child_end), daemon=True)
    with parent_end, child_end:
        try:
            with signals.starting_workers("fork"):
                child.start()
            child_end.close()  # Now the child's death ends the wait.
            parent_end.settimeout(_ANSWER_SECONDS)
            with parent_end.makefile("rb") as answers:
                return answers.readline()
        finally:
            if child.pid is not None:
                child.kill()
                child.join(_EXIT_SECONDS)


def _answer(function: Callable[[], Any], connection: socket.socket) -> None:
    """Runs in the child."""
    try:
        gc.freeze()  # Collecting the parent's garbage would run its finalizers, which may delete its files.
        if signals.CAN_SHIELD_WORKERS:
            signals.shield_worker(None, 0)
        torch.set_num_threads(1)  # The parent's thread pool does not survive a fork.
        _unshare_file_positions()
        connection.sendall(json.dumps(function()).encode() + b"\n")
    finally:
        os._exit(0)  # Without a traceback, and without the parent's clean-up.


def _unshare_file_positions() -> None:
    """A fork shares each open file's position with its parent, whose next read would start in the wrong place."""
    if not os.path.isdir(_OPEN_FILES):
        return
    for descriptor in map(int, os.listdir(_OPEN_FILES)):
        is_standard_stream = descriptor <= 2
        if not is_standard_stream:
            with contextlib.suppress(OSError):  # The listing's own descriptor is closed by now.
                _reopen(descriptor)


def _reopen(descriptor: int) -> None:
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    is_readable = flags & os.O_ACCMODE != os.O_WRONLY
    if is_readable and stat.S_ISREG(os.fstat(descriptor).st_mode):
        position = os.lseek(descriptor, 0, os.SEEK_CUR)
        reopened = os.open(f"{_OPEN_FILES}/{descriptor}", flags & (os.O_ACCMODE | os.O_APPEND))
        os.lseek(reopened, position, os.SEEK_SET)
        os.dup2(reopened, descriptor, inheritable=os.get_inheritable(descriptor))
        os.close(reopened)
