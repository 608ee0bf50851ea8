"""Parquet and Arrow files, through pyarrow. A shard's copy is a plain Arrow file, which is mapped into memory."""

import bisect
import contextlib
import itertools
import shutil
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import IO, Any

import xxhash

from resumable.data.shards.formats.base import LARGEST_RECORD, Record, Records, Shard, ShardFormat, Table
from resumable.data.shards.source_file import BLOCK_BYTES
from resumable.errors import ResumableError

_BATCH_BYTES = 2 << 20  # About how much of a Parquet file is decoded at a time.
_ARROW_FILE_MARK = b"ARROW1"  # An Arrow stream, as Hugging Face writes, has none.


class _ColumnFormat(ShardFormat):
    def scan(self, part: int) -> tuple[list[Shard], Table]:
        """Decode the whole file, which is its only `part`, so that a corrupt one is refused before training."""
        with self._local_bytes() as stored, self._decoding():
            checksum = _checksum(stored)
            shards = []
            for start, stop in self._spans(stored):
                records = sum(map(self._checked_rows, self._batches(stored, start, stop)))
                shards.append(Shard(records, checksum, start, stop))
        return shards, {}

    def copy(self, shard: Shard, target: IO[bytes]) -> None:
        """Write the rows of a `shard` to `target`."""
        with self.file.open() as stored:
            try:
                with self._decoding():
                    _write(self._batches(stored, shard.start, shard.stop), target)
            finally:
                # A file that has only been touched or copied again is as good as before.
                if self.file.has_changed() and _checksum(stored) != shard.checksum:
                    raise self.changed()

    def open(self, path: str, shard: Shard, table: Callable[[], Table]) -> Records:
        """Open a shard. `ShardFormat.open` describes the arguments."""
        pyarrow = _pyarrow()
        return _Rows(list(pyarrow.ipc.open_stream(pyarrow.memory_map(path))))

    @abstractmethod
    def _spans(self, stored: IO[bytes]) -> list[tuple[int, int]]:
        """Where each shard starts and stops."""

    @abstractmethod
    def _batches(self, stored: IO[bytes], start: int, stop: int) -> Iterator[Any]:
        """One shard's rows, as Arrow's record batches."""

    def _columns(self, schema: Any) -> list[str]:
        columns = list(self.options.columns or schema.names)
        if missing := [name for name in columns if name not in schema.names]:
            raise ResumableError(
                f"{self.file.location} has no column {missing[0]!r}. Its columns are {schema.names}.",
                kind="no_such_column",
            )
        return columns

    def _checked_rows(self, batch: Any) -> int:
        batch.validate(full=True)
        if batch.nbytes > LARGEST_RECORD * max(batch.num_rows, 1):
            raise self.too_large("A row")
        return batch.num_rows

    @contextlib.contextmanager
    def _local_bytes(self) -> Iterator[IO[bytes]]:
        """A scan reads the file twice, which must not download it twice."""
        with self.file.open() as stored:
            if not self.file.is_remote:
                yield stored
                return
            with tempfile.TemporaryFile() as download:
                shutil.copyfileobj(stored, download, BLOCK_BYTES)
                yield download

    @contextlib.contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except (_pyarrow().ArrowException, OSError, UnicodeError) as error:
            if getattr(error, "errno", None):  # The system has failed, and not pyarrow.
                raise
            raise self.damaged(error) from error


class Parquet(_ColumnFormat):
    """A Parquet file, cut between its row groups."""

    label = "Parquet"

    @staticmethod
    def matches(name: str) -> bool:
        """Take a `name` such as a.parquet or a.snappy.parquet."""
        return ".parquet." in f"{name}." or name.endswith((".pq", ".parq"))

    def _spans(self, stored: IO[bytes]) -> list[tuple[int, int]]:
        metadata = _pyarrow().parquet.read_metadata(stored)
        starts = []
        size = self.options.slice_bytes
        for number in range(metadata.num_row_groups):
            if size >= self.options.slice_bytes:
                starts.append(number)
                size = 0
            size += metadata.row_group(number).total_byte_size
        return list(itertools.pairwise([*starts, metadata.num_row_groups]))

    def _batches(self, stored: IO[bytes], start: int, stop: int) -> Iterator[Any]:
        # Without pyarrow's threads, which would call back into Python while it exits.
        file = _pyarrow().parquet.ParquetFile(stored, pre_buffer=False, page_checksum_verification=True)
        columns = self._columns(file.schema_arrow)
        groups = [file.metadata.row_group(number) for number in range(start, stop)]
        rows = sum(group.num_rows for group in groups)
        size = sum(group.total_byte_size for group in groups)
        rows_at_a_time = max(1, min(rows, rows * _BATCH_BYTES // max(size, 1)))
        decoded = 0
        for batch in file.iter_batches(rows_at_a_time, range(start, stop), columns, use_threads=False):
            decoded += batch.num_rows
            yield batch
        if decoded != rows:
            raise self.damaged(f"row groups that should have {rows:,} rows have {decoded:,}")


class Arrow(_ColumnFormat):
    """An Arrow or Feather file, or an Arrow stream such as Hugging Face's `save_to_disk` writes. It is one shard."""

    label = "Arrow"

    @staticmethod
    def matches(name: str) -> bool:
        """Take a `name` such as a.arrow or a.feather."""
        return name.endswith((".arrow", ".arrows", ".feather", ".ipc"))

    def _spans(self, stored: IO[bytes]) -> list[tuple[int, int]]:
        return [(0, 0)]

    def _batches(self, stored: IO[bytes], start: int, stop: int) -> Iterator[Any]:
        ipc = _pyarrow().ipc
        options = ipc.IpcReadOptions(use_threads=False)
        stored.seek(0)
        is_file = stored.read(len(_ARROW_FILE_MARK)) == _ARROW_FILE_MARK
        if not is_file:
            self._require_end_mark(stored)
        stored.seek(0)
        reader = ipc.open_file(stored, options=options) if is_file else ipc.open_stream(stored, options=options)
        columns = self._columns(reader.schema)
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
            yield batch.select(columns)
        if not is_file and stored.read(1):
            raise self.damaged(f"it goes on after its end, at byte {stored.tell() - 1:,}")

    def _require_end_mark(self, stored: IO[bytes]) -> None:
        """pyarrow takes a stream that is cut between two batches for a whole one."""
        mark = b"\xff\xff\xff\xff\0\0\0\0"
        stored.seek(max(0, self.file.size - len(mark)))
        if stored.read() != mark:
            raise self.damaged("it lacks the mark that ends a stream")


class _Rows:
    def __init__(self, batches: list[Any]) -> None:
        self._columns = [list(zip(batch.schema.names, batch.columns, strict=True)) for batch in batches]
        self._firsts = [0, *itertools.accumulate(batch.num_rows for batch in batches)]

    def take(self, places: list[int]) -> list[Record]:
        # For a few scattered rows this is quicker than Arrow's own `take`, and it copies each value only once.
        records = []
        for place in places:
            number = bisect.bisect_right(self._firsts, place) - 1
            row = place - self._firsts[number]
            records.append({name: column[row].as_py() for name, column in self._columns[number]})
        return records


def _write(batches: Iterator[Any], target: IO[bytes]) -> None:
    first = next(batches)
    with _pyarrow().ipc.new_stream(target, first.schema) as writer:
        for batch in itertools.chain([first], batches):
            writer.write_batch(batch)


def _checksum(stored: IO[bytes]) -> str:
    checksum = xxhash.xxh3_64()
    stored.seek(0)
    while block := stored.read(BLOCK_BYTES):
        checksum.update(block)
    return checksum.hexdigest()


def _pyarrow() -> Any:
    try:
        import pyarrow.compute
        import pyarrow.ipc
        import pyarrow.parquet
    except ImportError as error:
        raise ResumableError(
            'Parquet and Arrow files need pyarrow, which cannot be imported. Install the "parquet" extra.',
            kind="missing_package",
        ) from error
    return pyarrow
