"""One file of a corpus, on a file system or in an object store."""

import io
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import IO, Any, Self, TypeVar

from resumable.data import pulse
from resumable.errors import ResumableError
from resumable.storage.retry import is_storage_fault, with_retries

T = TypeVar("T")

BLOCK_BYTES = 8 << 20  # Of one request to a store.
# By which stores tell one version of an object from the next. The first that a store has is used.
_VERSION_KEYS = ("ETag", "etag", "blob_id", "generation", "LastModified", "last_modified", "mtime", "created")
_CLOCK_TICK_SECONDS = 0.01  # The kernel gives two writes within this time the same stamp.


@dataclass(frozen=True)
class SourceFile:
    """A file as it was when it was found.

    Args:
        location: Its absolute path, or its URL.
        size: In bytes.
        version: Changes whenever it is written to.
        storage_options: For a URL, the options of its fsspec file system. None for a local file.
    """

    location: str
    size: int
    version: str
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)

    @classmethod
    def local(cls, path: str) -> Self:
        """Look at the file at an absolute `path`."""
        status = os.stat(path)
        if abs(time.time() - status.st_ctime) < _CLOCK_TICK_SECONDS:
            time.sleep(_CLOCK_TICK_SECONDS)  # So that any later write shows.
            status = os.stat(path)
        # Tools that copy files set mtime as they like, but nothing can set ctime.
        return cls(path, status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}")

    @classmethod
    def remote(cls, url: str, info: Mapping[str, Any], storage_options: Mapping[str, Any]) -> Self:
        """Describe the object at a `url` by the `info` that a file system with these `storage_options` has given."""
        version = next((info[key] for key in _VERSION_KEYS if info.get(key)), "")
        return cls(url, info["size"], str(version), storage_options)

    @property
    def name(self) -> str:
        """The file's name in lower case, by which its format is known."""
        return self.location.rpartition("/")[2].lower()

    @property
    def is_remote(self) -> bool:
        """Whether it is read through fsspec."""
        return self.storage_options is not None

    def open(self) -> IO[bytes]:
        """Open the file for reading. From a store it comes in large blocks, and with retries."""
        if self.is_remote:
            return io.BufferedReader(_RemoteBytes(self), min(BLOCK_BYTES, self.size + 1))
        return open(self.location, "rb")

    def download(self, start: int, stop: int) -> bytes:
        """Fetch the bytes from `start` to `stop` of this remote file, in one request."""
        return self.ask_store(lambda store, key: store.cat_file(key, start=start, end=stop))

    def has_changed(self) -> bool:
        """Whether the file has been written to since it was found."""
        if self.storage_options is None:
            return self.local(self.location) != self
        info = self.ask_store(lambda store, key: store.info(key))
        return self.remote(self.location, info, self.storage_options) != self

    def ask_store(self, request: Callable[[Any, str], T]) -> T:
        """Make a `request` about this remote file, as `ask_store` does."""
        return ask_store(self.location, self.storage_options or {}, request)


def ask_store(url: str, storage_options: Mapping[str, Any], request: Callable[[Any, str], T]) -> T:
    """Make a request to an object store, and repeat it for about a minute while that fails.

    Args:
        url: What it is about.
        storage_options: The options of the store's fsspec file system.
        request: Gets that file system, and the URL's key in it.

    Raises:
        ResumableError: If there is no such object, or it cannot be read.
    """
    import fsspec  # On use, as local corpora do not need it.

    # Each time anew, as a client does not survive a fork. fsspec keeps one for each process.
    store, key = fsspec.core.url_to_fs(url, **{**storage_options, "use_listings_cache": False})
    try:
        with pulse.taking_long():
            return with_retries(lambda: request(store, key))
    except FileNotFoundError:
        raise no_such_shard(url) from None
    except Exception as error:
        if not is_storage_fault(error):
            raise
        raise ResumableError(
            f"{url} cannot be read: {type(error).__name__}: {error}. Check the store's address and the credentials, "
            "in the environment or in storage_options.",
            kind="shard_unreadable",
        ) from error


def no_such_shard(location: str) -> ResumableError:
    """Make the error for a `location` that has no file."""
    return ResumableError(
        f'There is no shard {location}. Give the paths of files, or a pattern such as "corpus/*.tar".',
        kind="no_such_shard",
    )


class _RemoteBytes(io.RawIOBase):
    """Each read is one request, which can be repeated alone."""

    def __init__(self, file: SourceFile) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        start = self._position
        stop = min(start + len(buffer), self._file.size)
        if start >= stop:
            return 0
        data = self._file.download(start, stop)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
