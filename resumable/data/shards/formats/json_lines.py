"""JSON Lines, plain or compressed, and files that hold one JSON array."""

import array
import io
import json
import math
from collections.abc import Callable, Iterator
from typing import IO

import numpy as np
import xxhash

from resumable.data.shards.formats.base import LARGEST_RECORD, Record, Records, Shard, Table
from resumable.data.shards.formats.byte_ranges import ByteRangeFormat, RangeReader, Ranges
from resumable.errors import ResumableError

_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_BOM = b"\xef\xbb\xbf"
_PEEK_BYTES = 4096


class JsonLines(ByteRangeFormat):
    """One JSON record on each line. A plain file is cut into slices, and a line belongs to the one where it begins."""

    label = "JSON Lines"

    @staticmethod
    def matches(name: str) -> bool:
        """Take any `name`, as manifests go by many."""
        return True

    def parts(self) -> int:
        """One for each slice."""
        if self.file.name.endswith(_COMPRESSED):
            return 1
        return math.ceil(self.file.size / self.options.slice_bytes)

    def scan(self, part: int) -> tuple[list[Shard], Table]:
        """Find and parse the lines of one slice, which is `part`. What cannot be sliced is all in the first."""
        rows = array.array("Q")
        with self.reading() as (contents, is_plain):
            is_array = self._is_array(contents)
            is_plain &= not is_array
            is_sliced = is_plain and self.parts() > 1
            if is_sliced or part == 0:
                lines = self._lines_of_array(contents) if is_array else contents
                start = part * self.options.slice_bytes
                stop = start + self.options.slice_bytes if is_sliced else math.inf
                for position, line in self._lines(lines, start, stop):
                    if self._holds_record(line, position):
                        rows.extend((position, len(line), xxhash.xxh3_64_intdigest(line)))
        ranges = np.array(rows, dtype=np.uint64).reshape(-1, 3)
        return [self.shard_of(ranges, len(ranges), is_plain)], {"ranges": ranges}

    def copy(self, shard: Shard, target: IO[bytes]) -> None:
        """Write the lines of a `shard` to `target`. An array gets one line for each item."""
        if not shard.is_plain and self._may_be_array:
            with self.reading() as (contents, _):
                if self._is_array(contents):
                    target.write(self._lines_of_array(contents).read())
                    return
        super().copy(shard, target)

    def open(self, path: str, shard: Shard, table: Callable[[], Table]) -> Records:
        """Open a shard. `ShardFormat.open` describes the arguments."""
        return _Lines(RangeReader(self, path, shard), table()["ranges"])

    def _lines(self, lines: IO[bytes], start: int, stop: float) -> Iterator[tuple[int, bytes]]:
        position = start
        if start:  # Skip the rest of the line that began in the slice before.
            lines.seek(start - 1)
            position += len(lines.readline(int(stop) - start + 1)) - 1
        while position < stop and (line := lines.readline(LARGEST_RECORD + 1)):
            if len(line) > LARGEST_RECORD:
                raise self.too_large(f"The line at byte {position:,}")
            yield position, line
            position += len(line)

    def _holds_record(self, line: bytes, position: int) -> bool:
        try:
            if text := _text_of(line):
                json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self._not_json(f"The line at byte {position:,} of", error) from error
        return bool(text)

    @property
    def _may_be_array(self) -> bool:
        return ".json." in f"{self.file.name}."

    def _is_array(self, contents: IO[bytes]) -> bool:
        """Lines may be arrays too, but then the first is whole and others follow it."""
        if not self._may_be_array:
            return False
        try:
            if not contents.read(_PEEK_BYTES).removeprefix(_BOM).lstrip().startswith(b"["):
                return False
            contents.seek(0)
            lines = filter(bytes.strip, iter(lambda: contents.readline(self.options.slice_bytes + _PEEK_BYTES), b""))
            json.loads(next(lines))
            return next(lines, None) is None
        except (ValueError, RecursionError):
            return True
        finally:
            contents.seek(0)

    def _lines_of_array(self, contents: IO[bytes]) -> IO[bytes]:
        data = contents.read(LARGEST_RECORD + 1)
        if len(data) > LARGEST_RECORD:
            raise self.too_large("The JSON array")
        try:
            return io.BytesIO("".join(json.dumps(item) + "\n" for item in json.loads(_text_of(data))).encode())
        except (ValueError, RecursionError) as error:
            raise self._not_json("The array in", error) from error

    def _not_json(self, what: str, error: Exception) -> ResumableError:
        return ResumableError(
            f"{what} {self.file.location} is not JSON in UTF-8: {error}. Fix or remove it. If the file has another "
            "format, give it a name with .tar, .parquet or .arrow.",
            kind="bad_json_line",
        )


class _Lines:
    def __init__(self, reader: RangeReader, ranges: Ranges) -> None:
        self._reader = reader
        self._ranges = ranges

    def take(self, places: list[int]) -> list[Record]:
        return [json.loads(_text_of(line)) for line in self._reader.read(self._ranges[places])]


def _text_of(line: bytes) -> str:
    return line.removeprefix(_BOM).decode().strip()
