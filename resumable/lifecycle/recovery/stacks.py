"""Looking from another thread at where the training thread is."""

import linecache
import os
import re
import sys
import sysconfig
import threading
import traceback
import types
from pathlib import Path
from typing import Self

import torch

_STANDARD = sysconfig.get_path("stdlib") + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = str(Path(__file__).parents[2]) + os.sep

_LOADING = (f"{_TORCH}utils/data/", f"{_OURS}data/")
_TALKING_TO_RANKS = (f"{_TORCH}distributed/", f"{_TORCH}autograd/", f"{_OURS}distributed/", f"{_OURS}devices/")
# Whoever is in one of these may rightly stand still for long: a compiler, another program, or a person at a debugger.
_TAKING_THEIR_TIME = (
    *("/torch/_inductor/", "/torch/utils/cpp_extension.py", "/triton/", "/op_builder/"),
    *("/subprocess.py", "/bdb.py", "/debugpy/", "/pydevd"),
)
_POOLS = ("/multiprocessing/", "/multiprocess/", "/concurrent/futures/", "/joblib/")
_CALL_OF_PROGRAM = re.compile(r"\b(system|popen|waitpid)\(")  # These have no frame of their own.


class Stack:
    """A thread's calls at one moment.

    Args:
        frames: Outermost first.
    """

    def __init__(self, frames: list[types.FrameType]) -> None:
        self.frames = frames
        self._lines = [frame.f_lineno or 0 for frame in frames]
        self._own = [frame for frame in frames if not _is_standard(frame)]
        # Library code that waits mostly polls, so its own frames come and go.
        waiting = list(self._own)
        while waiting and _file_of(waiting[-1]).startswith((*_LOADING, f"{_OURS}storage/")):
            waiting.pop()
        self._places = [(frame, frame.f_lasti) for frame in waiting]

    @classmethod
    def of(cls, thread: int) -> Self:
        """Look at the `thread` with this id."""
        frames = []
        frame = sys._current_frames().get(thread)
        while frame is not None:
            frames.append(frame)
            frame = frame.f_back
        return cls(frames[::-1])

    def is_same_as(self, other: "Stack") -> bool:
        """Whether the thread is in the very calls of an `other` look, and at the same place in each."""
        return self._places == other._places

    @property
    def takes_its_time(self) -> bool:
        """Whether it waits for something that may rightly take any time."""
        # What Inductor has compiled runs from its output_code.py, which is no sign of compiling.
        files = [_file_of(frame) for frame in self.frames if "/output_code.py" not in _file_of(frame)]
        files = [file for file in files if not file.endswith("/_inductor/utils.py")]
        return self._waits_for_processes() or any(part in file for file in files for part in _TAKING_THEIR_TIME)

    def _waits_for_processes(self) -> bool:
        """Whether the script has handed work to a shell or to a pool. A loader's own pool does not count."""
        if not self._own or _file_of(self._own[-1]).startswith((_OURS, _TORCH)):
            return False
        innermost = linecache.getline(_file_of(self.frames[-1]), self._lines[-1])
        # Only below the script's code, as a rank may itself be a process of multiprocessing.
        called = self.frames[self.frames.index(self._own[-1]) :]
        is_in_pool = any(part in _file_of(frame) for frame in called for part in _POOLS)
        return is_in_pool or _CALL_OF_PROGRAM.search(innermost) is not None

    @property
    def waits_for_loader(self) -> bool:
        """Whether it waits for a loader, which looks after its own workers."""
        return bool(self._own) and _file_of(self._own[-1]).startswith(_LOADING)

    @property
    def waits_for_ranks(self) -> bool:
        """Whether it seems to be in a collective."""
        if not self.frames:
            return False
        file = _file_of(self.frames[-1])
        is_waiting_engine = file.startswith(f"{_OURS}engines/") and ".wait()" in linecache.getline(
            file, self._lines[-1]
        )
        return is_waiting_engine or file.startswith(_TALKING_TO_RANKS)

    @property
    def place(self) -> str:
        """The innermost line outside Python's own library, for a message."""
        if not self._own:
            return "an unknown place"
        frame = self._own[-1]
        return f"line {self._lines[self.frames.index(frame)]} of {_file_of(frame)}"


def of_all_threads() -> str:
    """Spell out the stack of each thread but this one, the main thread's first."""
    frames = sys._current_frames()
    threads = [
        each for each in threading.enumerate() if each.ident in frames and each is not threading.current_thread()
    ]
    return "\n".join(f"{each.name}:\n{''.join(traceback.format_stack(frames[each.ident or 0]))}" for each in threads)


def _file_of(frame: types.FrameType) -> str:
    return frame.f_code.co_filename


def _is_standard(frame: types.FrameType) -> bool:
    return _file_of(frame).startswith(_STANDARD) and "-packages" not in _file_of(frame)
