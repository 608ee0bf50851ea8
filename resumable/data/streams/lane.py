"""One worker's reading of a stream, which is called a lane. Without workers, the training process reads the only one.

The random generators are keyed before each read of a batch's samples. So the same reads give the same samples again,
and a lane's place is just the list of its reads so far.
"""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import get_worker_info

from resumable.data import pulse, rereading
from resumable.data.own_attributes import OwnAttributes
from resumable.data.own_generators import OwnGenerators
from resumable.data.pool.serving import Reader
from resumable.data.streams import libraries
from resumable.data.streams.read_keys import ReadKeys
from resumable.data.streams.records import Key, OwnState, Place, Read, Stream, StreamLayout
from resumable.data.waiting import with_progress
from resumable.data.worker_start import first_worker_seed, start_worker
from resumable.data.workers import Failure, collated
from resumable.samplers import derive_key


class LaneReader(Reader):
    """In each worker, it reads that worker's lane.

    Args:
        stream: The stream.
        layout: How it is read.
        key: For the epoch.
        world: This rank, and the number of ranks.
        places: Where each lane goes on.
        first_worker: The lane whose turn it is.
    """

    def __init__(
        self,
        stream: Stream,
        layout: StreamLayout,
        key: Key,
        world: tuple[int, int],
        places: Sequence[Place],
        first_worker: int = 0,
    ) -> None:
        self.dataset = stream.dataset
        self.first_worker = first_worker
        self._stream = stream
        self._layout = layout
        self._key = key
        self._world = world
        self._places = list(places)
        self._rank = 0 if layout.shared_by == "run" else world[0]
        # A stream that only shuffles by its worker's seed must not seem to give each rank other samples.
        seeded_rank = 0 if layout.common_reads else self._rank
        self.first_worker_seed = first_worker_seed(*key, seeded_rank, rank=seeded_rank)
        self._unfinished: Iterator[Read] | None = None

    def __iter__(self) -> Iterator[Read]:
        worker = get_worker_info() if self._layout.workers else None
        lane = worker.id if worker else 0
        place = self._places[lane]
        attributes = OwnAttributes(self.dataset) if self._layout.is_persistent else None
        if attributes:
            attributes.restore(place.attributes or {})
            if place.has_ended:  # It must come to its end again, to leave the stream as it did.
                place = place._replace(has_ended=False, state=None)
        try:
            if not place.has_ended:
                yield from self._reads(lane, place)
        except Exception as error:
            may_pass = isinstance(error, OSError) or rereading.may_pass(error)
            yield Read(lane, self._stream.batch_size, failure=Failure.of("The stream", error, may_pass=may_pass))
        yield Read(lane, items=0, attributes=attributes and attributes.changes())

    def answer(self, task: Place | None) -> Read | None:
        """In a worker, return its next read, or None after the last. A first `task` may say where to go on from."""
        if self._unfinished is None:
            if task is not None:
                self._places = [task] * len(self._places)
            self._unfinished = iter(self)
        return next(self._unfinished, None)

    def finish(self) -> None:
        """Drop the stream's iterator, so that a generator of the user's can clean up."""
        self._unfinished = None

    def first_reads(self, lane: int, count: int) -> list[Read]:
        """In a forked child, read the next batches of a `lane`, up to `count`, as its worker would."""
        if self._layout.workers:
            users_init = self._stream.options.users_worker_init
            start_worker(self.dataset, lane, self._layout.workers, self.first_worker_seed, users_init)
        self._unfinished = iter(self)  # Kept until the child is ended, as closing a stream may take seconds.
        return [read for read in itertools.islice(self._unfinished, count) if read.items]

    def _reads(self, lane: int, place: Place) -> Iterator[Read]:
        stream = self._stream
        dataset = self._prepared(place)
        has_state = libraries.has_useful_state(dataset)
        common = place.state.generators if place.state else ()
        keys = ReadKeys(dataset, stream, self._layout, self._key, (self._rank, lane), common)
        items = keys.begin()

        done = sum(count for _, count in place.reads)
        if place.state is None:
            sizes: Iterator[int] = (size for size, count in place.reads for _ in range(count))
            if lane == self.first_worker:
                sizes = with_progress(sizes, done, "Reading the stream up to its place")
            for number, size in enumerate(sizes):
                with keys.keyed(number):
                    keys.take(items, size, number)
                pulse.beat()

        for number in itertools.count(done):
            with keys.keyed(number):
                samples = keys.take(items, stream.batch_size, number)
                count = len(samples)
                if count < (stream.batch_size if stream.drop_last else 1):
                    return
                loaded = collated(samples, stream.collate)
            yield Read(lane, count, loaded, _own_state(dataset, keys) if has_state else None)
            if count < stream.batch_size:
                return

    def _prepared(self, place: Place) -> Any:
        libraries.steady_inner_loaders(self.dataset, self._layout.inner_workers)
        split = self._world if self._layout.shared_by == "files" else None
        dataset = libraries.prepare(self.dataset, derive_key(*self._key), split, self._layout.ignores_ranks)
        if place.state is not None:
            dataset.load_state_dict(copy.deepcopy(place.state.stream))
        elif not hasattr(dataset, "state_dict"):
            # Alike in all lanes, which may count on drawing the same shuffle.
            OwnGenerators([("data", dataset)], self._stream.patterns, lent={}).seed(*self._key)
        return dataset


def _own_state(dataset: Any, keys: ReadKeys) -> OwnState | None:
    """None if the stream gives none, as some do in a worker."""
    try:
        return OwnState(copy.deepcopy(dataset.state_dict()), keys.common_states)
    except Exception:
        return None
