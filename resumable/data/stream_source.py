"""Training data from a user's own IterableDataset, read through torchdata.

Its position is state, and not a number, so the ranks and the workers become settings of the run.
"""

import copy
import itertools
from collections.abc import Iterator, Set
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, get_worker_info

from resumable.data.fingerprint import Fingerprint, fingerprint, same
from resumable.data.loader import Loader
from resumable.data.own_generators import Lent, generators_of_stream, give_back
from resumable.data.source import BatchSource, Position, StepBatches, data_settings
from resumable.data.worker_start import first_worker_seed
from resumable.data.workers import BatchRequest, one_thread
from resumable.distributed.process_group import World, agreed
from resumable.distributed.seeding import Seeds, device_for_loading, seed_all
from resumable.errors import ResumableError
from resumable.storage.bundle.reader import Bundle
from resumable.storage.plain_values import Settings
from resumable.storage.provider import RankCopy, State, find_copy

_KEY = "tracked.train stream"  # In checkpoints and in the settings.


class _ReadAhead(NamedTuple):
    batches: list[Any]  # This rank's.
    sizes: list[list[int]]  # For each rank, the sizes of its batches.


class StreamSource(BatchSource):
    """Stays one step ahead, to know which step ends an epoch. Its state is that from before it read ahead.

    Args:
        loader: The training data.
        world: The ranks, of which each reads the stream for itself.
        seeds: For the order and the augmentation.
        micro_batches: In a step, over all ranks.
        lockstep: Whether a rank that has run out must repeat another's batch, to keep step with the others.
    """

    def __init__(self, loader: Loader, world: World, seeds: Seeds, micro_batches: int, lockstep: bool = False) -> None:
        if micro_batches % world.size:
            raise agreed(
                ResumableError(
                    f"With an IterableDataset, micro_batches must be a multiple of the {world.size} ranks, "
                    f"but it is {micro_batches}.",
                    kind="unequal_micro_batches",
                )
            )
        self.position = Position()
        self._loader = loader
        self._world = world
        self._seeds = seeds
        self._batches_per_rank = micro_batches // world.size
        self._lockstep = lockstep
        self._place = _start_of_epoch(0)
        self._torchdata_loader: Any = None
        self._sized_batches: Any = None
        self._ahead: _ReadAhead | None = None

    def settings(self) -> Settings:
        """How the stream is cut into steps."""
        return {
            _KEY: True,
            **data_settings(self._loader.settings()),
            "micro_batches": self._batches_per_rank * self._world.size,
            "ranks": self._world.size,
        }

    def describe(self) -> dict[str, Any]:
        """A stream has no layout, as nothing is known of an epoch until it ends."""
        return {"layout": {}}

    def capture(self) -> State:
        """This rank's place in the stream."""
        return State(copies={_KEY: RankCopy(self._place, per_rank=True)})

    def restore(self, checkpoint: Bundle, changed: Set[str]) -> None:
        """Go back to this rank's place in `checkpoint`, whatever has `changed`."""
        self.close()
        progress = checkpoint.load("run", "progress")
        self.position = Position(progress["epoch"], progress["cur_step"])
        if where := find_copy(checkpoint, _KEY, self._world.rank):
            self._place = checkpoint.load(*where, accelerator=self._world.device)

    def open(self) -> None:
        """Read the first step ahead."""
        self._peek()

    def next_step(self) -> StepBatches:
        """Take the next step's batches, and read the one after it."""
        batches, sizes = self._peek()
        place = self._place
        rank = self._world.rank

        numbers = itertools.count(place["samples"])  # Samples go by their place in the epoch.
        samples_by_rank = [[list(itertools.islice(numbers, size)) for size in theirs] for theirs in sizes]
        request = BatchRequest(self._seeds.augment, "train", place["epoch"], place["step"], 0, [])
        own_samples = enumerate(samples_by_rank[rank], rank * self._batches_per_rank)
        requests = [request._replace(slot=slot, samples=samples) for slot, samples in own_samples]

        most = max(map(len, sizes))
        if self._lockstep and min(map(len, sizes)) < most:
            spare = next(theirs for theirs in self._world.gather(batches[:1]) if theirs)
            lacking = most - len(requests)
            requests += [request._replace(samples=[0], counts=False)] * lacking
            batches = batches + spare * lacking

        ahead = self._read_ahead({**place, "step": place["step"] + 1, "samples": next(numbers)})
        ends_epoch = not any(ahead.sizes)
        if ends_epoch:
            self._place = _start_of_epoch(place["epoch"] + 1)
            self._ahead = None
            self._peek()
        all_samples = [samples for theirs in samples_by_rank for samples in theirs]
        return StepBatches(all_samples, requests, iter(batches), ends_epoch)

    def upcoming_batch(self) -> Any:
        """The first micro-batch of those that have been read ahead."""
        return self._ahead.batches[0] if self._ahead and self._ahead.batches else None

    def steps_until(self, epochs: int, position: Position) -> None:
        """A stream's length is not known, so neither are the steps from `position` to `epochs`."""
        return None

    def fingerprint_next(self) -> Fingerprint | None:
        """A fingerprint of the first micro-batch that has been read ahead."""
        batches = self._peek().batches
        return fingerprint(batches[0]) if batches else None

    def is_next(self, saved: Fingerprint, may_begin_epoch: bool) -> bool:
        """Check the next micro-batch against `saved`. It has been read already, whether it `may_begin_epoch` or not."""
        present = self.fingerprint_next()
        return present is None or same(saved, present)

    def close(self) -> None:
        """End the loader's workers."""
        self._torchdata_loader = None
        self._sized_batches = None
        self._ahead = None

    def _peek(self) -> _ReadAhead:
        ahead = self._ahead or self._begin_reading()
        if not any(ahead.sizes):
            raise agreed(
                ResumableError(
                    f"The IterableDataset gives nothing in epoch {self._place['epoch'] + 1}. "
                    "Make its __iter__ start again from the beginning when it has reached its end.",
                    kind="empty_stream",
                )
            )
        return ahead

    def _begin_reading(self) -> _ReadAhead:
        epoch = self._place["epoch"]
        self._loader.tell_epoch(epoch)
        # One piece of the user's code both shuffles and augments.
        key = (self._seeds.order, self._seeds.augment, "train", "stream", epoch, self._world.rank)
        self._torchdata_loader = self._loader.stateful(_SizedBatches(self._loader, key))
        if self._place["loader"]:
            self._torchdata_loader.load_state_dict(self._place["loader"])
        with self._loader.starting_workers():
            self._sized_batches = iter(self._torchdata_loader)
        return self._read_ahead(self._place)

    def _read_ahead(self, place: dict[str, Any]) -> _ReadAhead:
        # This rank may have run out while others go on. torchdata would take that for the start of another epoch.
        if not _has_run_out(place):
            place = {**place, "loader": copy.deepcopy(self._torchdata_loader.state_dict())}
        pairs = [] if _has_run_out(place) else list(itertools.islice(self._sized_batches, self._batches_per_rank))
        self._place = place
        self._ahead = _ReadAhead([batch for _, batch in pairs], self._world.gather([size for size, _ in pairs]))
        return self._ahead


def _start_of_epoch(epoch: int) -> dict[str, Any]:
    return {"epoch": epoch, "step": 0, "samples": 0, "loader": None}


def _has_run_out(place: dict[str, Any]) -> bool:
    return bool(place["loader"] and place["loader"]["_iterator_finished"])


class _SizedBatches(IterableDataset[tuple[int, Any]]):
    """Gives (size, batch), with the global generators keyed by how far this worker has come."""

    def __init__(self, loader: Loader, key: tuple[int | str, ...]) -> None:
        self.dataset = loader.dataset
        self._size = loader.batch_size or 1
        self._collate = loader.collate
        self._patterns = loader.patterns
        self._key = key
        self.first_worker_seed = first_worker_seed(*key)
        self._count = 0
        self._has_ended = False

    def state_dict(self) -> dict[str, Any]:
        """This worker's position, for torchdata."""
        dataset = copy.deepcopy(self.dataset.state_dict())
        return {"count": self._count, "has_ended": self._has_ended, "dataset": dataset}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go back to the position in `state`."""
        self._count = state["count"]
        self._has_ended = state["has_ended"]
        self.dataset.load_state_dict(state["dataset"])

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        worker = getattr(get_worker_info(), "id", 0)
        seed_all(device_for_loading(), *self._key, worker, "start")
        samples = iter(self.dataset)
        lent: Lent = {}
        own = generators_of_stream(self.dataset, self._collate, self._patterns, lent)
        while not self._has_ended:
            seed_all(device_for_loading(), *self._key, worker, self._count)
            own.seed(*self._key, worker, self._count)
            with one_thread():
                batch = list(itertools.islice(samples, self._size))
                self._count += 1
                self._has_ended = len(batch) < self._size
                collated = self._collate(batch) if batch else None
            give_back(lent)
            if batch:
                yield len(batch), collated
