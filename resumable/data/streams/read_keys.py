"""The random numbers that a stream gets while a lane reads it. Stored runs depend on every one of these keys."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from resumable.data.own_generators import Lent, generators_of_stream, give_back
from resumable.data.streams import libraries
from resumable.data.streams.records import Key, Stream, StreamLayout
from resumable.data.workers import items_of, one_thread
from resumable.distributed.seeding import device_for_loading, seed_all
from resumable.objects import generators

# Shuffle buffers draw from these, and torchvision's augmentation from torch's, which always differs between the lanes.
_SHUFFLING = [generators.PYTHON_GLOBAL, generators.NUMPY_GLOBAL]


class ReadKeys:
    """Keys the generators for each read of one lane.

    Args:
        dataset: What the lane reads.
        stream: The user's stream and its options.
        layout: How it is read.
        key: For the epoch.
        lane: The rank that the keys are for, and the lane's number.
        common_states: What that attribute was, if the lane goes on from the stream's own state.

    Attributes:
        common_states: If the lanes draw in common, the states of those generators after the last read.
    """

    def __init__(
        self,
        dataset: Any,
        stream: Stream,
        layout: StreamLayout,
        key: Key,
        lane: tuple[int, int],
        common_states: Sequence[Any],
    ) -> None:
        self.common_states = common_states
        self._dataset = dataset
        self._layout = layout
        self._key = key
        self._lane = lane
        self._lent: Lent = {}
        self._transforms = generators_of_stream(dataset, stream.collate, stream.patterns, self._lent)
        self._in_order = libraries.without_threads if libraries.maps_in_threads(dataset) else contextlib.nullcontext

    def begin(self) -> Iterator[Any]:
        """Call the stream's `__iter__`, or its generator function, and return its items."""
        seed_all(device_for_loading(), *self._key_of(0), "start")
        return items_of(self._dataset if isinstance(self._dataset, Iterable) else self._dataset())

    @contextlib.contextmanager
    def keyed(self, number: int) -> Iterator[None]:
        """Surround the read with this `number`, and the collating of its batch."""
        seed_all(device_for_loading(), *self._key_of(number), number)
        self._transforms.seed(*self._key_of(number), number)
        try:
            with one_thread(), self._in_order():
                yield
        finally:
            give_back(self._lent)

    def take(self, items: Iterator[Any], count: int, number: int) -> list[Any]:
        """Take up to `count` of the stream's `items`, in the read with this `number`."""
        if not self._layout.draws_in_common:
            return list(itertools.islice(items, count))
        for generator, state in zip(_SHUFFLING, self.common_states, strict=False):
            generators.set_state(generator, state)
        samples = list(itertools.islice(items, count))
        self.common_states = list(map(generators.state_of, _SHUFFLING))
        seed_all(device_for_loading(), *self._key, *self._lane, number, "collate")
        return samples

    def _key_of(self, number: int) -> Key:
        return (*self._key, 0, 0) if number < self._layout.common_reads else (*self._key, *self._lane)
