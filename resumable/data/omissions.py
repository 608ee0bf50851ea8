"""Leaving out the samples that cannot be read, in a way that a later start repeats.

A worker only reports such a sample. The training process decides when it takes the batch, and writes that down first.
A decision holds for one sample in one micro-batch, so it does not matter how far anything had read ahead.
"""

import itertools
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, Protocol

from resumable.data.workers import BatchRequest, Failure, Loaded
from resumable.errors import SampleError

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")  # In an object's repr. It differs between two starts.
_STAND_INS_TRIED = 16
_EARLIER_BATCHES_KEPT = 256

# For a request whose samples are all left out, gives other batches that could stand in for it.
StandIns = Callable[[BatchRequest], Iterable[list[Any]]]


class BadSampleRecords(Protocol):
    """A run's durable record of what it leaves out. `batch` always says which micro-batch of the run is meant."""

    budget: int

    @property
    def is_empty(self) -> bool:
        """Whether nothing has been left out."""
        ...

    def left_out_of(self, batch: str, data: str, samples: Iterable[int | str]) -> frozenset[int]:
        """The places that are left out of a `batch` with these `samples` of the set `data`."""
        ...

    def add(self, batch: str, place: int, data: str, sample: int | str, error: str) -> bool:
        """Leave a `sample` of `data` at a `place` of a `batch` out for an `error`. False if the budget is spent."""
        ...


class Omissions:
    """Which samples one pass over a data set leaves out.

    Args:
        records: The run's.
        data: The set's name for the user, such as "train".
        occasion: Tells this pass from others that have the same requests, as all validations of a set do.
        stand_ins: If every request needs a batch, even one whose samples are all left out.
    """

    def __init__(self, records: BadSampleRecords, data: str, occasion: int, stand_ins: StandIns | None) -> None:
        self._records = records
        self._data = data
        self._occasion = occasion
        self._stand_ins = stand_ins

    def applied_to(self, requests: Iterator[BatchRequest]) -> Iterator[BatchRequest]:
        """Pass on some `requests`, each with what earlier starts have left out of it, and with the run's budget."""
        is_unused = self._records.is_empty and not self._records.budget
        return requests if is_unused else map(self._applied, requests)

    def settle(self, request: BatchRequest, loaded: Loaded) -> Loaded:
        """Write down the samples that loading a `request` had to do without, and return the `loaded` batch.

        Raises:
            SampleError: If the budget does not cover them.
        """
        left_out = set(request.left_out)
        for failure in loaded.failures:
            assert failure.place is not None
            sample = _label(request.samples[failure.place])
            if not self._records.add(self._name(request), failure.place, self._data, sample, failure.message):
                raise self.error_for(failure)
            left_out.add(failure.place)
        kept = [index for place, index in enumerate(request.samples) if place not in left_out]
        return loaded._replace(failures=(), kept=kept)

    def error_for(self, failure: Failure) -> SampleError:
        """The error for a `failure` that ends the run. If a sample is to blame, it says how to get past that."""
        budget = self._records.budget
        if failure.place is None:
            return failure.error()
        if not budget:
            return failure.error(
                "To leave out samples that cannot be read, pass max_bad_samples=100, or any other number, to rs.Run or "
                "rs.protect. A resume may add that."
            )
        return failure.error(
            f"It cannot be left out, as that would be more than max_bad_samples={budget}. rs.read(path).bad_samples "
            "lists those so far. Fix the data, or resume with a higher number.",
            kind="too_many_bad_samples",
        )

    def stand_ins_for(self, request: BatchRequest) -> Iterator[BatchRequest]:
        """Yield requests to try in place of a `request` that has no sample left, if it needs a batch at all.

        Raises:
            SampleError: Once there are no more.
        """
        if self._stand_ins is None:
            return
        for samples in itertools.islice(self._stand_ins(request), _STAND_INS_TRIED):
            yield request._replace(samples=samples, left_out=frozenset(), shards_in_use=None)
        raise SampleError(
            f"None of the {request.describe()} can be read, and no other batch was found to stand in for them. "
            "Fix those samples, or use larger batches.",
            kind="too_many_bad_samples",
        )

    def without_stand_ins(self) -> "Omissions":
        """The same, for loading a stand-in."""
        return Omissions(self._records, self._data, self._occasion, stand_ins=None)

    def _applied(self, request: BatchRequest) -> BatchRequest:
        left_out = self._records.left_out_of(self._name(request), self._data, map(_label, request.samples))
        return request._replace(left_out=left_out, may_leave_out=self._records.budget)

    def _name(self, request: BatchRequest) -> str:
        """Stored runs depend on these words."""
        position = f"epoch {request.epoch} step {request.step} slot {request.slot}"
        use = "counted" if request.counts else "repeated"
        return f"{request.purpose} {self._occasion} seed {request.seed} {position} {use}"


def neighbours_in(dataset: Any) -> StandIns:
    """Stand-ins that have the next indices of a `dataset`. There are none unless its indices are numbers."""

    def neighbours(request: BatchRequest) -> Iterator[list[Any]]:
        labels = [label for label in map(_label, request.samples) if isinstance(label, int)]
        if isinstance(dataset, Sized) and len(labels) == len(request.samples):
            for shift in range(len(labels), len(dataset), len(labels)):
                yield [(index + shift) % len(dataset) for index in labels]

    return neighbours


class EarlierBatches:
    """Stand-ins from a pass's own first batches, as its sampler may cover only a part of the data set.

    Args:
        dataset: The very first batch has no earlier one, and gets its `neighbours_in` this.
    """

    def __init__(self, dataset: Any) -> None:
        self._neighbours = neighbours_in(dataset)
        self._firsts: list[list[Any]] = []

    def noting(self, batches: Iterable[list[Any]]) -> Iterator[list[Any]]:
        """Pass on all `batches` of the pass, from its very first."""
        for samples in batches:
            if len(self._firsts) < _EARLIER_BATCHES_KEPT:
                self._firsts.append(samples)
            yield samples

    def __call__(self, request: BatchRequest) -> Iterator[list[Any]]:
        """Yield the stand-ins for a `request`, whose step is its number in the pass."""
        earlier = self._firsts[: request.step]  # How many later ones are known depends on the number of workers.
        begin = request.step % _EARLIER_BATCHES_KEPT
        yield from reversed(earlier[begin:] + earlier[:begin])
        yield from self._neighbours(request)


def _label(index: Any) -> int | str:
    """A sample's index as it is stored. A sampler may give indices of any type."""
    try:
        return operator.index(index)
    except TypeError:
        return index if isinstance(index, str) else _ADDRESS.sub("", repr(index))
