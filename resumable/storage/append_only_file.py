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
    """The file is whole from its first moment: it appears with `head` in it."""
    write_atomically(path, head)
    return _Uploaded(path, head, claim) if is_remote(path) else AppendOnlyFile(path)


def pieces(path: Path, names: list[str]) -> list[Path]:
    """In order, a journal's files among the `names` in its folder."""
    later = [name for name in names if name.startswith(f"{path.name}.") and name.rpartition(".")[2].isdigit()]
    return [path.with_name(name) for name in [path.name] * (path.name in names) + sorted(later)]


def read_piece(path: Path) -> IO[bytes]:
    """An object is fetched whole: it is small, and may be replaced while it is read."""
    return io.BytesIO(path.read_bytes()) if is_remote(path) else path.open("rb")


class AppendOnlyFile:
    def __init__(self, path: Path) -> None:
        self._path, self._lock, self._waiting = path, threading.Lock(), bytearray()
        self._file = path.open("ab", buffering=0)

    def append(self, data: bytes) -> None:
        """Readers, and the next start after a kill, see it at once. It outlasts a power cut after `sync`."""
        with self._lock:
            self._waiting += data
            try:
                self._write()
            except OSError:
                return

    def sync(self) -> None:
        with self._lock:
            self._write()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _write(self) -> None:
        while self._waiting:
            del self._waiting[: self._file.write(self._waiting)]


class _Uploaded(AppendOnlyFile):
    """An object cannot be appended to, so the newest piece is written again as it grows, and then another begun."""

    def __init__(self, path: Path, head: bytes, claim: Claim) -> None:
        self._claim = claim
        self._path, self._lock, self._waiting = path, threading.Lock(), bytearray(head)
        self._piece, self._uploaded = 0, len(head)
        self._uploading, self._closed = threading.Lock(), threading.Event()
        threading.Thread(target=self._keep_uploading, name="resumable-upload", daemon=True).start()

    def append(self, data: bytes) -> None:
        with self._lock:
            self._waiting += data

    def sync(self) -> None:
        with self._uploading:
            with self._lock:
                data = bytes(self._waiting)
            if len(data) > self._uploaded:
                # In a folder that was deleted and used again, this name belongs to another run.
                self._claim.require_intact()
                write_atomically(
                    self._path.with_name(self._path.name + f".{self._piece:06d}" * bool(self._piece)), data
                )
                self._uploaded = len(data)
            if len(data) >= _PIECE_BYTES:
                with self._lock:
                    del self._waiting[: len(data)]
                self._piece, self._uploaded = self._piece + 1, 0

    def close(self) -> None:
        self._closed.set()

    def _keep_uploading(self) -> None:
        while not self._closed.wait(_UPLOAD_SECONDS):
            with contextlib.suppress(Exception):  # The next save reports a fault that lasts.
                self.sync()
