"""What every shard format does: find the records in a file once, and later read any of them at once."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, NamedTuple, Protocol

from numpy.typing import NDArray

from resumable.data.shards.source_file import SourceFile
from resumable.errors import ResumableError

Record = dict[str, Any]
Table = dict[str, NDArray[Any]]

LARGEST_RECORD = 1 << 30  # In bytes, of a line or of one member of a tar file.


@dataclass(frozen=True)
class ReadOptions:
    """The arguments of `rs.Shards` that decide what the shards and their records are. That class describes them."""

    slice_bytes: int
    columns: tuple[str, ...] | None
    key_ends: str | None


class Shard(NamedTuple):
    """What a scan has learnt of one shard.

    Args:
        records: How many it has.
        checksum: Of their contents.
        start: Where it begins in its file, in a unit that its format chooses.
        stop: Where it ends.
        is_plain: Whether the file holds its records as they are, so that a local one needs no copy.
    """

    records: int
    checksum: str
    start: int
    stop: int
    is_plain: bool = False


class Records(Protocol):
    """An open shard."""

    def take(self, places: list[int]) -> list[Record]:
        """Read the records at these `places`, which count from the shard's first."""


class ShardFormat(ABC):
    """How one file is cut into shards, and read.

    Args:
        file: The file.
        options: The user's.
    """

    label = "shard"  # What errors call such a file.

    def __init__(self, file: SourceFile, options: ReadOptions) -> None:
        self.file = file
        self.options = options

    @staticmethod
    @abstractmethod
    def matches(name: str) -> bool:
        """Tell whether a file has this format, by its `name` in lower case."""

    def parts(self) -> int:
        """Into how many parts the file's scan is divided, so that several processes can share it."""
        return 1

    @abstractmethod
    def scan(self, part: int) -> tuple[list[Shard], Table]:
        """Read and check one `part` of the file. Returns its shards, and whatever arrays `open` needs of the index.

        Raises:
            ResumableError: If the file is cut or corrupt.
        """

    @abstractmethod
    def copy(self, shard: Shard, target: IO[bytes]) -> None:
        """Write a `shard` to the local file `target`, in a form in which any record can be read at once."""

    @abstractmethod
    def open(self, path: str, shard: Shard, table: Callable[[], Table]) -> Records:
        """Open a shard.

        Args:
            path: The file itself if that is local and the shard is plain, and otherwise what `copy` has written.
            shard: From `scan`.
            table: Reads the arrays from `scan`.
        """

    def damaged(self, cause: object) -> ResumableError:
        """Make the error for a file that is cut or corrupt, as `cause` says."""
        return ResumableError(
            f"{self.file.location} is not a whole {self.label} file: {str(cause).strip().rstrip('.')}. "
            "Copy it again, or leave it out of the paths.",
            kind="damaged_shard",
        )

    def changed(self) -> ResumableError:
        """Make the error for a file that no longer holds what the index says."""
        return ResumableError(
            f"{self.file.location} has changed since it was indexed, or has become corrupt. "
            "Put the earlier file back, and start again.",
            kind="shard_changed",
        )

    def too_large(self, what: str) -> ResumableError:
        """Make the error for a line or a member past the limit, which `what` names."""
        return ResumableError(
            f"{what} of {self.file.location} has more than {LARGEST_RECORD >> 20:,} MiB, which is the limit for a "
            "record. Split it, or store its path and read it in decode.",
            kind="record_too_large",
        )
