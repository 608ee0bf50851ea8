"""`rs.Shards`: a corpus that is too large for memory, and is read a few shards at a time."""

import contextlib
import copy
import functools
import math
import numbers
import os
import threading
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import IO, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from resumable.data import pulse
from resumable.data.shards.cache import ShardCache
from resumable.data.shards.formats import FORMATS
from resumable.data.shards.formats.base import ReadOptions, Record, Records, Shard, ShardFormat, Table
from resumable.data.shards.formats.tar import KEY_ENDS
from resumable.data.shards.function_key import function_key
from resumable.data.shards.index import Entry, Index, entry_name
from resumable.data.shards.paths import Paths, find_files
from resumable.data.shards.read_ahead import GivingUp, read_through
from resumable.data.shards.sharded_data import OpenShard, Preparation, ShardedData
from resumable.data.shards.source_file import no_such_shard
from resumable.errors import ResumableError
from resumable.samplers import whole_number

Length = Callable[[Record], float]

_RECORDS_AT_A_TIME = 64
_LENGTHS_CHECKED = 32
_LONGEST = 2**62


class _Located(NamedTuple):
    source: ShardFormat
    shard: Shard
    layout: Entry  # Where the index has its arrays.


class Shards(ShardedData):
    """A data set in tar, JSON Lines, Parquet or Arrow files, which replaces a streaming `IterableDataset`.

    The files may be in an object store. A resume goes straight to its place in them, on any number of ranks and
    workers. The first use reads every file once, to check it and to keep an index of its records on disk.

    A record is a dict: one line, one row, or the members of a tar file that share a stem, so that a/1.wav and a/1.txt
    give {"key": "a/1", "wav": b"...", "txt": b"..."}.

    Args:
        paths: One or more files, URLs or patterns, such as "s3://bucket/train-{000..127}.tar" or "corpus/*.parquet".
            A file's name gives its format. One without .tar, .tgz, .parquet, .arrow or .feather is JSON Lines. Tar
            files and JSON Lines may be compressed with gzip, zstd, bzip2 or xz.
        decode: Makes a sample from a record. It runs in the loader's workers. By default the record is the sample.
        length: Gives a record's length, such as its tokens or frames, for `sampler(max_tokens=...)`. A fraction is
            rounded up.
        columns: Those to read from Parquet and Arrow files. By default, all.
        key_ends: In a tar file, whether a member's stem ends at the "first dot" of its name or at the "last dot". By
            default it is the first, and names such as cat.1.jpg and cat.2.jpg, which leave a doubt, are refused.
        index: The directory or URL for the index. By default it is .resumable-index beside the first file, or else
            ~/.cache/resumable/index.
        cache: The local directory for copies of shards that are remote, compressed, Parquet or Arrow. By default it is
            in the system's temporary directory.
        cache_bytes: The most that the cache holds. By default it is 16 GiB, or half of the room on its disk.
        storage_options: For URLs, the options of their fsspec file system, such as its credentials.
        slice_bytes: Plain JSON Lines and Parquet files are cut into shards of about this many bytes.

    Raises:
        ResumableError: If a file is missing, cut or corrupt, or the index cannot be written.

    Example:
        >>> import json
        >>> with open("corpus.jsonl", "w") as file:
        ...     for text in ["a", "bb", "ccc"]:
        ...         print(json.dumps({"text": text}), file=file)
        >>> shards = rs.Shards("*.jsonl", decode=lambda record: record["text"].upper())
        >>> len(shards)
        3
        >>> list(rs.Loader(shards, batch_size=2, shuffle=False))
        [['A', 'BB'], ['CCC']]
    """

    def __init__(
        self,
        paths: Paths,
        decode: Callable[[Record], Any] | None = None,
        *,
        length: Length | None = None,
        columns: Iterable[str] | None = None,
        key_ends: str | None = None,
        index: str | os.PathLike[str] | None = None,
        cache: str | os.PathLike[str] | None = None,
        cache_bytes: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        slice_bytes: int = 16 << 20,
    ) -> None:
        if key_ends not in (None, *KEY_ENDS):
            raise ResumableError(f"key_ends must be one of {KEY_ENDS}, but got {key_ends!r}.", kind="bad_key_ends")
        chosen = None if columns is None else tuple([columns] if isinstance(columns, str) else columns)
        options = ReadOptions(whole_number("slice_bytes", slice_bytes, 1), chosen, key_ends)
        files = find_files(paths, storage_options)
        self.decode = decode
        self._cache = ShardCache(cache, None if cache_bytes is None else whole_number("cache_bytes", cache_bytes, 1))
        self._index = Index(index, files[0], storage_options)

        sources = [next(each for each in FORMATS if each.matches(file.name))(file, options) for file in files]
        parts = [(source, _layout_entry(source, part)) for source in sources for part in range(source.parts())]
        summaries = self._index.summaries([entry for _, entry in parts], "Indexing shards")
        self._shards: list[_Located] = []
        for (source, entry), summary in zip(parts, summaries, strict=True):
            self._shards += [_Located(source, Shard(*fields), entry) for fields in summary]

        contents = entry_name([each.shard.checksum for each in self._shards])
        super().__init__([each.shard.records for each in self._shards], contents, has_lengths=False)
        self._length_entries: list[Entry] = []
        if length:
            self._measure(length)

    def with_length(self, length: Length) -> Self:
        """Return this corpus as it would be with another `length` function."""
        other = copy.copy(self)
        other._measure(length)
        return other

    def lengths(self, shard: int) -> NDArray[np.int64]:
        """Return the length of each record of a shard, from the index. Without `length=`, they are all 1.

        Args:
            shard: The shard's number, counted from 0 through the sorted files.
        """
        if not self.has_lengths:
            return np.ones(self.counts[shard], dtype=np.int64)
        return self._index.table(self._length_entries[shard])["lengths"]

    def from_lengths(self, function: Callable[[NDArray[np.int64]], int], name: str) -> list[int]:
        """Return what a `function` makes of each shard's lengths. The index keeps the results under its `name`."""
        entries = [
            Entry(entry_name(entry.name, name), lambda shard=shard: (function(self.lengths(shard)), {}), entry.size)  # type: ignore[misc]
            for shard, entry in enumerate(self._length_entries)
        ]
        return self._index.summaries(entries, "Planning shards")

    def read(self, shard: int) -> list[Record]:
        """Read all records of a shard, without decoding them.

        Args:
            shard: The shard's number, counted from 0 through the sorted files.

        Raises:
            ResumableError: If the file no longer holds what the index says.
        """
        return list(self._each_record(shard, range(self.counts[shard])))

    def preparations(self, shards: Collection[int]) -> list[Preparation]:
        """Return the work that copies some `shards` to the cache, or brings them into the system's own."""
        return [functools.partial(self._prepare, self._shards[shard]) for shard in shards]

    def _prepare(self, located: _Located, is_cancelled: threading.Event) -> None:
        source, shard, _ = located
        if _is_read_in_place(located):
            read_through(source.file.location, range(shard.start, shard.stop), is_cancelled)
            return

        def write(target: IO[bytes]) -> None:
            source.copy(shard, GivingUp(target, is_cancelled))  # type: ignore[arg-type]

        self._cache.ensure(_copy_key(located), write, waits=False)

    def _open(self, shard: int) -> OpenShard:
        take = self._open_records(shard)
        decode = self.decode
        return take if decode is None else lambda places: [decode(record) for record in take(places)]

    def _open_records(self, shard: int) -> Callable[[list[int]], list[Record]]:
        located = self._shards[shard]
        records = self._open_file(located)

        def take(places: list[int]) -> list[Record]:
            try:
                return records.take(places)
            except ResumableError:
                self._cache.path_of(_copy_key(located)).unlink(missing_ok=True)  # The next start must not trust it.
                raise

        return take

    def _open_file(self, located: _Located) -> Records:
        source, shard, layout = located
        table = functools.partial(self._index.table, layout)
        try:
            if _is_read_in_place(located):
                return source.open(source.file.location, shard, table)
            while True:
                with pulse.taking_long():
                    path = self._cache.ensure(_copy_key(located), functools.partial(source.copy, shard))
                with contextlib.suppress(FileNotFoundError):  # Another process has needed the room meanwhile.
                    return source.open(str(path), shard, table)
        except FileNotFoundError:
            raise no_such_shard(source.file.location) from None

    def _each_record(self, shard: int, places: range) -> Iterator[Record]:
        if places:
            take = self._open_records(shard)
            for first in range(0, len(places), _RECORDS_AT_A_TIME):
                yield from take(list(places[first : first + _RECORDS_AT_A_TIME]))

    def _measure(self, length: Length) -> None:
        """Get every record's length into the index."""
        self.has_lengths = True
        key = function_key(length) or uuid.uuid4().hex
        # The key cannot know of a file that the function reads, so some lengths are part of it.
        filled = [shard for shard, count in enumerate(self.counts) if count]
        checked = []
        for shard in sorted(filled, key=self.counts.__getitem__)[:1]:
            stride = math.ceil(self.counts[shard] / _LENGTHS_CHECKED)
            checked = self._lengths_at(shard, range(0, self.counts[shard], stride), length)
        self._length_entries = [
            Entry(
                entry_name("lengths", each.shard, each.source.options, key, checked),
                functools.partial(self._length_table, shard, length),
                each.layout.size,
            )
            for shard, each in enumerate(self._shards)
        ]
        self._index.summaries(self._length_entries, "Measuring records")

    def _length_table(self, shard: int, length: Length) -> tuple[None, Table]:
        return None, {"lengths": np.array(self._lengths_at(shard, range(self.counts[shard]), length), dtype=np.int64)}

    def _lengths_at(self, shard: int, places: range, length: Length) -> list[int]:
        lengths = []
        for place, record in zip(places, self._each_record(shard, places), strict=True):
            try:
                lengths.append(_whole_length(length(record)))
            except Exception as error:
                raise ResumableError(
                    f"The length of {self._describe(shard, place)} is not known: {type(error).__name__}: {error}. "
                    "Fix or remove that record, or make length= give a number from 0 for it.",
                    kind="bad_length",
                ) from error
        return lengths

    def _describe(self, shard: int, place: int) -> str:
        source = self._shards[shard].source
        earlier = sum(each.shard.records for each in self._shards[:shard] if each.source is source)
        return f"record {earlier + place + 1:,} of {source.file.location}"


def _layout_entry(source: ShardFormat, part: int) -> Entry:
    name = entry_name("layout", type(source).__name__, source.file, source.options, part)
    return Entry(name, functools.partial(source.scan, part), source.file.size // source.parts())


def _is_read_in_place(located: _Located) -> bool:
    return located.shard.is_plain and not located.source.file.is_remote


def _copy_key(located: _Located) -> str:
    return entry_name("copy", located.layout.name, located.shard)


def _whole_length(value: Any) -> int:
    number = value.item() if hasattr(value, "item") else value
    if not isinstance(number, numbers.Real) or not 0 <= float(number) < _LONGEST:
        raise ValueError(f"it gave {value!r:.80}")
    return math.ceil(float(number))  # Upwards, so that no batch breaks its budget.
