"""The host's waits for the device: where they happen, and the errors that only show at one."""

import contextlib
import os
import sys
import threading
import warnings
from pathlib import Path

import torch

_ROOT = f"{Path(__file__).parents[3]}{os.sep}"
# A wait belongs to the innermost line outside these.
_NOT_THE_PROGRAM = (
    f"{Path(torch.__file__).parent}{os.sep}",
    f"{Path(__file__).parent}{os.sep}",
    str(Path(__file__).parents[1] / "devices.py"),
    warnings.__file__,
)


class _State:
    late_error = None


_open_lists = {}


@contextlib.contextmanager
def waits():
    """Give a list that gains a (kind, "file:line") at each wait. Waits of background threads hold nothing up."""
    found = []
    _open_lists[id(found)] = found
    try:
        yield found
    finally:
        del _open_lists[id(found)]


def fail_late(message):
    """Raise at every wait from now on, as CUDA does after a kernel's fault. None ends it."""
    _State.late_error = message


def note(kind):
    """List a wait, if this thread is one that trains."""
    in_backward_pass = torch._C._current_graph_task_id() != -1
    if _open_lists and (threading.current_thread() is threading.main_thread() or in_backward_pass):
        # Autograd's thread may have no line of the program's. The main thread is then at its call of backward().
        main_frame = sys._current_frames()[threading.main_thread().ident]
        place = _programs_line(sys._getframe()) or _programs_line(main_frame)
        for found in _open_lists.values():
            found.append((kind, place))


def raise_late_error():
    if _State.late_error is not None:
        raise torch.AcceleratorError(_State.late_error)


def _programs_line(frame):
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_PROGRAM):
        frame = frame.f_back
    return frame and f"{frame.f_code.co_filename.removeprefix(_ROOT)}:{frame.f_lineno}"
