"""Which batches of a validation set each rank runs, so that every sample counts once."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

from resumable.data.loader import Loader, omissions_in_steps
from resumable.data.own_attributes import left_as_it_is
from resumable.data.own_data import notice_own_data
from resumable.data.source import Sharing
from resumable.data.step_plan import cut
from resumable.data.step_sizes import MicroBatches
from resumable.data.streams.lanes import Lanes
from resumable.data.streams.records import StreamLayout
from resumable.data.streams.survey import is_one_shot, survey
from resumable.data.users_sampler import UsersSampler
from resumable.data.workers import BatchRequest, Keying, Loaded, Order
from resumable.distributed.process_group import World, agreed, slots_of
from resumable.errors import ResumableError
from resumable.samplers import Batch, ShardSampler

# Each request comes with a function that gives its batch, or raises the error of loading it.
Batches = Generator[tuple[BatchRequest, Callable[[], Loaded]], None, None]


def sample_count(loader: Loader) -> int | None:
    """The size of the data set of a validation's `loader`, if that is known without reading it."""
    return None if loader.is_stream else loader.settings().get("samples")


def require_repeatable(name: str, loader: Loader) -> None:
    """Refuse a `loader` that could serve only the first of the validations of the set with this `name`."""
    if is_one_shot(loader.dataset):
        raise _used_up(name)


def _used_up(name: str) -> ResumableError:
    return ResumableError(
        f"The validation set {name!r} must give its samples anew in each validation. Make its __iter__ start again "
        "from the beginning, or give a generator's function in place of the generator.",
        kind="empty_stream",
    )


def steps_in_order(loader: Loader, width: int, gather: Callable[[Any], list[Any]]) -> Iterator[tuple[Batch, int]]:
    """Yield a `loader`'s samples for validation, `width` batches at a time, each time with the size of a batch.

    `gather` shares a value among the ranks, in case each has a sampler of its own.
    """
    if not isinstance(loader.sampler, UsersSampler):
        yield from loader.sampler.in_order().steps(0, 0, width)
        return
    batches = loader.sampler.validation_batches(gather)
    for first in range(0, len(batches), width):
        step = batches[first : first + width]
        yield list(itertools.chain.from_iterable(step)), max(map(len, step))


def indexed_batches(
    loader: Loader, name: str, seed: int, step: int, world: World, sharing: Sharing, before_batch: Callable[[], None]
) -> Batches:
    """Yield this rank's batches of a set that is read by index. They are the same for every seed and validation.

    Args:
        loader: The set.
        name: Its name.
        seed: For the augmentation.
        step: How many the run has finished. A sample is left out of each validation anew.
        world: The ranks, which all call this.
        sharing: What the engine needs.
        before_batch: Is called by all ranks before each batch that all of them have.
    """
    request = BatchRequest(seed, name, 0, 0, 0, [])
    notice_own_data(loader, world)
    if isinstance(loader.sampler, UsersSampler) and loader.sampler.own_data:
        requests = _own_requests(loader.sampler, request, world, sharing.keeps_step)
    elif sharing.equal_shares:
        requests = list(_equal_requests(steps_in_order(loader, world.size, world.gather), request, world))
    else:
        requests = _requests_in_turn(steps_in_order(loader, 1, world.gather), request, world, sharing.lockstep)
    order = Order(loader.sampler.in_order(), 0) if isinstance(loader.sampler, ShardSampler) else None
    batches_on_every_rank = min(world.gather(len(requests)))
    omissions = omissions_in_steps(loader, name, sharing.keeps_step and world.size > 1, occasion=step)
    with contextlib.closing(loader.load(requests, order, omissions)) as batches:
        for number, request in enumerate(requests):
            if number < batches_on_every_rank:
                before_batch()
            yield request, batches.__next__


def _own_requests(sampler: UsersSampler, request: BatchRequest, world: World, lockstep: bool) -> list[BatchRequest]:
    """All batches of a data set that only this rank has."""
    batches = sampler.validation_batches(gather=lambda own: [own])
    steps = itertools.count(world.rank, world.size)
    own = [request._replace(step=next(steps), samples=samples, keying=Keying.PLACE) for samples in batches]
    lacking = max(world.gather(len(own))) - len(own) if lockstep else 0
    return own + [last._replace(counts=False) for last in own[-1:]] * lacking


def _requests_in_turn(
    steps: Iterator[tuple[Batch, int]], request: BatchRequest, world: World, lockstep: bool
) -> list[BatchRequest]:
    every = [request._replace(step=step, samples=samples) for step, (samples, _) in enumerate(steps)]
    own = every[world.rank :: world.size]
    if lockstep and len(own) * world.size < len(every):  # The last round has no batch for this rank.
        own.append(every[-1]._replace(counts=False))
    return own


def _equal_requests(steps: Iterator[tuple[Batch, int]], request: BatchRequest, world: World) -> Iterator[BatchRequest]:
    """This rank's batches, which match those of the other ranks in number and size."""
    for step, (samples, size) in enumerate(steps):
        batches = cut(samples, size, world.size)
        for slot in slots_of(world.rank, world.size, len(batches)):
            yield request._replace(step=step, slot=slot, samples=batches[slot])
        # What cannot be shared equally is run by all ranks, since each must join the collectives, and counted once.
        left_over = samples[len(samples) // world.size * world.size :]
        for slot, rest in enumerate(cut(left_over, size, 1), len(batches)):
            yield request._replace(step=step, slot=slot, samples=rest, counts=world.rank == 0)


class ValidationStreams:
    """Reads the validation sets that are streams, each in the way that its first validation has found.

    Args:
        world: The ranks.

    Attributes:
        workers: By each set's name and class. A resume keeps them, as a stream's batches depend on their number.
    """

    def __init__(self, world: World) -> None:
        self.workers: dict[str, int] = {}
        self._world = world
        self._layouts: dict[str, tuple[Any, StreamLayout]] = {}  # By name, each after its stream.

    def rounds(
        self, loader: Loader, name: str, seed: int, sharing: Sharing, count_ranks: Callable[[bool], int]
    ) -> Batches:
        """Yield this rank's batches of a stream. Every rank calls it.

        Args:
            loader: The set.
            name: Its name.
            seed: For its random numbers.
            sharing: What the engine needs.
            count_ranks: Is called by all ranks before each round. It tells how many have said that they have a batch.
        """
        world = self._world
        key = (seed, name, "stream")
        layout = self._layout_of(loader, name, key, sharing)
        lanes = Lanes(loader.stream()._replace(drop_last=False), layout, key, world.rank, world.size)
        with left_as_it_is(loader.dataset), contextlib.closing(lanes):
            for number in itertools.count(world.rank, world.size):
                reads = lanes.take(world.size if layout.shared_by == "run" else 1, raises=False)
                own = reads[world.rank :][:1] if layout.shared_by == "run" else reads
                ranks_with_batch = count_ranks(bool(own))
                if not ranks_with_batch and number < world.size:
                    raise agreed(_used_up(name))
                if not ranks_with_batch:
                    return
                request = BatchRequest(seed, name, 0, number, 0, [0], keying=Keying.PLACE)
                if sharing.keeps_step and ranks_with_batch < world.size:
                    spare = next(theirs for theirs in world.gather(own) if theirs)
                    request = request._replace(counts=bool(own))
                    own = own or spare
                for read in own:
                    yield request._replace(samples=list(range(read.size))), read.unpack

    def _layout_of(self, loader: Loader, name: str, key: tuple[int | str, ...], sharing: Sharing) -> StreamLayout:
        if name not in self._layouts or self._layouts[name][0] is not loader.dataset:
            world = self._world
            label = f"{name} {type(loader.dataset).__name__}"  # A loop may validate on other data under one name.
            workers = self.workers.get(label)
            layout = survey(loader.stream(), key, world, MicroBatches(world.size), sharing, workers, epoch=None)
            self.workers[label] = layout.workers
            self._layouts[name] = (loader.dataset, layout)
        return self._layouts[name][1]
