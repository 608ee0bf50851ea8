"""Reading and collating one micro-batch. This runs in a loader's workers, if it has any.

The global random generators, and those that the data set owns, are seeded from the batch's position first. So it does
not matter which process reads it.
"""

import array
import contextlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from resumable.data.own_generators import Lent, OwnGenerators, SampleGenerators, give_back
from resumable.distributed.seeding import device_for_loading, seed_all

# Seeding costs more than reading a sample from one of these, which cannot draw a random number.
_NEVER_RANDOM = (list, tuple, range, np.ndarray, torch.Tensor, TensorDataset)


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
        records: The samples' records, if the data set is an `rs.Shards`.
    """

    seed: int
    purpose: str
    epoch: int
    step: int
    slot: int
    samples: list[int]
    counts: bool = True
    records: list[Any] | None = None

    def position(self, use: str) -> tuple[int | str, ...]:
        """Return the parts of a random key that is unique to this micro-batch.

        Args:
            use: What will draw random numbers, such as "collate". Each use gets other numbers.
        """
        return self.purpose, use, self.epoch, self.step, self.slot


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


def unchanged(batch: Any) -> Any:
    """Return the argument. Unlike a lambda, this can be pickled for a spawned worker.

    Args:
        batch: A batch that is collated already, or a record that needs no decoding.
    """
    return batch


@dataclass(frozen=True)
class Failure:
    """An error that travels in place of a batch, as `DataLoader` would bury an exception's message in a traceback.

    Args:
        message: Which sample raised what.
        trace: The traceback, as text.
    """

    message: str
    trace: str

    @classmethod
    def of(cls, what: str, error: Exception) -> "Failure":
        """Describe an exception.

        Args:
            what: The subject of the message, such as "Sample 7 of the train set".
            error: What was raised.
        """
        message = f"{what} raised {type(error).__name__}: {error}"
        return cls(message, "".join(traceback.format_exception(error)))


class Fetcher(torch.utils.data.Dataset[Any]):
    """The data set that torch's `DataLoader` sees. Its index is a `BatchRequest`, and its item a whole batch.

    Args:
        dataset: The user's data set.
        collate: Makes a batch from a list of samples.

    Attributes:
        first_worker_seed: For the workers that start next.
        patterns: The paths of the generators that the user has left out.
    """

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self.dataset = dataset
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
        self._may_be_random = type(innermost) not in _NEVER_RANDOM
        # Plain tensors can be batched without reading each sample.
        self._tensors: Any = None
        if collate is default_collate and _is_dense(innermost):
            self._tensors = innermost

    def forget_generators(self) -> None:
        """Search for the generators again at the next read, as `set_epoch` or `worker_init_fn` may make new ones."""
        self._sample_generators = SampleGenerators(self.dataset, self.patterns, self._lent)
        self._collate_generators: OwnGenerators | None = None

    def __getitem__(self, request: BatchRequest) -> Any:
        """Return the collated batch, or a `Failure`."""
        if self._tensors is not None:
            try:
                return self._select_rows(request.samples)
            except (IndexError, RuntimeError, TypeError):
                # Reading each sample works for any dtype and index, and names a bad sample.
                self._tensors = None
        try:
            with one_thread():
                return self._read_and_collate(request)
        finally:
            give_back(self._lent)

    def _read_and_collate(self, request: BatchRequest) -> Any:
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

    def _collated(self, samples: Any, request: BatchRequest) -> Any:
        if self._collate is default_collate:
            return self._collate(samples)
        if self._collate_generators is None:
            self._collate_generators = OwnGenerators([("collate", self._collate)], self.patterns, self._lent)
        own = self._collate_generators
        position = (request.seed, *request.position("collate"))
        seed_all(device_for_loading(), *position)
        own.seed(*position)
        batch = self._collate(samples)
        # The samples are read again too, as collating may have changed them.
        return self._collated(self._read(request), request) if own.must_repeat() else batch

    def _read(self, request: BatchRequest) -> Any:
        return self._read_together(request) if self._has_getitems else self._read_each(request)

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
                    seed_all(device, request.seed, request.purpose, "sample", request.epoch, index)
                samples.append(self._read_one(request, place))
            except Exception as error:
                return Failure.of(f"Sample {index} of the {request.purpose} set", error)
        return samples

    def _read_with_own_generators(self, request: BatchRequest, place: int, device: torch.device) -> Any:
        index = request.samples[place]
        position = (request.seed, request.purpose, "sample", request.epoch, index)
        own = self._sample_generators.of(index)
        seed_all(device, *position)
        own.seed(*position)
        sample = self._read_one(request, place)
        return self._read_with_own_generators(request, place, device) if own.must_repeat() else sample

    def _read_one(self, request: BatchRequest, place: int) -> Any:
        if request.records is not None:
            decode = self.dataset.decode or unchanged
            return decode(request.records[place])
        index = request.samples[place]
        return self.dataset.__getitems__([index]) if self._has_getitems else self.dataset[index]

    def _read_together(self, request: BatchRequest) -> Any:
        position = (request.seed, *request.position("samples"))
        seed_all(device_for_loading(), *position)
        own = self._sample_generators.of(None)
        own.seed(*position)
        try:
            samples = self.dataset.__getitems__(request.samples)
            return self._read_together(request) if own.must_repeat() else samples
        except Exception as error:
            # Read them one by one, to name the sample at fault.
            result = self._read_each(request)
            if isinstance(result, Failure):
                return result
            return Failure.of(f"Reading {request.purpose} samples {request.samples}", error)


def _is_dense(dataset: Any) -> bool:
    tensors = dataset.tensors if type(dataset) is TensorDataset else [dataset]
    return all(type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout == torch.strided for tensor in tensors)
