"""The files through which ranks reach each other once their connections are gone."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from resumable.storage.files import delete, is_remote, list_names, write_atomically

T = TypeVar("T")

_FOLDER = "recovery"
_PASSING = re.compile(r"start-\d+\.(moving|rank-\d+\.(saving|done|.*\.state))")


class HandOver:
    """Small files that the ranks of one start leave for each other in the run's folder.

    Args:
        run: That folder.
        start: The start's number.
    """

    def __init__(self, run: Path, start: int) -> None:
        self._folder = run / _FOLDER
        self._prefix = f"start-{start:04d}."
        self._pause = 0.25 if is_remote(run) else 0.005

    def path(self, name: str) -> Path:
        """Where the file with this `name` is."""
        return self._folder / f"{self._prefix}{name}"

    def leave(self, name: str, data: bytes = b"") -> None:
        """Write some `data` under a `name`."""
        write_atomically(self.path(name), data, many_writers=True)

    def names(self) -> set[str]:
        """Those of the files that are there now."""
        return {name.removeprefix(self._prefix) for name in list_names(self._folder) if name.startswith(self._prefix)}

    def read(self, name: str) -> bytes:
        """What the file with this `name` holds."""
        return self.path(name).read_bytes()

    def earlier_starts_with(self, ending: str) -> int:
        """How many other starts have left a file whose name has this `ending`."""
        names = (name for name in list_names(self._folder) if name.endswith(ending))
        return len({name.partition(".")[0] for name in names if not name.startswith(self._prefix)})

    def clear_earlier_starts(self) -> None:
        """Delete what their ranks have left for each other. The stacks are for the user, and stay."""
        for name in list_names(self._folder):
            if _PASSING.fullmatch(name) and not name.startswith(self._prefix):
                delete(self._folder / name)

    def wait_for(self, look: Callable[[], T], seconds: float) -> T:
        """Call `look` until its result is true or so many `seconds` have passed, and return its last result."""
        deadline = time.monotonic() + seconds
        while not (result := look()) and time.monotonic() < deadline:
            time.sleep(self._pause)
        return result
