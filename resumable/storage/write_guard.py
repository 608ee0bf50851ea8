"""Keeps this process from changing a folder, as far as Python's audit events show its writes."""

import errno
import os
import sys
from pathlib import Path
from typing import Any

_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR
# For each event that changes a file, which of its arguments are the paths that it changes.
_CHANGED_ARGUMENTS = {
    "open": [0],
    "os.remove": [0],
    "os.rename": [0, 1],
    "os.truncate": [0],
    "os.link": [1],
    "os.symlink": [1],
    "shutil.rmtree": [0],
}


def forbid_writing_in(folder: Path, why: str) -> None:
    """Make each write, deletion and renaming in a folder raise PermissionError, until the process ends.

    Native code that opens a file itself, as `torch.save` does when it gets a path, is not seen.

    Args:
        folder: Its absolute path, without links.
        why: A clause for the error's message.
    """

    def refuse_writes(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _CHANGED_ARGUMENTS or (event == "open" and not arguments[2] & _WRITING_FLAGS):
            return
        for number in _CHANGED_ARGUMENTS[event]:
            path = arguments[number]
            if not isinstance(path, int) and Path(os.fsdecode(path)).resolve().is_relative_to(folder):
                raise PermissionError(errno.EACCES, f"The script may not change this file, as {why}", path)

    sys.addaudithook(refuse_writes)
