"""A file that is only appended to. What cannot be written now waits in memory, so a full disk ends no step."""

import contextlib
import io
import os
import threading
from pathlib import Path
from typing import IO

from resumable.storage.files import is_remote, write_atomically
from resumable.storage.folder_lock import Claim

_UPLOAD_SECONDS = 20.0
_PIECE_BYTES = 1 << 20


def open_append_only(path: Path, head: bytes, claim: Claim) -> "AppendOnlyFile":
    """Begin a new file that is only appended to.

    Args:
        path: The file. In an object store, later pieces get a number after this name.
        head: The file appears with these bytes in it, so that it is whole from its first moment.
        claim: The writer's claim on the run's folder.
    """
    write_atomically(path, head)
    return _UploadedFile(path, head, claim) if is_remote(path) else AppendOnlyFile(path)


def pieces(path: Path, names: list[str]) -> list[Path]:
    """The pieces of an append-only file, in order. On a file system there is only one.

    Args:
        path: As it was given to `open_append_only`.
        names: All the names in its folder.
    """
    later = [name for name in names if name.startswith(f"{path.name}.") and name.rpartition(".")[2].isdigit()]
    first = [path.name] if path.name in names else []
    return [path.with_name(name) for name in first + sorted(later)]


def read_piece(path: Path) -> IO[bytes]:
    """Open a piece for reading. An object is fetched whole: it is small, and may be replaced while it is read.

    Args:
        path: From `pieces`.
    """
    return io.BytesIO(path.read_bytes()) if is_remote(path) else path.open("rb")


class AppendOnlyFile:
    """A local file that several threads may append to. Get one from `open_append_only`.

    Args:
        path: The file.
    """

    def __init__(self, path: Path) -> None:
        self._lock = threading.Lock()
        self._waiting = bytearray()
        self._file = path.open("ab", buffering=0)

    def append(self, data: bytes) -> None:
        """Add to the file. Readers, and the next start after a kill, see it at once.

        Args:
            data: If it cannot be written now, it waits in memory.
        """
        with self._lock:
            self._waiting += data
            try:
                self._write()
            except OSError:  # The data waits, and `sync` reports a fault that lasts.
                return

    def sync(self) -> None:
        """Make all that was appended outlast a power cut.

        Raises:
            OSError: It still cannot be written.
        """
        with self._lock:
            self._write()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        """Close the file. Call `sync` first, or what is still waiting is lost."""
        self._file.close()

    def _write(self) -> None:
        while self._waiting:
            written = self._file.write(self._waiting)
            del self._waiting[:written]


class _UploadedFile(AppendOnlyFile):
    """An object cannot be appended to, so the newest piece is written again as it grows, and then another begun."""

    def __init__(self, path: Path, head: bytes, claim: Claim) -> None:
        self._claim = claim
        self._path = path
        self._lock = threading.Lock()
        self._waiting = bytearray(head)  # All of the newest piece.
        self._piece = 0
        self._uploaded = len(head)  # How many bytes of the newest piece the store has.
        self._uploading = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._keep_uploading, name="resumable-upload", daemon=True).start()

    def append(self, data: bytes) -> None:
        """Add to what the next upload sends."""
        with self._lock:
            self._waiting += data

    def sync(self) -> None:
        """Upload the newest piece now, if it has grown."""
        with self._uploading:
            with self._lock:
                data = bytes(self._waiting)
            if len(data) > self._uploaded:
                # In a folder that was deleted and used again, this name belongs to another run.
                self._claim.require_intact()
                write_atomically(self._newest_piece(), data)
                self._uploaded = len(data)
            if len(data) >= _PIECE_BYTES:
                with self._lock:
                    del self._waiting[: len(data)]
                self._piece += 1
                self._uploaded = 0

    def close(self) -> None:
        """Stop uploading."""
        self._closed.set()

    def _newest_piece(self) -> Path:
        if self._piece == 0:
            return self._path
        return self._path.with_name(f"{self._path.name}.{self._piece:06d}")

    def _keep_uploading(self) -> None:
        while not self._closed.wait(_UPLOAD_SECONDS):
            with contextlib.suppress(Exception):  # The next save reports a fault that lasts.
                self.sync()
