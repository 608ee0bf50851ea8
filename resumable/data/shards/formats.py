"""The file formats that `rs.Shards` reads: tar files and JSON Lines manifests.

To add a format, write a subclass of `ShardFormat`, and put it in `FORMATS` before `JsonLines`. Name it in the
docstring of `Shards`. The index keeps each shard's count of records, so delete .resumable-index after changing `read`.
"""

import itertools
import json
import tarfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from resumable.errors import ResumableError

Record = dict[str, Any]


class ShardFormat(ABC):
    """How one kind of file is recognized, cut into shards, and read."""

    @abstractmethod
    def matches(self, path: Path) -> bool:
        """Tell whether a file has this format.

        Args:
            path: The file.
        """

    def spans(self, path: Path, slice_bytes: int) -> list[range | None]:
        """Cut a file into shards. By default the whole file is one shard, whose span is None.

        Args:
            path: The file.
            slice_bytes: About how large a shard should be, as each is held in memory whole.

        Returns:
            One span for each shard, in a unit that `read` understands, such as bytes or rows.
        """
        return [None]

    @abstractmethod
    def read(self, path: Path, span: range | None) -> Iterator[Record]:
        """Yield the records of one shard, which are dicts such as {"text": line}, in the same order every time.

        Args:
            path: The file.
            span: One of those that `spans` has returned.

        Raises:
            ResumableError: If the file is corrupt.
        """


class Tar(ShardFormat):
    """A tar file, compressed or not. Neighboring files such as a/1.wav and a/1.txt make one record."""

    def matches(self, path: Path) -> bool:
        """Take names such as a.tar, a.tar.gz and a.tgz."""
        return ".tar" in path.suffixes or ".tgz" in path.suffixes

    def read(self, path: Path, span: range | None) -> Iterator[Record]:
        """Yield records such as {"key": "a/1", "wav": b"...", "txt": b"..."}."""
        try:
            with tarfile.open(path, "r|*") as tar:
                for key, files in itertools.groupby(_files_in(tar), key=lambda file: file.key):
                    contents = {file.extension: file.data for file in files}
                    yield {"key": key, **contents}
        except (tarfile.TarError, EOFError) as error:
            raise ResumableError(
                f"{path} is not a whole tar file: {error}. Copy it again, or leave it out of the paths.",
                kind="damaged_shard",
            ) from error


class JsonLines(ShardFormat):
    """A manifest with one JSON record on each line. A large one is cut into several shards."""

    def matches(self, path: Path) -> bool:
        """Take any file, as manifests go by many names."""
        return True

    def spans(self, path: Path, slice_bytes: int) -> list[range | None]:
        """Cut the file into ranges of bytes. A line belongs to the range in which it begins."""
        starts = range(0, path.stat().st_size, slice_bytes)
        return [range(start, start + slice_bytes) for start in starts]

    def read(self, path: Path, span: range | None) -> Iterator[Record]:
        """Yield each line that begins in the span and is not blank."""
        assert span is not None
        with path.open("rb") as file:
            if span.start:
                # Skip the rest of the line that began in the span before.
                file.seek(span.start - 1)
                file.readline()
            while (position := file.tell()) < span.stop:
                line = file.readline()
                if not line:
                    return
                try:
                    text = line.decode("utf-8-sig").strip()
                    if text:
                        yield json.loads(text)
                except ValueError as error:
                    raise ResumableError(
                        f"The line at byte {position:,} of {path} is not JSON in UTF-8: {error}. Fix or remove the "
                        "line. If this is a tar file, give it a name with .tar or .tgz.",
                        kind="bad_json_line",
                    ) from error


# The first that matches a file reads it.
FORMATS: list[ShardFormat] = [Tar(), JsonLines()]


class Shard(NamedTuple):
    """A file, or a part of one, that is read into memory at once."""

    path: Path
    span: range | None
    format: ShardFormat

    def records(self) -> Iterator[Record]:
        """Read the shard's records from its file."""
        return self.format.read(self.path, self.span)


def shards_of(path: Path, slice_bytes: int) -> list[Shard]:
    """Find a file's format, and cut the file into shards.

    Args:
        path: The file.
        slice_bytes: About how large a shard should be, in a format that can be cut.

    Raises:
        ResumableError: If there is no such file.
    """
    if not path.is_file():
        raise ResumableError(
            f'There is no shard {path}. Give the paths of files, such as Path("corpus").glob("*.tar").',
            kind="no_such_shard",
        )
    shard_format = next(candidate for candidate in FORMATS if candidate.matches(path))
    return [Shard(path, span, shard_format) for span in shard_format.spans(path, slice_bytes)]


class _TarMember(NamedTuple):
    key: str
    extension: str
    data: bytes


def _files_in(tar: tarfile.TarFile) -> Iterator[_TarMember]:
    for member in tar:
        directory, slash, name = member.name.rpartition("/")
        stem, _, extension = name.partition(".")
        # A name without a stem is a hidden file, such as macOS adds.
        if member.isfile() and stem and (file := tar.extractfile(member)):
            yield _TarMember(directory + slash + stem, extension, file.read())
