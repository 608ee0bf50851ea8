"""What a loader asks of its workers and what they answer, and what all ways of reading a batch share."""

import contextlib
import enum
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from resumable.errors import ResumableError, SampleError


class Keying(enum.Enum):
    """What a sample's random numbers depend on, beside the seed and the epoch. Checkpoints store these values.

    A data set with `__getitems__` is always keyed by its micro-batch, unless it is in shards.
    """

    INDEX = "index"
    PLACE = "place"  # In the epoch, as a user's sampler may draw one index many times.
    BATCH = "batch"  # For shards, where seeding would cost more than reading, and where batches never change.

    @classmethod
    def saved_in(cls, description: Mapping[str, Any]) -> "Keying":
        """The keying of the run with this `description`. The first release knew only one."""
        return cls(description.get("keying", "index"))


class BatchRequest(NamedTuple):
    """A request for one micro-batch, with all that its randomness depends on.

    Args:
        seed: The seed for loading it.
        purpose: "train", or the name of a validation set.
        epoch: The epoch, counted from 0.
        step: The step within that epoch.
        slot: The micro-batch's place among those of its step, on all ranks.
        samples: The samples' indices in the data set.
        counts: False if the batch is run only to keep step with other ranks, and its result is ignored.
        keying: What the samples' random numbers depend on.
        shards_in_use: If the data set is in shards, those that this rank still reads from.
        left_out: The places in `samples` of those that are not to be read.
        may_leave_out: How many more that cannot be read the batch may do without.
        is_suspect: Whether a worker has been lost over it.
    """

    seed: int
    purpose: str
    epoch: int
    step: int
    slot: int
    samples: list[int]
    counts: bool = True
    keying: Keying = Keying.INDEX
    shards_in_use: frozenset[int] | None = None
    left_out: frozenset[int] = frozenset()
    may_leave_out: int = 0
    is_suspect: bool = False

    def position(self, use: str) -> tuple[int | str, ...]:
        """Return the parts of a random key that is unique to this micro-batch.

        Args:
            use: What will draw random numbers, such as "collate". Each use gets other numbers.
        """
        return self.purpose, use, self.epoch, self.step, self.slot

    def sample_key(self, place: int) -> tuple[int | str, ...]:
        """Return the parts of the random key of the sample at a `place` in this micro-batch."""
        if self.keying is Keying.PLACE:
            return self.seed, *self.position("sample"), place
        return self.seed, self.purpose, "sample", self.epoch, self.samples[place]

    def describe(self, most: int | None = None) -> str:
        """Name its samples for a message, such as "train samples [3, 4]", but no more than the `most`."""
        shown = list(self.samples[:most])
        more = len(self.samples) - len(shown)
        return f"{self.purpose} samples {shown}" + (f" and {more:,} more" if more > 0 else "")

    def name_sample(self, place: int) -> str:
        """Name the sample at a `place` in this micro-batch, as the subject of a message."""
        return f"Sample {self.samples[place]} of the {self.purpose} set"

    def has_room_for(self, failures: Sequence["Failure"]) -> bool:
        """Whether it may do without the samples of all these `failures`. One that it has twice counts once."""
        samples = {repr(self.samples[each.place]) for each in failures if each.place is not None}
        return len(samples) <= self.may_leave_out


class Order(NamedTuple):
    """The `sampler` and the `seed` that some requests come from. They say what will be asked for next."""

    sampler: Any
    seed: int


class Loaded(NamedTuple):
    """A micro-batch as it comes from a loader.

    Args:
        batch: What the collate function has returned.
        size: Its number of samples, if that is not the number of indices that were asked for.
        failures: One for each sample that could not be read, and that it lacks.
        mended: Describes a read that has failed and then worked, if there was one.
        kept: If samples are left out of it, the indices of the others. There may be none.
    """

    batch: Any
    size: int | None = None
    failures: tuple["Failure", ...] = ()
    mended: str | None = None
    kept: list[int] | None = None

    def narrow(self, request: BatchRequest) -> BatchRequest:
        """Return the `request` for this batch without the samples that were left out.

        If none is left, it has no samples, and is not to be run. If it has a stand-in's batch, it does not count.
        """
        if self.kept is None:
            return request
        has_stand_in = not self.kept and self.batch is not None
        return request._replace(counts=False) if has_stand_in else request._replace(samples=self.kept)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Make torch compute on one thread, as it does in workers. The number of threads changes a result's bits."""
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


class AlreadyBatched:
    """The collate function for data whose items are whole batches, as with `DataLoader(batch_size=None)`.

    Args:
        convert: Is applied to each item.
    """

    def __init__(self, convert: Callable[[Any], Any]) -> None:
        self.convert = convert

    def __call__(self, items: list[Any]) -> Any:
        """Return the only one of the `items`."""
        return self.convert(items[0])


def collated(samples: Any, collate: Callable[[list[Any]], Any]) -> Loaded:
    """Make a batch of some `samples` with `collate`, and count what it holds."""
    if isinstance(collate, AlreadyBatched):
        batch = collate(samples)
        tensors = (leaf for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor | np.ndarray) and leaf.ndim)
        return Loaded(batch, next(map(len, tensors), None))
    # A data set gives None for a sample that it cannot read, and the collate function drops that.
    readable = sum(sample is not None for sample in samples) if type(samples) is list else None
    return Loaded(collate(samples), readable)


def unchanged(batch: Any) -> Any:
    """Return the argument. Unlike a lambda, this can be pickled for a spawned worker.

    Args:
        batch: A batch that is collated already.
    """
    return batch


@dataclass(frozen=True)
class Failure:
    """An error that travels in place of a batch, so that it can wait for its step.

    Args:
        message: Which sample raised what.
        trace: The traceback, as text.
        kind: That of the error, if it was one of ours.
        place: That in its batch of the sample at fault, if leaving it out would help.
        may_pass: For a stream, whether it is worth reading up to it again.
    """

    message: str
    trace: str
    kind: str | None = None
    place: int | None = None
    may_pass: bool = False

    @classmethod
    def of(cls, what: str, error: Exception, place: int | None = None, may_pass: bool = False) -> "Failure":
        """Describe an exception.

        Args:
            what: The subject of the message, such as "Sample 7 of the train set".
            error: What was raised.
            place: As for the class.
            may_pass: As for the class.
        """
        trace = "".join(traceback.format_exception(error))
        if isinstance(error, ResumableError):
            return cls(str(error), trace, error.kind, place)
        return cls(f"{what} raised {type(error).__name__}: {error}", trace, None, place, may_pass)

    def error(self, advice: str = "", kind: str | None = None) -> SampleError:
        """The error to raise in the training process, perhaps with a line of `advice` and of another `kind`."""
        error = SampleError(f"{self.message}\n{advice}" if advice else self.message, kind=kind or self.kind)
        if self.trace:
            error.add_note(self.trace)
        return error


def items_of(iterable: Iterable[Any]) -> Iterator[Any]:
    """Begin to go through an `iterable`. Slicing the result never calls its `__iter__` again, which may reset it."""
    iterator = iter(iterable)

    def items() -> Iterator[Any]:
        with contextlib.suppress(StopIteration):
            while True:
                yield next(iterator)

    return items()
