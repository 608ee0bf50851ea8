"""A corpus in tar files or JSON Lines manifests, read one shard at a time."""

import io
import itertools
import json
import os
import tarfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from resumable.errors import ResumableError
from resumable.samplers import ShardSampler, derive_key
from resumable.storage.files import writing

Record = dict[str, Any]


class _Shard(NamedTuple):
    path: Path
    span: range | None  # For a manifest: the bytes at which this slice's lines begin.


class Shards:
    """A record is a manifest's line, or a tar's neighbouring files of one stem: {"key": "a/1", "wav": b"...", ...}.

    `decode` makes a sample of it, in a loader's worker. `length` tells a record's length, for dynamic batches. The
    first use reads everything once, and keeps each shard's lengths in the folder `index`.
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
        files = sorted(map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths))
        if not files:
            raise ResumableError("Shards got no paths.", kind="no_shards")
        self.decode, self._has_lengths = decode, length is not None
        self._index = Path(index or files[0].parent / ".resumable-index")
        self._shards = [shard for path in files for shard in _shards_of(path, slice_bytes)]
        self._entries = [self._indexed(shard, length) for shard in self._shards]
        self.counts = [len(self.lengths(number)) for number in range(len(self._shards))]

    def __len__(self) -> int:
        return sum(self.counts)

    def sampler(self, batch_size: int | None = None, **options: Any) -> ShardSampler:
        """Takes `max_tokens`, `window`, `shuffle` and `seed`."""
        return ShardSampler(self.counts, batch_size, lengths=self.lengths if self._has_lengths else None, **options)

    def lengths(self, shard: int) -> NDArray[np.int64]:
        return np.load(self._entries[shard])

    def read(self, shard: int) -> list[Record]:
        records = list(_records(self._shards[shard]))
        if len(records) != self.counts[shard]:
            raise ResumableError(f"{self._shards[shard].path} has changed since it was indexed.", kind="shard_changed")
        return records

    def _indexed(self, shard: _Shard, length: Callable[[Record], int] | None) -> Path:
        facts, code = shard.path.stat(), getattr(length, "__code__", None)
        function = (
            (code.co_code, code.co_names, [c for c in code.co_consts if isinstance(c, int | str)]) if code else ()
        )
        key = derive_key(repr((shard.path.name, shard.span, facts.st_size, facts.st_mtime_ns, bool(length), function)))
        entry = self._index / f"{key:016x}.npy"
        if not entry.exists():
            data = io.BytesIO()
            np.save(data, np.array([length(record) if length else 1 for record in _records(shard)], dtype=np.int64))
            try:
                self._index.mkdir(parents=True, exist_ok=True)
                # Under a name of its own first, as other ranks are doing the same.
                with writing(draft := entry.with_suffix(f".{uuid.uuid4().hex}")) as file:
                    file.write(data.getvalue())
                draft.replace(entry)
            except OSError as error:
                raise ResumableError(
                    f"The shards' index cannot be written: {error}. Name a folder with index=.",
                    kind="index_not_writable",
                ) from error
        return entry


class Reader:
    """Holds one window of shards for each stream that this rank runs."""

    def __init__(self, shards: Shards, sampler: ShardSampler) -> None:
        self._shards, self._sampler = shards, sampler
        self._held: dict[int, dict[int, list[Record]]] = {}

    def records(self, slot: int, samples: list[int]) -> list[Record]:
        places = list(map(self._sampler.shard_of, samples))
        windows = {self._sampler.window_of[shard] for shard, _ in places}
        held = self._held.setdefault(slot, {})
        for shard in [shard for shard in held if self._sampler.window_of[shard] not in windows]:
            del held[shard]
        for shard in sorted({shard for shard, _ in places} - held.keys()):
            elsewhere = [other[shard] for other in self._held.values() if shard in other]
            held[shard] = elsewhere[0] if elsewhere else self._shards.read(shard)
        return [held[shard][place] for shard, place in places]


def _shards_of(path: Path, slice_bytes: int) -> list[_Shard]:
    if not path.is_file():
        raise ResumableError(f"There is no shard {path}.", kind="no_such_shard")
    if {".tar", ".tgz"} & set(path.suffixes):
        return [_Shard(path, None)]
    return [_Shard(path, range(start, start + slice_bytes)) for start in range(0, path.stat().st_size, slice_bytes)]


def _records(shard: _Shard) -> Iterator[Record]:
    try:
        yield from _members(shard.path) if shard.span is None else _lines(shard.path, shard.span)
    except (tarfile.TarError, EOFError) as error:
        raise ResumableError(f"{shard.path} is not a whole tar file: {error}", kind="damaged_shard") from error


def _members(path: Path) -> Iterator[Record]:
    def files(tar: tarfile.TarFile) -> Iterator[tuple[str, str, bytes]]:
        for member in tar:
            folder, slash, name = member.name.rpartition("/")
            stem, _, kind = name.partition(".")
            if member.isfile() and stem and (file := tar.extractfile(member)):  # No stem: a hidden file, as macOS adds.
                yield folder + slash + stem, kind, file.read()

    with tarfile.open(path, "r|*") as tar:
        for key, members in itertools.groupby(files(tar), key=lambda member: member[0]):
            yield {"key": key, **{kind: data for _, kind, data in members}}


def _lines(path: Path, span: range) -> Iterator[Record]:
    with path.open("rb") as file:
        if span.start:
            file.seek(span.start - 1)
            file.readline()
        while (position := file.tell()) < span.stop and (line := file.readline()):
            try:
                if text := line.decode("utf-8-sig").strip():
                    yield json.loads(text)
            except ValueError as error:
                raise ResumableError(
                    f"The line at byte {position:,} of {path} is not JSON in UTF-8: {error}", kind="bad_json_line"
                ) from error
