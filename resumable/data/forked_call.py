"""Calling a function in a forked copy of this process, so that whatever it opens or changes is thrown away."""

import contextlib
import fcntl
import functools
import json
import multiprocessing
import os
import socket
import stat
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from resumable import garbage_collection
from resumable.distributed import signals

# A fork can inherit a lock that another thread was holding, and would then wait for ever.
_ANSWER_SECONDS = 60.0
_EXIT_SECONDS = 5.0
_OPEN_FILES = "/proc/self/fd"


def call_in_fork(function: Callable[[], Any]) -> Any:
    """Like `call_in_forks`, for one `function`."""
    return call_in_forks([function])[0]


def call_in_forks(functions: Sequence[Callable[[], Any]]) -> list[Any]:
    """Call some functions at the same time, each in a child process of its own.

    Args:
        functions: Each takes no arguments, and returns something that JSON can hold.

    Returns:
        What each returned. None for one that raised an error, crashed or took over a minute, or for which no child
        process could be started.
    """
    with contextlib.ExitStack() as stack:
        connections = []
        for function in functions:
            parent_end, child_end = socket.socketpair()
            connections.append(stack.enter_context(parent_end))
            with child_end:  # Once only the child has it, the child's death ends the wait.
                stack.enter_context(running_in_fork(functools.partial(_answer, function, child_end)))
        deadline = time.monotonic() + _ANSWER_SECONDS
        return [_read_answer(connection, deadline) for connection in connections]


@contextlib.contextmanager
def running_in_fork(work: Callable[[], object]) -> Iterator[None]:
    """Let a child process do some `work` until the block ends. If none can be started, the work is not done.

    The child is shielded from signals as a loader's workers are, and its errors are not shown.
    """
    child = multiprocessing.get_context("fork").Process(target=_work_in_child, args=(work,))
    try:
        if not multiprocessing.current_process().daemon:  # Python allows it no children.
            with contextlib.suppress(OSError), signals.starting_workers("fork"):  # There may be no memory for a fork.
                child.start()
        yield
    finally:
        if child.pid is not None:
            child.kill()
            # Not `join`, which would also wait for any workers that the child has started.
            deadline = time.monotonic() + _EXIT_SECONDS
            while child.exitcode is None and time.monotonic() < deadline:
                time.sleep(0.001)


def _answer(function: Callable[[], Any], connection: socket.socket) -> None:
    connection.sendall(json.dumps(function()).encode() + b"\n")


def _read_answer(connection: socket.socket, deadline: float) -> Any:
    connection.settimeout(max(deadline - time.monotonic(), 0.001))
    try:
        with connection.makefile("rb") as answers:
            answer = answers.readline()
    except OSError:  # The time is up.
        return None
    is_complete = answer.endswith(b"\n")
    return json.loads(answer) if is_complete else None


def _work_in_child(work: Callable[[], object]) -> None:
    try:
        garbage_collection.leave_parents_garbage()
        if signals.CAN_SHIELD_WORKERS:
            signals.shield_worker(None, 0)
        torch.set_num_threads(1)  # The parent's thread pool does not survive a fork.
        reopen_files(file_positions())
        work()
    finally:
        os._exit(0)  # Without a traceback, and without the parent's clean-up.


def file_positions() -> dict[int, int]:
    """By descriptor, the position in each ordinary file that this process has open for reading."""
    positions = {}
    for descriptor in map(int, os.listdir(_OPEN_FILES) if os.path.isdir(_OPEN_FILES) else ()):
        is_standard_stream = descriptor <= 2
        with contextlib.suppress(OSError):  # The listing's own descriptor is closed by now.
            is_readable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
            if is_readable and not is_standard_stream and stat.S_ISREG(os.fstat(descriptor).st_mode):
                positions[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return positions


def reopen_files(positions: Mapping[int, int]) -> None:
    """In a fork, open files anew at their `positions`. It would otherwise share those with its parent and siblings."""
    for descriptor in positions.keys() & file_positions().keys():
        with contextlib.suppress(OSError):
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            reopened = os.open(f"{_OPEN_FILES}/{descriptor}", flags & (os.O_ACCMODE | os.O_APPEND))
            os.lseek(reopened, positions[descriptor], os.SEEK_SET)
            os.dup2(reopened, descriptor, inheritable=os.get_inheritable(descriptor))
            os.close(reopened)
