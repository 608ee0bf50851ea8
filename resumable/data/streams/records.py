"""The values that the parts of this package pass to each other. A lane is one worker's reading of a stream."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from resumable.data.worker_options import WorkerOptions
from resumable.data.workers import Failure, Loaded

Key = tuple[int | str, ...]


class Stream(NamedTuple):
    """A stream, and how its loader makes batches of it.

    Args:
        dataset: The user's iterable, or a generator function.
        batch_size: The items in one batch.
        drop_last: Whether to leave out a lane's last batch if it has fewer.
        collate: Makes a batch of them.
        patterns: The paths of the generators that are not keyed.
        options: For the workers.
    """

    dataset: Any
    batch_size: int
    drop_last: bool
    collate: Callable[[list[Any]], Any]
    patterns: Sequence[str]
    options: WorkerOptions


class StreamLayout(NamedTuple):
    """How a run reads a stream. The first start decides it, as the samples' order depends on it.

    Args:
        workers: On each rank.
        shared_by: Who gives each rank its samples. With "stream" it does so itself, and with "files" each rank reads
            other files of a library's stream. With "run", every rank reads all samples and keeps its part of each step.
        common_reads: How many of a lane's first reads have the same key in every lane. A stream that shuffles its
            files and then takes its part of them needs that.
        ignores_ranks: Whether a library's own sharing is switched off.
        draws_in_common: Whether `random` and NumPy give the stream the same numbers in every lane, all through the
            epoch. One that shuffles through a buffer and then takes its part needs that.
        has_hidden_state: Whether reading it changes more than a checkpoint can hold, so that a resume must read the
            earlier epochs too.
        is_persistent: Whether what a worker has changed in the stream lasts into the next epoch.
        inner_workers: Those of each `DataLoader` inside the stream.
    """

    workers: int
    shared_by: Literal["stream", "files", "run"]
    common_reads: int
    ignores_ranks: bool = False
    draws_in_common: bool = False
    has_hidden_state: bool = False
    is_persistent: bool = False
    inner_workers: Sequence[int] = ()


class OwnState:
    """What a stream's `state_dict` has returned. This is no tuple, so that `pin_memory` leaves it alone.

    Args:
        stream: That state.
        generators: The states of the generators that the lanes draw from in common, if they do.
    """

    def __init__(self, stream: Any, generators: Sequence[Any] = ()) -> None:
        self.stream = stream
        self.generators = generators


class Place(NamedTuple):
    """How far a lane has come in an epoch.

    Args:
        reads: Those so far, in runs: how many items each has asked for, and how many such reads there were.
        has_ended: Whether the last got fewer.
        state: The stream's own state after them. Without it, the lane makes those reads again.
        attributes: What a persistent worker had changed in the stream when the epoch began.
    """

    reads: tuple[tuple[int, int], ...] = ()
    has_ended: bool = False
    state: OwnState | None = None
    attributes: Any = None

    def after(self, read: "Read", batch_size: int) -> "Place":
        """The place after one more `read` of `batch_size` items."""
        is_same_size = bool(self.reads) and self.reads[-1][0] == batch_size
        earlier = self.reads[:-1] if is_same_size else self.reads
        count = self.reads[-1][1] + 1 if is_same_size else 1
        return Place((*earlier, (batch_size, count)), read.items < batch_size, read.state, self.attributes)


class Read(NamedTuple):
    """What a lane sends for one batch.

    Args:
        lane: Its number.
        items: How many the batch was made of. With 0, the lane has ended and there is no batch.
        loaded: The batch.
        state: The stream's own state afterwards, if it has one.
        failure: What has gone wrong, in place of a batch.
        attributes: At the end of a persistent worker's lane, what it has changed in the stream.
    """

    lane: int
    items: int
    loaded: Loaded = Loaded(None)
    state: OwnState | None = None
    failure: Failure | None = None
    attributes: Any = None

    @property
    def size(self) -> int:
        """The batch's number of samples."""
        return self.loaded.size or self.items

    def unpack(self) -> Loaded:
        """Return the batch, or raise the error that came in its place."""
        if self.failure:
            raise self.failure.error()
        return self.loaded
