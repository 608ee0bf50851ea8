"""Choosing the `BatchSource` that suits a loader."""

from collections.abc import Mapping
from typing import Any

from resumable.data.indexed_source import IndexedSource
from resumable.data.loader import Loader
from resumable.data.sampler_source import SamplerSource
from resumable.data.source import BatchSource, Sharing
from resumable.data.step_plan import StepPlan
from resumable.data.step_sizes import MicroBatches
from resumable.data.streams.source import StreamSource
from resumable.data.users_sampler import UsersSampler
from resumable.distributed.process_group import World
from resumable.distributed.seeding import Seeds


def choose_source(
    loader: Loader, world: World, seeds: Seeds, micro_batches: MicroBatches, sharing: Sharing, past: Mapping[str, Any]
) -> BatchSource:
    """Return the source of a run's training steps. Every rank calls it.

    Args:
        loader: The training data.
        world: The ranks.
        seeds: For the order and the augmentation.
        micro_batches: In each step, over all ranks.
        sharing: What the engine needs.
        past: The description of the run that this start goes on from. It is empty at the first start.
    """
    if loader.is_stream:
        return StreamSource(loader, world, seeds, micro_batches, sharing, past)
    if isinstance(loader.sampler, UsersSampler):
        return SamplerSource(loader, world, seeds, micro_batches, sharing, is_new=not past)
    plan = StepPlan(loader.sampler, seeds, micro_batches, world.size if sharing.equal_shares else 1)
    return IndexedSource(loader, plan, world, seeds, micro_batches, sharing)
