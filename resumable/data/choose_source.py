"""Choosing the `BatchSource` that suits a loader."""

from resumable.data.indexed_source import IndexedSource
from resumable.data.loader import Loader
from resumable.data.own_data import notice_own_data
from resumable.data.sampler_source import SamplerSource
from resumable.data.source import BatchSource, Training
from resumable.data.step_plan import StepPlan
from resumable.data.streams.source import StreamSource
from resumable.data.users_sampler import UsersSampler


def choose_source(loader: Loader, training: Training) -> BatchSource:
    """Return the source of the steps that a `loader` gives to some `training`. Every rank calls it."""
    if loader.is_stream:
        return StreamSource(loader, training)
    notice_own_data(loader, training.world)
    if isinstance(loader.sampler, UsersSampler):
        return SamplerSource(loader, training)
    equal_shares = training.world.size if training.sharing.equal_shares else 1
    return IndexedSource(
        loader, StepPlan(loader.sampler, training.seeds, training.micro_batches, equal_shares), training
    )
