"""Training on a user's own IterableDataset, through torchdata.

Its position is state, and not a number, so the ranks and workers become settings of the run.
"""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from resumable.data.fingerprint import fingerprint
from resumable.data.indexed_source import Share
from resumable.data.loader import Loader
from resumable.data.workers import BatchRequest, one_thread
from resumable.distributed.process_group import World, agreed
from resumable.distributed.seeding import Seeds, seed_host
from resumable.errors import ResumableError
from resumable.samplers import split


class StreamPlan:
    """Stands in for a `StepPlan`. Nothing is known of an epoch until it ends."""

    layout: dict[str, Any] = {}  # noqa: RUF012
    is_provisional, left_out = False, 0

    def __init__(self, micro_batches: int) -> None:
        self.micro_batches = micro_batches

    def resume(self, layout: dict[str, Any], epoch: int, cur_step: int) -> tuple[int, int]:
        return epoch, cur_step

    def total_steps(self, epochs: int, step: int, epoch: int, cur_step: int) -> int:
        return 0


class StreamFeed:
    """Stays one step ahead, to know which step ends an epoch. Its state is that from before it read ahead."""

    def __init__(self, loader: Loader, micro_batches: int, seeds: Seeds, world: World, lockstep: bool) -> None:
        if micro_batches % world.size:
            raise agreed(
                ResumableError(
                    f"An IterableDataset needs micro_batches to be a multiple of {world.size} ranks.",
                    kind="unequal_micro_batches",
                )
            )
        self._loader, self._each, self._seeds = loader, micro_batches // world.size, seeds
        self._world, self._lockstep = world, lockstep
        self._place: dict[str, Any] = {"epoch": 0, "step": 0, "samples": 0, "loader": None}
        self._source: Any = None
        self._batches: Any = None
        self._ahead: tuple[list[Any], list[list[int]]] | None = None

    def state_dict(self) -> dict[str, Any]:
        return self._place

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._place = state

    def take(self) -> Share:
        batches, sizes = self._peek()
        place, own = self._place, sizes[self._world.rank]
        numbers = itertools.count(place["samples"])  # Samples go by their place in the epoch.
        everyones = [[list(itertools.islice(numbers, size)) for size in theirs] for theirs in sizes]
        slots = split(list(range(self._each * self._world.size)), self._world.size)[self._world.rank]
        ticket = BatchRequest(self._seeds.augment, "train", place["epoch"], place["step"], 0, [])
        tickets = [ticket._replace(slot=s, samples=b) for s, b in zip(slots, everyones[self._world.rank], strict=False)]
        if self._lockstep and min(map(len, sizes)) < (most := max(map(len, sizes))):
            spare = next(theirs for theirs in self._world.gather(batches[:1]) if theirs)
            tickets += [ticket._replace(samples=[0], counts=False)] * (most - len(own))
            batches = batches + spare * (most - len(own))
        self._read({**place, "step": place["step"] + 1, "samples": next(numbers)})
        assert self._ahead
        if ends_epoch := not any(self._ahead[1]):
            self._place, self._ahead = {"epoch": place["epoch"] + 1, "step": 0, "samples": 0, "loader": None}, None
            self._peek()
        return Share([batch for theirs in everyones for batch in theirs], tickets, iter(batches), ends_epoch)

    def fingerprint(self) -> dict[str, Any] | None:
        return next(map(fingerprint, self._peek()[0]), None)

    def is_repeatable(self) -> bool:
        """A stream cannot load a batch twice, so it is trusted to be."""
        return True

    def start(self) -> None:
        """Every rank calls it, once the state is loaded."""
        self._peek()

    def close(self) -> None:
        self._source = self._batches = None

    def _peek(self) -> tuple[list[Any], list[list[int]]]:
        if self._ahead is None:
            self._loader.tell_epoch(self._place["epoch"])
            # One piece of the user's code both shuffles and augments.
            key = (self._seeds.order, self._seeds.augment, "train", "stream", self._place["epoch"], self._world.rank)
            self._source = self._loader.stateful(_Batches(self._loader, key))
            if self._place["loader"]:
                self._source.load_state_dict(self._place["loader"])
            with self._loader.starting_workers():
                self._batches = iter(self._source)
            self._read(self._place)
        assert self._ahead
        if not any(self._ahead[1]):
            raise agreed(
                ResumableError(
                    f"The IterableDataset gives nothing in epoch {self._place['epoch'] + 1}. "
                    "It must start again when it has reached its end.",
                    kind="empty_stream",
                )
            )
        return self._ahead

    def _read(self, place: dict[str, Any]) -> None:
        # This rank may have run out while others go on. torchdata would take that for the start of another epoch.
        if not (place["loader"] and place["loader"]["_iterator_finished"]):
            place = {**place, "loader": copy.deepcopy(self._source.state_dict())}
        pairs = [] if place["loader"]["_iterator_finished"] else list(itertools.islice(self._batches, self._each))
        self._place, self._ahead = place, ([batch for _, batch in pairs], self._world.gather([n for n, _ in pairs]))


class _Batches(IterableDataset[tuple[int, Any]]):
    """(size, batch), with the global generators keyed by how far this worker has come."""

    def __init__(self, loader: Loader, key: tuple[int | str, ...]) -> None:
        self._dataset, self._size, self._collate = loader.dataset, loader.batch_size or 1, loader.collate
        self._key, self._count, self._has_ended = key, 0, False

    def state_dict(self) -> dict[str, Any]:
        return {
            "count": self._count,
            "has_ended": self._has_ended,
            "dataset": copy.deepcopy(self._dataset.state_dict()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count, self._has_ended = state["count"], state["has_ended"]
        self._dataset.load_state_dict(state["dataset"])

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        worker = getattr(get_worker_info(), "id", 0)
        seed_host(*self._key, worker, "start")
        samples = iter(self._dataset)
        while not self._has_ended:
            seed_host(*self._key, worker, self._count)
            with one_thread():
                batch = list(itertools.islice(samples, self._size))
                self._count, self._has_ended = self._count + 1, len(batch) < self._size
                collated = self._collate(batch) if batch else None
            if batch:
                yield len(batch), collated
