"""Durable files and self-checking JSON, on a file system or in an object store."""

import contextlib
import errno
import fcntl
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, cast
from urllib.parse import urlsplit

from resumable.errors import ResumableError

# How file systems such as CIFS and many FUSE mounts say that they have no fsync for folders.
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF)


def locate(path: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Path:
    """A local path, or for a URL a UPath, which does all that this package asks of a Path."""
    if is_remote(cast(Path, path)):
        return cast(Path, path)
    text = os.fspath(path).removeprefix("file://")
    if re.match(r"(s3|gs|gcs|az|abfs):/[^/]", text):
        raise ResumableError(
            f"{text} looks like a URL that has lost a slash to pathlib.Path. Pass it as a string.",
            kind="url_through_pathlib",
        )
    if "://" not in text:
        return Path(text).expanduser()
    url = urlsplit(text)
    if url.password or "?" in text or "#" in text:
        raise ResumableError(
            f"A {url.scheme}:// URL must be plain, with no password, '?' or '#'. "
            "Give credentials in the environment, or as storage_options.",
            kind="url_with_secret",
        )
    from upath import UPath  # On use, as local runs do not need fsspec.

    try:
        # Other processes write here too, so a remembered listing would be wrong.
        remote = UPath(text.rstrip("/"), **{**(options or {}), "use_listings_cache": False})
        remote.fs  # noqa: B018 (imports the store's package)
    except (ImportError, ValueError) as error:
        raise ResumableError(f"{text} cannot be opened: {error}", kind="store_unavailable") from error
    return cast(Path, remote)


def is_remote(path: Path) -> bool:
    return getattr(path, "protocol", "") not in ("", "file")


def _store(path: Path) -> tuple[Any, str]:
    return cast(Any, path).fs, cast(Any, path).path


def list_names(folder: Path) -> list[str]:
    """What a folder holds; nothing, if there is no such folder."""
    try:
        if not is_remote(folder):
            return os.listdir(folder)
        store, key = _store(folder)
        return [name.rstrip("/").rpartition("/")[2] for name in store.ls(key, detail=False)]
    except (FileNotFoundError, NotADirectoryError):
        return []


def read_bytes(path: Path, limit: int) -> bytes:
    """Nothing, if the file is over `limit` bytes, which only damage can make it. A pipe has no size and is not read."""
    return path.read_bytes() if 0 < path.stat().st_size <= limit else b""


def sync(folder: Path) -> None:
    """Put a local folder's list of names on the disk, as far as its file system lets anyone."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:  # One may be allowed to make a folder in a parent that one may not list.
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise
    finally:
        os.close(descriptor)


def make_folder(path: Path) -> None:
    """Make a folder and its parents so that they outlast a power cut. An object store has no folders."""
    if not is_remote(path) and not path.is_dir():
        make_folder(path.parent)
        with contextlib.suppress(FileExistsError):  # Another machine has made it, which this one does not see yet.
            path.mkdir()
        sync(path.parent)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """A new file, which is durable afterwards."""
    with path.open("wb") as file:
        yield file
        if not is_remote(path):
            file.flush()
            os.fsync(file.fileno())


def write_past_cache(file: IO[bytes], block: memoryview) -> None:
    """Write whole, aligned pages of a local file straight to the disk, where its file system can.

    Filling the page cache takes many times the processor's time, and pushes out the training data.
    """
    descriptor, written = file.fileno(), 0
    file.flush()
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | getattr(os, "O_DIRECT", 0))
        written = os.write(descriptor, block)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    finally:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
    file.write(block[written:])


def write_atomically(path: Path, data: bytes) -> None:
    """Make `path` appear whole, or not at all."""
    if is_remote(path):
        store, key = _store(path)
        store.pipe_file(key, data)
    else:
        make_folder(path.parent)
        with writing(draft := path.with_name(path.name + ".draft")) as file:
            file.write(data)
        draft.replace(path)
        sync(path.parent)


def copy_file(source: Path, target: Path, may_link: bool) -> None:
    """Durably. A file that will never be written again `may_link`, and then takes no more room."""
    make_folder(target.parent)
    delete(target)  # It may be a link from an attempt that was killed, and writing to that would empty the source.
    is_linked = False
    if may_link and not (is_remote(source) or is_remote(target)):
        with contextlib.suppress(OSError):  # Another file system, or another user's file.
            os.link(source, target)
            is_linked = True
    if not is_linked:
        with source.open("rb") as original, writing(target) as copy:
            shutil.copyfileobj(original, copy, 8 << 20)
    if not is_remote(target):
        sync(target.parent)


def create(path: Path, data: bytes) -> None:
    """Write a file only if there is none, or raise FileExistsError. In an object store this is a conditional write."""
    if is_remote(path):
        store, key = _store(path)
        try:
            store.pipe_file(key, data, mode="create")
        except OSError as error:
            # Stores word the refusal differently.
            raise (FileExistsError(str(path)) if path.exists() else error) from None
    else:
        make_folder(path.parent)
        with path.open("xb") as file:
            file.write(data)


def delete(path: Path) -> None:
    """A file, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        if is_remote(path):
            store, key = _store(path)
            store.rm_file(key)
        else:
            path.unlink()
