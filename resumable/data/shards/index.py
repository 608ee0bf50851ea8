"""The index of a corpus: where each shard's records are, and how long they are.

With it, an epoch can be planned without reading the corpus. An entry is one small file, whose name is a hash of all
that it depends on. So a changed file or length function gets a new entry, and a corrupt entry is made again.
"""

import contextlib
import functools
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import safetensors.numpy
import xxhash

from resumable.data.forked_call import running_in_fork
from resumable.data.shards.formats.base import Table
from resumable.data.shards.source_file import SourceFile
from resumable.data.waiting import with_progress
from resumable.errors import ResumableError
from resumable.storage.checked_json import seal, unseal
from resumable.storage.files import is_remote, locate, write_atomically
from resumable.storage.retry import with_retries
from resumable.storage.shared_file import make_once

LAYOUT_VERSION = 2
_MOST_HELPERS = 16
_HELPERS_FOR_A_STORE = 8  # They mostly wait, so they need no core each.
_WORTH_HELPERS = 16 << 20  # Less is read sooner than processes are started.
_LONGEST_SUMMARY = 64 << 20


class Entry(NamedTuple):
    """One thing that the index keeps.

    Args:
        name: From `entry_name`.
        compute: Returns a summary in plain values, which is quick to read, and arrays, which are read when needed.
        size: About how many bytes of the corpus that reads.
    """

    name: str
    compute: Callable[[], tuple[Any, Table]]
    size: int


def entry_name(*causes: object) -> str:
    """Name an entry or a copy by the `causes` that its contents depend on, whose `repr` must say all of them."""
    return xxhash.xxh3_128_hexdigest(ascii((LAYOUT_VERSION, *causes)).encode())


class Index:
    """A folder of entries, which any number of processes fill together.

    Args:
        place: The user's folder or URL, if any.
        first_file: Of the corpus. By default the index is beside it, or else in the user's cache folder.
        storage_options: For a URL, the options of its fsspec file system.
    """

    def __init__(
        self, place: str | os.PathLike[str] | None, first_file: SourceFile, storage_options: Mapping[str, Any] | None
    ) -> None:
        located = None if place is None else locate(place, storage_options)
        self._url = str(located) if located and is_remote(located) else None
        self._storage_options = storage_options
        self._waits_for_store = first_file.is_remote
        self._fallback: Path | None = None
        users_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "resumable" / "index"
        if located and not self._url:
            self._folder = located.absolute()
        elif located or first_file.is_remote:
            self._folder = users_cache
        else:
            self._folder = Path(first_file.location).parent / ".resumable-index"
            self._fallback = users_cache  # Corpora often lie where their readers may not write.

    def summaries(self, entries: Sequence[Entry], label: str) -> list[Any]:
        """Return the summary of each of some `entries`. Missing ones are computed in parallel, under a `label`."""
        missing = [entry for entry in entries if not self._path_of(entry).exists()]
        with contextlib.ExitStack() as helpers:
            for _ in range(self._helpers_for(missing)):
                helpers.enter_context(running_in_fork(functools.partial(self._help_with, missing)))
            # A helper's error is not lost, as this process then computes that entry itself.
            return [self._read(entry, with_table=False)[0] for entry in with_progress(entries, len(entries), label)]

    def table(self, entry: Entry) -> Table:
        """Return the arrays of an `entry`."""
        return self._read(entry, with_table=True)[1]

    def _helpers_for(self, missing: Sequence[Entry]) -> int:
        if not self._waits_for_store and sum(entry.size for entry in missing) < _WORTH_HELPERS:
            return 0
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        helpers = max(cores, _HELPERS_FOR_A_STORE) if self._waits_for_store else cores
        return min(helpers, _MOST_HELPERS, len(missing) - 1)

    def _help_with(self, entries: Sequence[Entry]) -> None:
        # Each begins elsewhere, so that they also share the work where a file system has no locks.
        first = random.SystemRandom().randrange(len(entries))
        for entry in [*entries[first:], *entries[:first]]:
            self._make(entry, waits=False)

    def _path_of(self, entry: Entry) -> Path:
        """Where the entry is, or else where it goes."""
        path = self._folder / f"{entry.name}.entry"
        if self._fallback and not path.exists() and not _can_write(self._folder):
            return self._fallback / path.name
        return path

    def _read(self, entry: Entry, with_table: bool) -> tuple[Any, Table]:
        while True:
            path = self._make(entry, waits=True)
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                if contents := _decode(file, with_table):
                    return contents
                self._replace_corrupt(entry, path)

    def _replace_corrupt(self, entry: Entry, path: Path) -> None:
        with self._writing(path):
            write_atomically(path, _encode(*entry.compute()), many_writers=True)

    def _make(self, entry: Entry, waits: bool) -> Path:
        path = self._path_of(entry)
        if not path.exists():
            with self._writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                make_once(path, lambda file: file.write(self._fetch_or_compute(entry)), waits)
        return path

    def _fetch_or_compute(self, entry: Entry) -> bytes:
        if not self._url:
            return _encode(*entry.compute())
        shared = locate(f"{self._url}/{entry.name}.entry", self._storage_options)
        with contextlib.suppress(FileNotFoundError):
            return with_retries(shared.read_bytes)
        data = _encode(*entry.compute())
        with_retries(lambda: write_atomically(shared, data))
        return data

    @contextlib.contextmanager
    def _writing(self, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.filename and not Path(error.filename).is_relative_to(path.parent) and path.parent.is_dir():
                raise  # It is about a file of the corpus.
            raise ResumableError(
                f"The shards' index cannot be written to {self._url or path.parent}: {error}. "
                "Name a directory that can be written with rs.Shards(..., index=...).",
                kind="index_not_writable",
            ) from error


def _can_write(folder: Path) -> bool:
    return os.access(folder if folder.exists() else folder.parent, os.W_OK)


def _encode(summary: Any, table: Table) -> bytes:
    arrays = safetensors.numpy.save(table)
    return seal({"summary": summary, "arrays": xxhash.xxh3_64_hexdigest(arrays)}) + arrays


def _decode(file: IO[bytes], with_table: bool) -> tuple[Any, Table] | None:
    """None if the entry is corrupt."""
    head = unseal(file.readline(_LONGEST_SUMMARY))
    if head is None:
        return None
    if not with_table:
        return head["summary"], {}
    arrays = file.read()
    if xxhash.xxh3_64_hexdigest(arrays) != head["arrays"]:
        return None
    return head["summary"], safetensors.numpy.load(arrays)
