"""Reading and writing files durably, on a file system or in an object store."""

import contextlib
import errno
import fcntl
import os
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, cast
from urllib.parse import urlsplit

from resumable.errors import ResumableError

# How file systems such as CIFS and many FUSE mounts say that they have no fsync for folders.
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF)
_COPY_BYTES = 8 << 20
_clients: dict[int, Any] = {}


def locate(path: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Path:
    """Turn what the user has typed into a path.

    Args:
        path: A local path, or a URL such as "s3://bucket/run".
        options: For a URL, the options of its fsspec file system.

    Returns:
        For a URL a UPath, which does all that this package asks of a Path.

    Raises:
        ResumableError: The URL is malformed or holds a credential, or its store's package is missing.
    """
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
        raise ResumableError(
            f"{text} cannot be opened: {error}. Check the URL's scheme, and install the store's fsspec package, "
            "such as s3fs for s3:// or gcsfs for gs://.",
            kind="store_unavailable",
        ) from error
    return cast(Path, remote)


def _keep_clients() -> None:
    """Before a fork, hold on to every file system that fsspec has cached, be it ours or the script's.

    fsspec lets go of them in the child. Their finalizers would then close connections that the parent still uses.
    """
    classes = [spec.AbstractFileSystem] if (spec := sys.modules.get("fsspec.spec")) else []
    while classes:
        cls = classes.pop()
        classes += cls.__subclasses__()
        _clients.update({id(client): client for client in list(vars(cls)["_cache"].values())})


os.register_at_fork(before=_keep_clients)


def is_remote(path: Path) -> bool:
    """Whether a path lies in an object store.

    Args:
        path: From `locate`.
    """
    return getattr(path, "protocol", "") not in ("", "file")


def _store(path: Path) -> tuple[Any, str]:
    """The fsspec file system of a remote path, and the path's key in it."""
    return cast(Any, path).fs, cast(Any, path).path


def list_names(folder: Path) -> list[str]:
    """The names of what a folder holds, in no order.

    Args:
        folder: If there is no such folder, the list is empty.
    """
    try:
        if not is_remote(folder):
            return os.listdir(folder)
        store, key = _store(folder)
        return [name.rstrip("/").rpartition("/")[2] for name in store.ls(key, detail=False)]
    except (FileNotFoundError, NotADirectoryError):
        return []


def read_bytes(path: Path, limit: int) -> bytes:
    """Read a whole file, unless its size shows that it is corrupt.

    Args:
        path: The file.
        limit: The most bytes that it can have. A larger file reads as empty.
    """
    size = path.stat().st_size
    if size == 0 or size > limit:  # A pipe has no size, and reading it might never end.
        return b""
    return path.read_bytes()


def sync(folder: Path) -> None:
    """Put a folder's list of names on the disk, as far as its file system lets anyone.

    Args:
        folder: A local folder.
    """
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
    """Make a folder and its parents so that they outlast a power cut.

    Args:
        path: The folder, which may exist. In an object store nothing is done, as that has no folders.
    """
    if not is_remote(path) and not path.is_dir():
        make_folder(path.parent)
        with contextlib.suppress(FileExistsError):  # Another machine has made it, which this one does not see yet.
            path.mkdir()
        sync(path.parent)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[IO[bytes]]:
    """Open a new file, whose contents are on the disk when the block ends.

    Args:
        path: The file. Readers may see it half written; `write_atomically` prevents that.
    """
    with path.open("wb") as file:
        yield file
        if not is_remote(path):
            file.flush()
            os.fsync(file.fileno())


def write_past_cache(file: IO[bytes], block: memoryview) -> None:
    """Append to a local file straight on the disk, where its file system can.

    Filling the page cache takes many times the processor's time, and pushes out the training data.

    Args:
        file: Open for writing, at the start of a page.
        block: Whole pages, aligned in memory.
    """
    descriptor = file.fileno()
    written = 0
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


def write_atomically(path: Path, data: bytes | Iterable[bytes], *, many_writers: bool = False) -> None:
    """Write a file durably, so that it appears whole or not at all.

    Args:
        path: The file. Its folder is made if need be, and a file that is there is replaced.
        data: All that it will hold, whole or in parts. A local file's parts are written as they come.
        many_writers: Whether other processes may be writing the same file. Each then has a draft of its own, and the
            last to finish wins. Otherwise the draft has a fixed name, so that a killed writer's is used again.
    """
    parts = [data] if isinstance(data, bytes) else data
    if is_remote(path):
        store, key = _store(path)
        store.pipe_file(key, b"".join(parts))
        return
    make_folder(path.parent)
    ending = f".{uuid.uuid4().hex}.draft" if many_writers else ".draft"
    draft = path.with_name(path.name + ending)
    try:
        with writing(draft) as file:
            for part in parts:
                file.write(part)
        _publish(draft, path)
    except BaseException:
        if many_writers:  # Nobody would ever use this draft again.
            with contextlib.suppress(OSError):
                draft.unlink()
        raise


@contextlib.contextmanager
def writing_together(folder: Path, names: Iterable[str]) -> Iterator[dict[str, Path]]:
    """Write several local files aside, and give them their names only when the block has ended without an error.

    A full disk therefore changes none of them.

    Args:
        folder: Where they go. It is made if need be.
        names: Each file's path inside the folder. Files that are there are replaced.

    Yields:
        By each name, the path of its draft, which the caller writes with `writing`.
    """
    make_folder(folder)
    with tempfile.TemporaryDirectory(prefix=".drafts-", dir=folder) as scratch:
        drafts = {name: Path(scratch, str(number)) for number, name in enumerate(names)}
        yield drafts
        for name, draft in drafts.items():
            make_folder((folder / name).parent)
            _publish(draft, folder / name)


def _publish(draft: Path, path: Path) -> None:
    draft.replace(path)
    sync(path.parent)


def copy_file(source: Path, target: Path, may_link: bool) -> None:
    """Copy a file durably, also between a file system and an object store.

    Args:
        source: The original.
        target: The copy. Its folder is made if need be, and a file that is there is replaced.
        may_link: Whether a hard link will do, which takes no room. Only for a file that is never written again.
    """
    make_folder(target.parent)
    delete(target)  # It may be a link from an attempt that was killed, and writing to that would empty the source.
    is_linked = False
    if may_link and not (is_remote(source) or is_remote(target)):
        with contextlib.suppress(OSError):  # Another file system, or another user's file.
            os.link(source, target)
            is_linked = True
    if not is_linked:
        with source.open("rb") as original, writing(target) as copy:
            shutil.copyfileobj(original, copy, _COPY_BYTES)
    if not is_remote(target):
        sync(target.parent)


def create(path: Path, data: bytes) -> None:
    """Write a file only if there is none. In an object store this is a conditional write.

    Args:
        path: The file.
        data: All that it will hold.

    Raises:
        FileExistsError: Somebody else was first.
    """
    if is_remote(path):
        store, key = _store(path)
        try:
            store.pipe_file(key, data, mode="create")
        except OSError:
            if path.exists():  # Stores word the refusal differently.
                raise FileExistsError(str(path)) from None
            raise
    else:
        make_folder(path.parent)
        with path.open("xb") as file:
            file.write(data)


def delete(path: Path) -> None:
    """Delete a file, if it is there.

    Args:
        path: The file.
    """
    with contextlib.suppress(FileNotFoundError):
        if is_remote(path):
            store, key = _store(path)
            store.rm_file(key)
        else:
            path.unlink()
