"""Local copies of shards, in a folder of bounded size that all processes of a machine share."""

import contextlib
import errno
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

import xxhash

from resumable.errors import ResumableError
from resumable.storage.file_locks import running_kernel
from resumable.storage.shared_file import DRAFT, delete_if_abandoned, make_once

_DEFAULT_BYTES = 16 << 30
_OURS = re.compile(r"[0-9a-f]{32}\.shard(\..*)?")  # Nothing else in the folder is ever deleted.


class ShardCache:
    """A copy is written aside and then renamed, so a kill leaves none half made. Those used longest ago go first.

    A copy may be deleted at any time. Whoever has it open keeps it, and whoever wants it makes it again.

    Args:
        folder: By default, one in the system's temporary folder that only this user can read.
        most_bytes: By default 16 GiB, or half of the room that the disk has for it if that is less.
    """

    def __init__(self, folder: str | os.PathLike[str] | None, most_bytes: int | None) -> None:
        self._is_default = folder is None
        default = Path(tempfile.gettempdir(), f"resumable-shards-{os.getuid()}")
        self.folder = default if folder is None else Path(folder).expanduser().absolute()
        self._most_bytes = most_bytes
        self._kernel = running_kernel()

    def path_of(self, key: str) -> Path:
        """Where the copy with a `key` is, if it is there."""
        # A power cut may have damaged what was written before this boot.
        name = xxhash.xxh3_128_hexdigest(f"{self._kernel} {key}".encode())
        return self.folder / f"{name}.shard"

    def ensure(self, key: str, write: Callable[[IO[bytes]], None], waits: bool = True) -> Path:
        """Return the path of a copy.

        Args:
            key: Differs whenever the contents do.
            write: Writes the copy, if no process has.
            waits: Whether to wait for another process that is writing it.

        Raises:
            ResumableError: If the folder cannot be written.
        """
        path = self.path_of(key)
        try:
            self._make_folder()
            with contextlib.suppress(FileNotFoundError):
                os.utime(path)  # Marks it as used.
                return path
            make_once(path, write, waits)
            self._make_room(keep=path)
        except OSError as error:
            is_ours = str(self.folder) in str(error) or error.errno in (errno.ENOSPC, errno.EDQUOT)
            if not is_ours:
                raise
            raise ResumableError(
                f"The shards' cache cannot be written to {self.folder}: {error}. "
                "Name another folder with rs.Shards(..., cache=...), or a smaller size with cache_bytes=.",
                kind="cache_not_writable",
            ) from error
        return path

    def _make_folder(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self._is_default and self.folder.lstat().st_uid != os.getuid():
            raise PermissionError(errno.EACCES, "It belongs to another user", str(self.folder))

    def _make_room(self, keep: Path) -> None:
        files = []
        for entry in os.scandir(self.folder):
            with contextlib.suppress(FileNotFoundError):  # Other processes do the same.
                if _OURS.fullmatch(entry.name):
                    files.append((entry.stat().st_mtime_ns, entry.stat().st_size, Path(entry.path)))
        used = sum(size for _, size, _ in files)
        limit = self._most_bytes or min(_DEFAULT_BYTES, (used + shutil.disk_usage(self.folder).free) // 2)
        for _, size, path in sorted(files):
            if used <= limit:
                break
            if path.name.endswith(DRAFT):
                delete_if_abandoned(path)
            elif path != keep:
                path.unlink(missing_ok=True)
            if not path.exists():
                used -= size
