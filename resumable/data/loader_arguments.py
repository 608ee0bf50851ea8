"""Checking the arguments of `rs.Loader` that decide the batches, and turning them into a sampler."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch.utils import data as torch_data

from resumable.data.packing.packed import Packed, PackedShards
from resumable.data.packing.rows import collate_rows
from resumable.data.shards.mixture import ShardMixture
from resumable.data.shards.sharded_data import ShardedData
from resumable.data.users_sampler import UsersSampler
from resumable.data.workers import AlreadyBatched
from resumable.errors import ResumableError
from resumable.objects.ownership import package_of
from resumable.samplers import BatchSampler, Mixture, ShardSampler, StatefulDistributedSampler, whole_number


class _NotGiven:
    def __repr__(self) -> str:
        return "..."


NOT_GIVEN: Any = _NotGiven()  # As None means for `batch_size` what it means in torch.


class Batching(NamedTuple):
    """The arguments of `rs.Loader` by these names."""

    sampler: Any
    batch_size: int | None
    shuffle: bool | None
    drop_last: bool
    batch_sampler: Any

    @property
    def sampler_of_batches(self) -> Any:
        """The sampler that gives whole batches, if there is one."""
        has_size = self.batch_size not in (None, NOT_GIVEN)
        return self.sampler if isinstance(self.sampler, BatchSampler) and not has_size else self.batch_sampler


def is_stream(dataset: Any) -> bool:
    """Whether a `dataset` is read from its beginning, and not by index."""
    if isinstance(dataset, torch_data.IterableDataset):
        return True
    is_iterable = isinstance(dataset, Iterable) and not hasattr(dataset, "__getitem__")
    return is_iterable or inspect.isgeneratorfunction(dataset)


def choose_collate(dataset: Any, batching: Batching, given: Callable[[Any], Any] | None) -> Callable[[list[Any]], Any]:
    """Return the collate function for a `dataset` and its `batching`, where the user may have `given` one."""
    if batching.batch_size is None and batching.sampler_of_batches is None:
        return AlreadyBatched(given or torch_data.default_convert)
    if given in (None, torch_data.default_collate) and _is_packed(dataset):
        return collate_rows
    return given or torch_data.default_collate


def choose_sampler(dataset: Any, batching: Batching) -> BatchSampler | UsersSampler:
    """Return the sampler for a `dataset` that is read by index, from the `batching` that the user has asked for.

    Raises:
        ResumableError: If the arguments contradict each other, or the sampler does not fit the data set.
    """
    _refuse_contradictions(batching)
    batches = batching.sampler_of_batches
    if isinstance(batches, BatchSampler) and type(batches).__iter__ is BatchSampler.__iter__:
        _require_fit(dataset, batches)
        return batches
    if isinstance(batches, torch_data.BatchSampler) and package_of(type(batches)) in ("torch", "torchdata"):
        return choose_sampler(dataset, Batching(batches.sampler, batches.batch_size, None, batches.drop_last, None))
    if batches is not None:
        return UsersSampler(_repeatable(batches), dataset, batch_size=None, drop_last=False)

    sampler = batching.sampler
    batch_size = 1 if batching.batch_size is None else whole_number("batch_size", batching.batch_size, 1)
    if sampler is not None and not _is_plain_order(sampler, dataset):
        return UsersSampler(_repeatable(sampler), dataset, batch_size, batching.drop_last)
    # Ours do the same as those two of torch's, and can seek.
    shuffle = batching.shuffle is not False if sampler is None else type(sampler) is torch_data.RandomSampler
    if isinstance(dataset, ShardedData):
        return dataset.sampler(batch_size, shuffle=shuffle, drop_last=batching.drop_last)
    return StatefulDistributedSampler(dataset, batch_size, shuffle=shuffle, drop_last=batching.drop_last)


def check_stream(batching: Batching) -> None:
    """Refuse a `batching` that does not suit a stream."""
    if batching.sampler is not None or batching.batch_sampler is not None or batching.shuffle:
        raise ResumableError(
            "A stream decides its own order, so its Loader takes neither a sampler nor shuffle=True. "
            "Give only batch_size=, and shuffle inside the stream.",
            kind="stream_with_sampler",
        )
    _refuse_contradictions(batching)
    if batching.batch_size is not None:
        whole_number("batch_size", batching.batch_size, 1)


def _refuse_contradictions(batching: Batching) -> None:
    has_size = batching.batch_size not in (None, NOT_GIVEN)
    if batching.sampler_of_batches is None and batching.batch_size is NOT_GIVEN:
        raise ResumableError(
            "Loader does not know how large a batch is. Write rs.Loader(dataset, batch_size=32), or give a "
            "batch_sampler. If each item is a whole batch already, write batch_size=None.",
            kind="needs_sampler",
        )
    given = {
        "sampler": batching.sampler is not None,
        "batch_sampler": batching.batch_sampler is not None,
        "batch_size": has_size and (batching.batch_sampler is not None or isinstance(batching.sampler, BatchSampler)),
        "shuffle": bool(batching.shuffle),
        "drop_last": batching.drop_last and batching.sampler_of_batches is not None,
    }
    first, *others = [name for name, is_given in given.items() if is_given] or [""]
    if others:
        raise ResumableError(
            f"Loader got both {first}= and {others[0]}=, but this {first} decides that itself. Remove {others[0]}=.",
            kind="order_option",
        )


def _require_fit(dataset: Any, sampler: BatchSampler) -> None:
    if isinstance(dataset, ShardedData) and not isinstance(sampler, ShardSampler):
        raise ResumableError(
            f"Shards are read a few at a time, so they need their own sampler, but got a {type(sampler).__name__}. "
            "Write rs.Loader(shards, shards.sampler(...)).",
            kind="shards_need_sampler",
        )
    if hasattr(dataset, "__len__") and len(dataset) != sampler.num_samples:
        raise ResumableError(
            f"The data set has {len(dataset)} samples, but its sampler has {sampler.num_samples}. "
            "Build the sampler from this data set, or from one length for each of its samples.",
            kind="sampler_size",
        )


def _repeatable(sampler: Any) -> Any:
    """A generator would give only one epoch, and a resume could not run it again."""
    if isinstance(sampler, Iterable) and not inspect.isgenerator(sampler):
        return sampler
    raise ResumableError(
        f"A sampler must give its indices anew in each epoch, but got a {type(sampler).__name__}. "
        "Give a list, or an object with __iter__. For a batch size, write batch_size=.",
        kind="needs_sampler",
    )


def _is_plain_order(sampler: Any, dataset: Any) -> bool:
    """Whether it gives each sample of the data set once, in order or shuffled."""
    if type(sampler) not in (torch_data.SequentialSampler, torch_data.RandomSampler):
        return False
    if getattr(sampler, "replacement", False) or not hasattr(dataset, "__len__"):
        return False
    return getattr(sampler, "num_samples", len(dataset)) == len(sampler.data_source) == len(dataset)


def _is_packed(dataset: Any) -> bool:
    if isinstance(dataset, ShardMixture):
        return all(map(_is_packed, dataset.corpora))
    if isinstance(dataset, Mixture | torch_data.ConcatDataset):
        return all(map(_is_packed, dataset.datasets))
    if isinstance(dataset, torch_data.Subset):
        return _is_packed(dataset.dataset)
    return isinstance(dataset, Packed | PackedShards)
