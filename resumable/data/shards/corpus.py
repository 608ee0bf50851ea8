"""`rs.Shards`: a corpus that is too large for memory, and is read a few shards at a time."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resumable.data.shards.formats import Record, Shard, shards_of
from resumable.data.shards.index import ensure_entry
from resumable.data.shards.reader import Reader
from resumable.errors import ResumableError
from resumable.samplers import ShardSampler


class Shards:
    """A data set in tar files or JSON Lines manifests, which replaces a streaming `IterableDataset`.

    Only a few shards are in memory at a time, and a resume reads only those again. The first use reads every shard
    once, to count its records, and keeps the counts in an index on disk.

    A record is a dict. In a manifest it is one line. In a tar file it is the neighboring files with one stem, so that
    a/1.wav and a/1.txt give {"key": "a/1", "wav": b"...", "txt": b"..."}.

    Args:
        paths: The files, in any order, or one file. A name with .tar or .tgz is a tar file, and any other a manifest.
        decode: Makes a sample from a record. It runs in the loader's workers. By default the record is the sample.
        length: Gives a record's length, such as its tokens or frames. It is needed for `sampler(max_tokens=...)`.
        index: The directory for the index. By default it is .resumable-index beside the first file.
        slice_bytes: A manifest is cut into shards of about this many bytes.

    Raises:
        ResumableError: If a file is missing or corrupt, or the index cannot be written.

    Example:
        >>> import json
        >>> with open("corpus.jsonl", "w") as file:
        ...     for text in ["a", "bb", "ccc"]:
        ...         print(json.dumps({"text": text}), file=file)
        >>> shards = rs.Shards(["corpus.jsonl"], decode=lambda record: record["text"].upper())
        >>> len(shards)
        3
        >>> list(rs.Loader(shards, shards.sampler(2, shuffle=False)))
        [['A', 'BB'], ['CCC']]
    """

    def __init__(
        self,
        paths: Iterable[str | os.PathLike[str]],
        decode: Callable[[Record], Any] | None = None,
        *,
        length: Callable[[Record], int] | None = None,
        index: str | os.PathLike[str] | None = None,
        slice_bytes: int = 16 << 20,
    ) -> None:
        if isinstance(paths, str | os.PathLike):
            paths = [paths]
        files = sorted(map(Path, paths))
        if not files:
            raise ResumableError(
                "Shards got no paths. If they come from a glob, check its pattern and the working directory.",
                kind="no_shards",
            )
        self.decode = decode
        self._has_lengths = length is not None
        self._shards: list[Shard] = []
        for path in files:
            self._shards += shards_of(path, slice_bytes)
        index_directory = Path(index or files[0].parent / ".resumable-index")
        self._index_entries = [ensure_entry(index_directory, shard, length) for shard in self._shards]
        self.counts = [len(self.lengths(number)) for number in range(len(self._shards))]

    def __len__(self) -> int:
        """Return the number of records in all shards."""
        return sum(self.counts)

    def sampler(self, batch_size: int | None = None, **options: Any) -> ShardSampler:
        """Make the sampler to give to `rs.Loader` with this corpus.

        Args:
            batch_size: The samples in one micro-batch. With `max_tokens`, it is the most that one may hold.
            **options: `max_tokens`, `window`, `shuffle` and `seed`, as `samplers.ShardSampler` describes them.
        """
        lengths = self.lengths if self._has_lengths else None
        return ShardSampler(self.counts, batch_size, lengths=lengths, **options)

    def reader(self, sampler: ShardSampler) -> Reader:
        """Make the object through which a loader reads the records of one pass.

        Args:
            sampler: The sampler whose batches will be read.
        """
        return Reader(self, sampler)

    def lengths(self, shard: int) -> NDArray[np.int64]:
        """Return the length of each record of a shard, from the index. Without `length=`, they are all 1.

        Args:
            shard: The shard's number, counted from 0 through the sorted files.
        """
        return np.load(self._index_entries[shard])

    def read(self, shard: int) -> list[Record]:
        """Read all records of a shard, without decoding them.

        Args:
            shard: The shard's number, counted from 0 through the sorted files.

        Raises:
            ResumableError: If the file is corrupt, or no longer has as many records as the index says.
        """
        records = list(self._shards[shard].records())
        if len(records) != self.counts[shard]:
            raise ResumableError(
                f"{self._shards[shard].path} has changed since it was indexed: a shard of {self.counts[shard]} "
                f"records now has {len(records)}. Put the earlier file back, or delete "
                f"{self._index_entries[shard]} and start again to index it anew.",
                kind="shard_changed",
            )
        return records
