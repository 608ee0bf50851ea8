"""What a benchmark is given: its device, a folder, a clock and a way to count waits."""

import contextlib
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch

# Makes a context that gives a list. Once it is left, that has the place of each wait of the host for the device.
WaitCounter = Callable[[], contextlib.AbstractContextManager[list[str]]]


@dataclass(frozen=True)
class Setup:
    """Where and how a benchmark runs.

    Attributes:
        device: Where to train.
        small: Whether to shrink everything.
        scratch: A folder on a disk, which is deleted afterwards.
        count_waits: The device's counter, or None for the CPU, which nothing waits for.
    """

    device: torch.device
    small: bool
    scratch: Path
    count_waits: WaitCounter | None = None

    def now(self) -> float:
        """Wait until the device has done all its work, and read the clock."""
        torch.get_device_module(self.device).synchronize()
        return time.perf_counter()

    def time_steps(self, loop: Iterator[None], steps: int) -> float:
        """Take so many `steps` of a `loop`, and return the seconds for one."""
        began = self.now()
        for _ in range(steps):
            next(loop)
        return (self.now() - began) / steps


@contextlib.contextmanager
def cuda_waits() -> Iterator[list[str]]:
    """The `WaitCounter` for CUDA.

    torch's debug mode overlooks waits for an event or for the whole device. So a profile hook notes each call of a
    native function that synchronizes, and the debug mode gives all other waits, such as those in `item`.
    """
    places: list[str] = []
    noted_lines = set()

    def note_call(frame: FrameType, kind: str, function: Any) -> None:
        if kind == "c_call" and "synchronize" in function.__name__:
            noted_lines.add((frame.f_code.co_filename, frame.f_lineno))
            is_wrapper = frame.f_code.co_name == "synchronize"  # Such as torch.cuda.synchronize.
            caller = frame.f_back if is_wrapper and frame.f_back else frame
            places.append(_place(caller.f_code.co_filename, caller.f_lineno))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        sys.setprofile(note_call)
        try:
            yield places
        finally:
            sys.setprofile(None)
            torch.cuda.set_sync_debug_mode("default")
    for warning in caught:
        if "called a synchronizing" in str(warning.message) and (warning.filename, warning.lineno) not in noted_lines:
            places.append(_place(warning.filename, warning.lineno))


def _place(file: str, line: int) -> str:
    return f"{'/'.join(Path(file).parts[-2:])}:{line}"
