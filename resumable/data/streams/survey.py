"""Finding out how a stream must be read, from how it begins in each lane.

The beginnings are read in child processes, so the stream is left as it is. All of them get the same random numbers, so
two lanes begin alike exactly if the stream does not tell them apart.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch

from resumable.data.fingerprint import fingerprint, steady_part
from resumable.data.forked_call import call_in_fork, call_in_forks
from resumable.data.own_attributes import left_as_it_is
from resumable.data.source import Sharing, differs_by_rank
from resumable.data.step_sizes import MicroBatches
from resumable.data.streams import libraries
from resumable.data.streams.lanes import Lanes
from resumable.data.streams.records import Key, Stream, StreamLayout
from resumable.data.workers import AlreadyBatched
from resumable.distributed.process_group import World
from resumable.distributed.seeding import preserved
from resumable.errors import ResumableError
from resumable.samplers import epoch_receivers, forward_epoch

_SAMPLES_COMPARED = 16
_BATCHES_COMPARED = 2  # Of a stream whose items are batches.


def survey(
    stream: Stream,
    key: Key,
    world: World,
    micro_batches: MicroBatches,
    sharing: Sharing,
    workers: int | None,
    epoch: int | None,
) -> StreamLayout:
    """Decide how to read a stream. Every rank calls it.

    Args:
        stream: The stream.
        key: For its first epoch.
        world: The ranks.
        micro_batches: In each step, over all ranks.
        sharing: What the engine needs.
        workers: Their number, if an earlier start has settled it.
        epoch: What to tell the stream's `set_epoch`, if anything.

    Raises:
        ResumableError: If the stream cannot be repeated, or its own sharing does not suit the run.
    """
    is_batched = isinstance(stream.collate, AlreadyBatched)
    reads = _BATCHES_COMPARED if is_batched else math.ceil(_SAMPLES_COMPARED / stream.batch_size)
    asked_for = max(world.gather(stream.options.workers))
    layout = StreamLayout(
        asked_for if workers is None else workers, "run", reads, ignores_ranks=sharing.is_rank_independent
    )
    layout = layout._replace(inner_workers=[each.num_workers for each in libraries.inner_loaders(stream.dataset)])
    findings = world.each(functools.partial(_beginnings, stream, layout, key, world, epoch))
    if all(len(lanes) > 1 and lanes[0] == lanes[1] for lanes in findings):
        layout = layout._replace(workers=1)  # More would only read the same samples again.

    if differs_by_rank("stream", [lanes[0] for lanes in findings], micro_batches, sharing):
        return layout._replace(shared_by="stream", draws_in_common=not libraries.is_known(stream.dataset))
    may_split = world.size > 1 and not sharing.is_rank_independent
    is_even = all(count % world.size == 0 for count in micro_batches.counts)
    if may_split and is_even and libraries.can_split(stream.dataset, world.size, layout.workers):
        return layout._replace(shared_by="files")
    return layout


def with_memory(stream: Stream, layout: StreamLayout, key: Key, world: World) -> StreamLayout:
    """Add to a training stream's `layout` how one epoch affects the next. Every rank of the `world` calls it.

    `stream` and `key` are as for `survey`.
    """
    if layout.workers:  # Each epoch's workers get a new copy of the stream.
        is_told_epochs = bool(epoch_receivers(stream.dataset))
        return layout._replace(is_persistent=stream.options.asks_to_persist and not is_told_epochs)
    if hasattr(stream.dataset, "state_dict") or libraries.is_known(stream.dataset) or is_one_shot(stream.dataset):
        return layout

    def begins_otherwise() -> bool:
        lanes = Lanes(stream._replace(drop_last=False), layout, key, world.rank, world.size)
        forward_epoch(stream.dataset, 0)
        with left_as_it_is(stream.dataset):
            first = lanes.first_batches(0, layout.common_reads)
        return list(map(_roughly, first)) != list(map(_roughly, lanes.first_batches(0, layout.common_reads)))

    return layout._replace(has_hidden_state=any(world.gather(call_in_fork(begins_otherwise))))


def is_one_shot(dataset: Any) -> bool:
    """Whether a `dataset` is a generator or the like, which has only one epoch."""
    return isinstance(dataset, Iterator) and type(dataset).__module__ in ("builtins", "itertools")


def _beginnings(stream: Stream, layout: StreamLayout, key: Key, world: World, epoch: int | None) -> list[Any]:
    """How the first lane begins on this rank, and the second if there is one."""
    libraries.require_seeds(stream.dataset)
    libraries.require_idle_workers(stream.dataset)
    lanes = Lanes(stream._replace(drop_last=False), layout, key, world.rank, world.size)

    def begin(lane: int) -> list[Any]:
        if epoch is not None:
            forward_epoch(stream.dataset, epoch)
        return lanes.first_batches(lane, layout.common_reads)

    tried = [0, 0, 1] if layout.workers > 1 else [0, 0]
    first, again, *second = call_in_forks([functools.partial(begin, lane) for lane in tried])
    if any(batches is None or None in batches for batches in (first, again, *second)):
        if world.size == 1 and not second:  # Nothing is shared, and an error can wait for its step.
            return [[]]
        return _beginnings_here(stream, layout, lanes, epoch)
    if first == again:
        return [first, *second]
    if len(first) != len(again) or None in map(steady_part, first, again):
        raise ResumableError(
            f"The stream {type(stream.dataset).__name__} began in two ways under the same seed, so no resume could "
            "repeat it. It must draw from random, np.random or torch, or from a generator that it holds. In place of "
            "np.random.default_rng(), write np.random.default_rng(random.getrandbits(64)). It must not draw in other "
            "threads, or take its order from them.",
            kind="unrepeatable_stream",
        )
    # Something beside the data, such as the time that loading took, is new in every batch.
    return [list(map(_without_unsteady_parts, batches, first, again)) for batches in (first, *second)]


def _beginnings_here(stream: Stream, layout: StreamLayout, lanes: Lanes, epoch: int | None) -> list[Any]:
    """For a stream that is slow to start, or that uses an accelerator. If it has an error, that shows now."""
    if is_one_shot(stream.dataset) and not layout.workers:
        raise ResumableError(
            "The stream is an iterator that cannot be read in a child process, so there is no telling whether it gives "
            "each rank other samples. Give an object with __iter__, or a generator's function, in its place.",
            kind="ranks_share_samples",
        )
    with preserved(torch.device("cpu")), left_as_it_is(stream.dataset), contextlib.closing(lanes):
        if epoch is not None:
            forward_epoch(stream.dataset, epoch)
        reads = lanes.take(layout.common_reads * len(lanes.places))
        by_lane = [[read for read in reads if read.lane == lane] for lane in range(len(lanes.places))]
        # These batches are thrown away, so even a lazy one may be read here.
        return [
            [None if read.failure else fingerprint(read.loaded.batch) for read in own[: layout.common_reads]]
            for own in by_lane[:2]
        ]


def _without_unsteady_parts(batch: Any, first: Any, again: Any) -> list[Any]:
    """Reduce a fingerprint to the parts that can be compared between lanes and ranks.

    Args:
        batch: The fingerprint to reduce.
        first: That of the first lane's batch at the same place.
        again: That of a second load of `first`. A part in which the two differ, such as a time, is left out.
    """
    parts = zip(_extra_parts(batch), _extra_parts(first), _extra_parts(again), strict=False)
    return [*_roughly(batch), *(own for own, one, other in parts if one == other)]


def _extra_parts(batch: Any) -> list[Any]:
    extra = batch.get("extra")
    return [extra["exact"], *extra["floats"]] if extra else []


def _roughly(batch: Any) -> list[Any]:
    return [batch["exact"], [f"{number:.3g}" for sums in batch["floats"] for number in sums]]
