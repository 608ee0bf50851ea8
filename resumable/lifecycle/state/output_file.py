"""A file that a loop writes its results to. A resume takes it back to where it was, so that no row comes twice."""

import io
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash

from resumable.errors import ResumableError

_BYTES_COMPARED = 4096


def is_output_file(value: Any) -> bool:
    """Whether `value` is an ordinary file that is open for writing."""
    if not isinstance(value, io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom | io.FileIO) or value.closed:
        return False
    binary = getattr(value, "buffer", value)
    raw = getattr(binary, "raw", binary)
    return isinstance(raw, io.FileIO) and raw.writable() and isinstance(raw.name, str) and os.path.isfile(raw.name)


class OutputFile:
    """The length of a file that is appended to. One that was opened with "w" is emptied at each start, and saved whole.

    Args:
        file: The open file, or the path of one that the loop opens for appending.

    Attributes:
        name: Its path, as the script has written it.
        is_appended_to: Whether it outlasts a start.
    """

    def __init__(self, file: IO[Any] | os.PathLike[str]) -> None:
        self._file = None if isinstance(file, os.PathLike) else file
        self.name = os.fspath(file) if isinstance(file, os.PathLike) else file.name
        self.is_appended_to = self._file is None or "a" in self._file.mode
        self._path = Path(self.name).absolute()

    def flush(self) -> None:
        """Put all that has been written on the disk."""
        if self._file and not self._file.closed:
            self._file.flush()
        if self._path.exists():
            with self._path.open("rb") as file:
                os.fsync(file.fileno())

    def discard_writes(self) -> None:
        """If the file is open, let all that is written to it from now on go nowhere."""
        if self._file:
            with tempfile.TemporaryFile() as nowhere:  # Unlike the null device, it can be synced.
                os.dup2(nowhere.fileno(), self._file.fileno())

    def length(self) -> int:
        """How many bytes have been written, without waiting for the disk."""
        if self._file and not self._file.closed:
            self._file.flush()
        return self._size()

    def state_dict(self, length: int | None = None) -> dict[str, Any]:
        """Where the file ends, with a hash of its last bytes; or all of it. It may be taken to have a `length`."""
        self.flush()
        size = self._size() if length is None else length
        if self.is_appended_to:
            return {"size": size, "ending": self._hash_before(size)}
        return {"contents": np.fromfile(self._path, np.uint8, size) if size else np.zeros(0, np.uint8)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take the file back to a `state`. What is cut off is kept beside it, in case another program has written that.

        Raises:
            ResumableError: The file no longer has what was written to it.
        """
        self.flush()
        if "contents" in state:
            self._path.write_bytes(state["contents"].tobytes())
        elif self._size() < state["size"] or self._hash_before(state["size"]) != state["ending"]:
            raise ResumableError(
                f"{self.name} no longer begins with the {state['size']:,} bytes that it had when the run was saved, "
                "so the rows of the finished steps are missing. Put the file back, or start again in another folder.",
                kind="output_changed",
            )
        elif self._size() > state["size"]:
            self._cut(state["size"])
        if self._file and not self._file.closed:
            self._file.seek(0, os.SEEK_END)

    def _cut(self, size: int) -> None:
        with self._path.open("r+b") as file:
            file.seek(size)
            with self._path.with_name(f".{self._path.name}.cut-{time.time_ns()}").open("wb") as kept:
                shutil.copyfileobj(file, kept)
            file.truncate(size)

    def _size(self) -> int:
        return self._path.stat().st_size if self._path.exists() else 0

    def _hash_before(self, size: int) -> str:
        if not size:
            return ""
        with self._path.open("rb") as file:
            start = file.seek(max(0, size - _BYTES_COMPARED))
            return xxhash.xxh3_64_hexdigest(file.read(size - start))
