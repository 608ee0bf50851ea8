"""The processes that the launcher owns: starting them, waiting for them, and leaving none behind."""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from resumable.distributed.signals import noting_signals, starting_workers
from resumable.tools.launcher import guard

_PR_SET_CHILD_SUBREAPER = 36
# How long a killed process may take to end. One that is stuck in a driver never does.
_DYING_SECONDS = 10.0


class Exit(NamedTuple):
    """How a process has ended.

    Args:
        code: Its exit code, or minus the signal that killed it.
        time: When that was seen, in seconds since 1970.
    """

    code: int
    time: float


class Children:
    """A context manager for the launcher's processes, each of which leads a process group. Use it in the main thread.

    Attributes:
        folder: A scratch folder, which is deleted when the launcher ends.
        adopts_orphans: Whether a descendant whose parent ends becomes the launcher's child. Only Linux offers that.
        exits: By process id, for each child that has ended.
        frozen: The children that SIGSTOP has stopped.
    """

    def __enter__(self) -> Self:
        self.folder = Path(tempfile.mkdtemp(prefix="resumable-run-"))
        self.adopts_orphans = sys.platform == "linux" and not ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
        self.exits: dict[int, Exit] = {}
        self.frozen: set[int] = set()
        self._groups: set[int] = set()
        self._started: dict[int, subprocess.Popen[bytes]] = {}
        with starting_workers("fork"):  # Like a loader's worker, it must outlive a signal to the whole job.
            command = [sys.executable, "-I", "-S", guard.__file__, str(self.folder)]
            self._guard = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)

        # Python writes to this pipe at every signal that it handles, so `wait` returns as soon as a child ends.
        self._wakeups, writing = os.pipe()
        os.set_blocking(writing, False)
        self._cleanup = contextlib.ExitStack()
        self._cleanup.callback(os.close, self._wakeups)
        self._cleanup.callback(os.close, writing)
        self._cleanup.enter_context(noting_signals([signal.SIGCHLD], even_if_ignored=True))
        self._cleanup.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writing, warn_on_full_buffer=False))
        return self

    def __exit__(self, *error: object) -> None:
        with self._cleanup:
            for group in list(self._groups):
                self.end_group(group)
            assert self._guard.stdin
            self._guard.stdin.close()
            deadline = time.monotonic() + _DYING_SECONDS
            while self._collect() and time.monotonic() < deadline:
                for stray in _own_children() - {self._guard.pid}:  # Such as a daemon, which has left its group.
                    os.kill(stray, signal.SIGKILL)
                self._sleep(0.05)

    def start(self, command: Sequence[str], environment: Mapping[str, str], descriptors: Sequence[int] = ()) -> int:
        """Start a process, and return its id. In a session of its own, it gets Ctrl-C only from the launcher.

        Args:
            command: Its words.
            environment: All its variables.
            descriptors: Those that it inherits, beside the three standard ones.
        """
        process = subprocess.Popen(command, env=environment, pass_fds=descriptors, start_new_session=True)
        self._started[process.pid] = process
        self.adopt(process.pid)
        return process.pid

    def adopt(self, pid: int) -> None:
        """Take charge of the new child `pid`, and of its process group."""
        self.exits.pop(pid, None)  # An earlier process may have had its number.
        self._groups.add(pid)
        self._tell_guard()

    def signal_group(self, group: int, number: int) -> None:
        """Send the signal `number` to all that is left of a `group`."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)

    def end_group(self, group: int) -> None:
        """Kill all that is left of a `group`, and forget it."""
        self.signal_group(group, signal.SIGKILL)
        self._groups.discard(group)
        self._tell_guard()

    def wait(self, seconds: float) -> None:
        """Wait for at most `seconds`, until a child changes or a signal comes. Then update `exits` and `frozen`."""
        self._sleep(seconds)
        self._collect()

    def _sleep(self, seconds: float) -> None:
        ready, _, _ = select.select([self._wakeups], [], [], seconds)
        if ready:
            os.read(self._wakeups, 4096)

    def _collect(self) -> bool:
        """Returns whether any child is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            except ChildProcessError:
                return False
            if not pid:
                return True
            self.frozen.discard(pid)
            if os.WIFSTOPPED(status):
                self.frozen.add(pid)
            elif not os.WIFCONTINUED(status):
                self.exits[pid] = Exit(os.waitstatus_to_exitcode(status), time.time())
                if process := self._started.pop(pid, None):
                    process.returncode = self.exits[pid].code  # Or it would try to wait for the process itself.

    def _tell_guard(self) -> None:
        assert self._guard.stdin
        with contextlib.suppress(BrokenPipeError):  # The run is worth more than its guard.
            self._guard.stdin.write(" ".join(map(str, self._groups)).encode() + b"\n")


def _own_children() -> set[int]:
    """Without /proc there seem to be none, but then no orphans are adopted either."""
    children = set()
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):  # It has just ended.
            _state, parent, *_ = file.read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                children.add(int(file.parent.name))
    return children
