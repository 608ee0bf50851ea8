"""Reading one micro-batch, with its randomness keyed. This runs in a loader's workers, if it has any."""

import array
import contextlib
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from resumable.distributed.seeding import seed_host


class BatchRequest(NamedTuple):
    """An order for one micro-batch, with all that its randomness is keyed by."""

    seed: int  # For loading it.
    purpose: str
    epoch: int
    step: int
    slot: int
    samples: list[int]
    counts: bool = True  # Or it is run only to keep step with other ranks.
    records: list[Any] | None = None  # Of a corpus in shards.

    def position(self, use: str) -> tuple[int | str, ...]:
        return self.purpose, use, self.epoch, self.step, self.slot


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Workers compute on one thread, and the number of threads changes bits."""
    threads = torch.get_num_threads()
    if threads > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if threads > 1:
            torch.set_num_threads(threads)


def unchanged(batch: Any) -> Any:
    return batch


@dataclass(frozen=True)
class Failure:
    """Travels in place of a batch: DataLoader would bury an exception's message in a traceback."""

    message: str
    trace: str

    @classmethod
    def of(cls, what: str, error: Exception) -> "Failure":
        return cls(f"{what} raised {type(error).__name__}: {error}", "".join(traceback.format_exception(error)))


class Fetcher(torch.utils.data.Dataset[Any]):
    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self.dataset, self._collate = dataset, collate
        # A Subset offers __getitems__ even where it only loops, and looping here gives each sample its own key.
        self._subsets = []
        while type(dataset) is Subset:
            self._subsets.append(dataset)
            dataset = dataset.dataset
        self._tensors: Any = dataset if collate is default_collate and _is_dense(dataset) else None
        self._batched = getattr(dataset, "__getitems__", None) is not None
        # Keying a sample costs more than reading one of these, which cannot draw a random number.
        self._may_draw = type(dataset) not in (list, tuple, range, np.ndarray, torch.Tensor, TensorDataset)

    def __getitem__(self, ticket: BatchRequest) -> Any:
        if self._tensors is not None:
            try:
                return self._select(ticket.samples)
            except (
                IndexError,
                RuntimeError,
                TypeError,
            ):  # Reading each serves any dtype and index, and names a bad sample.
                self._tensors = None
        with one_thread():
            samples = self._read_together(ticket) if self._batched else self._read_each(ticket)
            if isinstance(samples, Failure):
                return samples
            if self._collate is not default_collate:
                seed_host(ticket.seed, *ticket.position("collate"))
            try:
                return self._collate(samples)
            except Exception as error:
                return Failure.of(f"Collating {ticket.purpose} samples {ticket.samples}", error)

    def _select(self, samples: list[int]) -> Any:
        """What stacking the samples would give, in one call for each tensor."""
        for subset in self._subsets:
            samples = [subset.indices[index] for index in samples]
        rows = torch.frombuffer(array.array("q", samples), dtype=torch.int64)
        if isinstance(self._tensors, TensorDataset):
            return [tensor.index_select(0, rows) for tensor in self._tensors.tensors]
        return self._tensors.index_select(0, rows)

    def _read_each(self, ticket: BatchRequest) -> Any:
        samples = []
        for number, index in enumerate(ticket.samples):
            if self._may_draw:
                seed_host(ticket.seed, ticket.purpose, "sample", ticket.epoch, index)
            try:
                if ticket.records is None:
                    samples.append(self.dataset.__getitems__([index]) if self._batched else self.dataset[index])
                else:
                    samples.append((self.dataset.decode or unchanged)(ticket.records[number]))
            except Exception as error:
                return Failure.of(f"Sample {index} of the {ticket.purpose} set", error)
        return samples

    def _read_together(self, ticket: BatchRequest) -> Any:
        seed_host(ticket.seed, *ticket.position("samples"))
        try:
            return self.dataset.__getitems__(ticket.samples)
        except Exception as error:
            culprit = self._read_each(ticket)
            if isinstance(culprit, Failure):
                return culprit
            return Failure.of(f"Reading {ticket.purpose} samples {ticket.samples}", error)


def _is_dense(dataset: Any) -> bool:
    tensors = dataset.tensors if type(dataset) is TensorDataset else [dataset]
    return all(type(t) is torch.Tensor and t.is_cpu and t.layout == torch.strided for t in tensors)
