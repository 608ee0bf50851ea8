"""Reading and collating one micro-batch. This runs in a loader's workers, if it has any.

The global random generators, and those that the data set owns, are seeded from the batch's position first. So it does
not matter which process reads it.
"""

import array
import contextlib
import enum
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import Subset, TensorDataset, default_collate

from resumable.data.own_generators import Lent, OwnGenerators, SampleGenerators, give_back
from resumable.data.shards.sharded_data import ShardedData
from resumable.distributed.seeding import device_for_loading, seed_all
from resumable.errors import ResumableError, SampleError

# Seeding costs more than reading a sample from one of these, which cannot draw a random number.
_NEVER_RANDOM = (list, tuple, range, np.ndarray, torch.Tensor, TensorDataset)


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


class Order(NamedTuple):
    """The `sampler` and the `seed` that some requests come from. They say what will be asked for next."""

    sampler: Any
    seed: int


class Loaded(NamedTuple):
    """A micro-batch as it comes from a loader.

    Args:
        batch: What the collate function has returned.
        size: Its number of samples, if that is not the number of indices that were asked for.
    """

    batch: Any
    size: int | None = None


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
    """An error that travels in place of a batch, as `DataLoader` would bury an exception's message in a traceback.

    Args:
        message: Which sample raised what.
        trace: The traceback, as text.
        kind: That of the error, if it was one of ours.
    """

    message: str
    trace: str
    kind: str | None = None

    @classmethod
    def of(cls, what: str, error: Exception) -> "Failure":
        """Describe an exception.

        Args:
            what: The subject of the message, such as "Sample 7 of the train set".
            error: What was raised.
        """
        trace = "".join(traceback.format_exception(error))
        if isinstance(error, ResumableError):
            return cls(str(error), trace, error.kind)
        return cls(f"{what} raised {type(error).__name__}: {error}", trace)

    def error(self) -> SampleError:
        """The error to raise in the training process."""
        error = SampleError(self.message, kind=self.kind)
        error.add_note(self.trace)
        return error


class Fetcher(torch.utils.data.Dataset[Any]):
    """The data set that torch's `DataLoader` sees. Its index is a `BatchRequest`, and its item a whole batch.

    Args:
        dataset: The user's data set.
        collate: Makes a batch from a list of samples.

    Attributes:
        first_worker: The number that torch's worker 0 shows.
        first_worker_seed: For the workers that start next.
        patterns: The paths of the generators that the user has left out.
    """

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self.dataset = dataset
        self.first_worker = 0
        self.first_worker_seed = 0
        self.patterns: Sequence[str] = ()
        self._collate = collate
        self._lent: Lent = {}
        self.forget_generators()
        # A Subset offers __getitems__ even where it only loops, and looping here gives each sample its own seed.
        self._subsets = []
        innermost = dataset
        while type(innermost) is Subset:
            self._subsets.append(innermost)
            innermost = innermost.dataset
        self._has_getitems = getattr(innermost, "__getitems__", None) is not None
        self._is_in_shards = isinstance(innermost, ShardedData)
        self._may_be_random = type(innermost) not in _NEVER_RANDOM
        # Plain tensors can be batched without reading each sample.
        self._tensors: Any = None
        if collate is default_collate and _is_dense(innermost):
            self._tensors = innermost

    def forget_generators(self) -> None:
        """Search for the generators again at the next read, as `set_epoch` or `worker_init_fn` may make new ones."""
        self._sample_generators = SampleGenerators(self.dataset, self.patterns, self._lent)
        self._collate_generators: OwnGenerators | None = None

    def __getitem__(self, request: BatchRequest) -> Loaded | Failure:
        """Return the collated batch, or what has gone wrong."""
        if request.shards_in_use is not None:
            self.dataset.close_all_but(request.shards_in_use)
        if self._tensors is not None:
            try:
                return Loaded(self._select_rows(request.samples))
            except (IndexError, RuntimeError, TypeError):
                # Reading each sample works for any dtype and index, and names a bad sample.
                self._tensors = None
        try:
            with one_thread():
                return self._read_and_collate(request)
        finally:
            give_back(self._lent)

    def _read_and_collate(self, request: BatchRequest) -> Loaded | Failure:
        samples = self._read(request)
        if isinstance(samples, Failure):
            return samples
        try:
            return self._collated(samples, request)
        except Exception as error:
            return Failure.of(f"Collating {request.purpose} samples {request.samples}", error)

    def _select_rows(self, samples: list[int]) -> Any:
        """Return what stacking the samples would give, in one call for each tensor."""
        for subset in self._subsets:
            samples = [subset.indices[index] for index in samples]
        rows = torch.frombuffer(array.array("q", samples), dtype=torch.int64)
        if isinstance(self._tensors, TensorDataset):
            return [tensor.index_select(0, rows) for tensor in self._tensors.tensors]
        return self._tensors.index_select(0, rows)

    def _collated(self, samples: Any, request: BatchRequest) -> Loaded:
        if self._collate is default_collate:
            return Loaded(self._collate(samples))
        if self._collate_generators is None:
            self._collate_generators = OwnGenerators([("collate", self._collate)], self.patterns, self._lent)
        own = self._collate_generators
        position = (request.seed, *request.position("collate"))
        seed_all(device_for_loading(), *position)
        own.seed(*position)
        loaded = collated(samples, self._collate)
        # The samples are read again too, as collating may have changed them.
        return self._collated(self._read(request), request) if own.must_repeat() else loaded

    def _read(self, request: BatchRequest) -> Any:
        if not self._may_be_random:
            return self._read_each(request)
        is_keyed_together = request.keying is Keying.BATCH or (self._has_getitems and not self._is_in_shards)
        return self._read_together(request) if is_keyed_together else self._read_each(request)

    def _read_each(self, request: BatchRequest) -> Any:
        samples = []
        device = device_for_loading()
        has_own_generators = self._may_be_random and self._sample_generators.may_exist
        for place, index in enumerate(request.samples):
            try:
                if has_own_generators:
                    samples.append(self._read_with_own_generators(request, place, device))
                    continue
                if self._may_be_random:
                    seed_all(device, *request.sample_key(place))
                samples.append(self._read_one(request, place))
            except Exception as error:
                return Failure.of(f"Sample {index} of the {request.purpose} set", error)
        return samples

    def _read_with_own_generators(self, request: BatchRequest, place: int, device: torch.device) -> Any:
        index = request.samples[place]
        position = request.sample_key(place)
        own = self._sample_generators.of(index)
        seed_all(device, *position)
        own.seed(*position)
        sample = self._read_one(request, place)
        return self._read_with_own_generators(request, place, device) if own.must_repeat() else sample

    def _read_one(self, request: BatchRequest, place: int) -> Any:
        index = request.samples[place]
        if self._has_getitems and not self._is_in_shards:
            return self.dataset.__getitems__([index])
        return self.dataset[index]

    def _read_together(self, request: BatchRequest) -> Any:
        position = (request.seed, *request.position("samples"))
        seed_all(device_for_loading(), *position)
        own = self._sample_generators.of(None)
        own.seed(*position)
        try:
            if self._has_getitems:
                samples = self.dataset.__getitems__(request.samples)
            else:
                samples = [self.dataset[index] for index in request.samples]
            return self._read_together(request) if own.must_repeat() else samples
        except ResumableError as error:  # It names its cause already, and a store may have been tried for a minute.
            return Failure.of("Reading", error)
        except Exception as error:
            # Read them one by one, to name the sample at fault.
            result = self._read_each(request)
            if isinstance(result, Failure):
                return result
            return Failure.of(f"Reading {request.purpose} samples {request.samples}", error)


def _is_dense(dataset: Any) -> bool:
    tensors = dataset.tensors if type(dataset) is TensorDataset else [dataset]
    return all(type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout == torch.strided for tensor in tensors)


def items_of(iterable: Iterable[Any]) -> Iterator[Any]:
    """Begin to go through an `iterable`. Slicing the result never calls its `__iter__` again, which may reset it."""
    iterator = iter(iterable)

    def items() -> Iterator[Any]:
        with contextlib.suppress(StopIteration):
            while True:
                yield next(iterator)

    return items()
