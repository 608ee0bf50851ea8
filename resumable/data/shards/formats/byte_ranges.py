"""What tar files and JSON Lines share: records are ranges of bytes, in a file that may be compressed as a whole."""

import bz2
import contextlib
import gzip
import lzma
import os
import sys
import weakref
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from resumable.data.shards.formats.base import Shard, ShardFormat
from resumable.data.shards.source_file import BLOCK_BYTES

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# By how a file begins. Each of these notices a file that is cut, and checks its checksums when it reaches them.
_COMPRESSIONS: dict[bytes, Any] = {b"\x1f\x8b\x08": gzip, b"(\xb5/\xfd": zstd, b"\xfd7zXZ\0": lzma}
_COMPRESSIONS |= {b"BZh%d1AY&SY" % level: bz2 for level in range(1, 10)}
_LONGEST_BEGINNING = 10

# A row for each range: where it starts, its size, and the checksum of its bytes.
Ranges = NDArray[np.uint64]


class ByteRangeFormat(ShardFormat):
    """A format whose shard is the bytes from `start` to `stop` of the file, once that is decompressed."""

    @contextlib.contextmanager
    def reading(self) -> Iterator[tuple[IO[bytes], bool]]:
        """Give the file's decompressed bytes, and whether it is stored plain."""
        try:
            with self.file.open() as stored:
                beginning = stored.read(_LONGEST_BEGINNING)
                stored.seek(0)
                module = next((each for magic, each in _COMPRESSIONS.items() if beginning.startswith(magic)), None)
                with module.open(stored) if module else contextlib.nullcontext(stored) as contents:
                    yield contents, module is None
        except (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, OSError) as error:
            if getattr(error, "errno", None):  # The system has failed, and not a decompressor.
                raise
            raise self.damaged(error) from error

    def copy(self, shard: Shard, target: IO[bytes]) -> None:
        """Write the bytes of a `shard` to `target`."""
        with contextlib.ExitStack() as stack:
            if not shard.is_plain:
                contents, _ = stack.enter_context(self.reading())
                contents.seek(shard.start)
            for start in range(shard.start, shard.stop, BLOCK_BYTES):
                stop = min(start + BLOCK_BYTES, shard.stop)
                # A plain shard is copied only if it is remote.
                block = self.file.download(start, stop) if shard.is_plain else contents.read(stop - start)
                if len(block) != stop - start:
                    raise self.changed()
                target.write(block)

    def shard_of(self, ranges: Ranges, records: int, is_plain: bool, names: bytes = b"") -> Shard:
        """Describe a shard by its `ranges`, its number of `records`, whether it `is_plain`, and any `names` in it."""
        checksum = xxhash.xxh3_64_hexdigest(ranges[:, 2].tobytes() + names)
        if not len(ranges):
            return Shard(0, checksum, 0, 0, is_plain)
        return Shard(records, checksum, int(ranges[:, 0].min()), int((ranges[:, 0] + ranges[:, 1]).max()), is_plain)


class RangeReader:
    """Reads ranges of an open shard, and checks each against the index.

    Args:
        source: The shard's format and file.
        path: The file itself, or the shard's copy.
        shard: The shard.
    """

    def __init__(self, source: ShardFormat, path: str, shard: Shard) -> None:
        self._source = source
        self._first_byte = 0 if path == source.file.location else shard.start
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, ranges: Ranges) -> list[bytes]:
        """Return the bytes of some `ranges`."""
        contents = []
        for start, size, checksum in ranges.tolist():
            data = os.pread(self._descriptor, size, start - self._first_byte)  # Forked workers share no position.
            if xxhash.xxh3_64_intdigest(data) != checksum:
                raise self._source.changed()
            contents.append(data)
        return contents
