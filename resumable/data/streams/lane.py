"""One worker's reading of a stream, which is called a lane. Without workers, the training process reads the only one.

The random generators are keyed before each read of a batch's samples. So the same reads give the same samples again,
and a lane's place is just the list of its reads so far.
"""

import contextlib
import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from torch.utils.data import IterableDataset, get_worker_info

from resumable.data.own_generators import Lent, OwnGenerators, generators_of_stream, give_back
from resumable.data.streams import libraries
from resumable.data.waiting import with_progress
from resumable.data.worker_options import WorkerOptions
from resumable.data.worker_start import first_worker_seed, pose_as_worker
from resumable.data.workers import Failure, Loaded, collated, one_thread
from resumable.distributed.seeding import device_for_loading, seed_all
from resumable.samplers import derive_key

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
    """

    workers: int
    shared_by: Literal["stream", "files", "run"]
    common_reads: int
    ignores_ranks: bool = False


class Place(NamedTuple):
    """How far a lane has come in an epoch.

    Args:
        reads: Those so far, in runs: how many items each has asked for, and how many such reads there were.
        has_ended: Whether the last got fewer.
        state: The stream's own state after them. Without it, the lane makes those reads again.
    """

    reads: tuple[tuple[int, int], ...] = ()
    has_ended: bool = False
    state: Any = None

    def after(self, read: "Read", batch_size: int) -> "Place":
        """The place after one more `read` of `batch_size` items."""
        is_same_size = bool(self.reads) and self.reads[-1][0] == batch_size
        earlier = self.reads[:-1] if is_same_size else self.reads
        count = self.reads[-1][1] + 1 if is_same_size else 1
        return Place((*earlier, (batch_size, count)), read.items < batch_size, read.state)


class Read(NamedTuple):
    """What a lane sends for one batch.

    Args:
        lane: Its number.
        items: How many the batch was made of. With 0, the lane has ended and there is no batch.
        loaded: The batch.
        state: The stream's own state afterwards, if it has one. It is boxed, so that `pin_memory` leaves it alone.
        failure: What has gone wrong, in place of a batch.
    """

    lane: int
    items: int
    loaded: Loaded = Loaded(None)
    state: Any = None
    failure: Failure | None = None

    @property
    def size(self) -> int:
        """The batch's number of samples."""
        return self.loaded.size or self.items

    def unpack(self) -> Loaded:
        """Return the batch, or raise the error that came in its place."""
        if self.failure:
            raise self.failure.error()
        return self.loaded


class Box:
    """Holds a `value` that nothing is to look into on its way."""

    def __init__(self, value: Any) -> None:
        self.value = value


class LaneReader(IterableDataset[Read]):
    """What torch's `DataLoader` goes through. In each worker, it reads that worker's lane.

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

    def __iter__(self) -> Iterator[Read]:
        worker = get_worker_info() if self._layout.workers else None
        lane = worker.id if worker else 0
        try:
            if not self._places[lane].has_ended:
                yield from self._reads(lane, self._places[lane])
        except Exception as error:
            yield Read(lane, self._stream.batch_size, failure=Failure.of("The stream", error))
        yield Read(lane, items=0)

    def first_reads(self, lane: int, count: int) -> list[Read]:
        """In a forked child, read the next batches of a `lane`, up to `count`, as its worker would."""
        if self._layout.workers:
            pose_as_worker(self, lane, self._layout.workers, self._stream.options.users_worker_init)
        self._unfinished = iter(self)  # Kept until the child is ended, as closing a stream may take seconds.
        return [read for read in itertools.islice(self._unfinished, count) if read.items]

    def _reads(self, lane: int, place: Place) -> Iterator[Read]:
        stream = self._stream
        dataset, items = self._begin(lane, place)
        has_state = libraries.has_useful_state(dataset)
        in_order = libraries.without_threads if libraries.maps_in_threads(dataset) else contextlib.nullcontext
        lent: Lent = {}
        transforms = generators_of_stream(dataset, stream.collate, stream.patterns, lent)

        @contextlib.contextmanager
        def keyed(number: int) -> Iterator[None]:
            key = self._key_of_read(lane, number, number)
            seed_all(device_for_loading(), *key)
            transforms.seed(*key)
            try:
                with one_thread(), in_order():
                    yield
            finally:
                give_back(lent)

        done = sum(count for _, count in place.reads)
        if place.state is None:
            sizes: Iterator[int] = (size for size, count in place.reads for _ in range(count))
            if lane == self.first_worker:
                sizes = with_progress(sizes, done, "Reading the stream up to its place")
            for number, size in enumerate(sizes):
                with keyed(number):
                    deque(itertools.islice(items, size), maxlen=0)

        for number in itertools.count(done):
            with keyed(number):
                samples = list(itertools.islice(items, stream.batch_size))
                count = len(samples)
                if count < (stream.batch_size if stream.drop_last else 1):
                    return
                loaded = collated(samples, stream.collate)
            yield Read(lane, count, loaded, Box(copy.deepcopy(dataset.state_dict())) if has_state else None)
            if count < stream.batch_size:
                return

    def _begin(self, lane: int, place: Place) -> tuple[Any, Iterator[Any]]:
        split = self._world if self._layout.shared_by == "files" else None
        dataset = libraries.prepare(self.dataset, derive_key(*self._key), split, self._layout.ignores_ranks)
        if place.state is not None:
            dataset.load_state_dict(copy.deepcopy(place.state.value))
        elif not hasattr(dataset, "state_dict"):
            # Alike in all lanes, which may count on drawing the same shuffle.
            OwnGenerators([("data", dataset)], self._stream.patterns, lent={}).seed(*self._key)
        seed_all(device_for_loading(), *self._key_of_read(lane, 0, "start"))
        return dataset, iter(dataset if isinstance(dataset, Iterable) else dataset())

    def _key_of_read(self, lane: int, number: int, label: int | str) -> Key:
        if number < self._layout.common_reads:
            return *self._key, 0, 0, label
        return *self._key, self._rank, lane, label
