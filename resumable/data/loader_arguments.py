"""Checking the arguments of `rs.Loader`, and turning them into a sampler and options for torch's `DataLoader`."""

import functools
import multiprocessing
from typing import Any

from torch.utils.data import IterableDataset

from resumable.data.shards.corpus import Shards
from resumable.distributed import signals
from resumable.errors import ResumableError
from resumable.samplers import BatchSampler, ShardSampler, StatefulDistributedSampler, epoch_receivers, whole_number

_ORDER_OPTIONS = {"shuffle", "drop_last", "batch_sampler", "generator", "in_order"}
_WORKER_OPTIONS = {"persistent_workers", "prefetch_factor", "multiprocessing_context", "timeout"}


def choose_sampler(dataset: Any, sampler: BatchSampler | None, batch_size: int | None) -> BatchSampler:
    """Return the sampler that was given, or make one for the batch size.

    Args:
        dataset: A data set that is read by index, or an `rs.Shards`.
        sampler: The loader's `sampler` argument.
        batch_size: The loader's `batch_size` argument.

    Raises:
        ResumableError: If both or neither are given, or if the sampler does not fit the data set.
    """
    if sampler is None and batch_size is not None:
        if isinstance(dataset, Shards):
            return dataset.sampler(batch_size)
        return StatefulDistributedSampler(dataset, batch_size)
    if not isinstance(sampler, BatchSampler) or batch_size is not None:
        given = "no sampler" if sampler is None else f"a {type(sampler).__name__}"
        raise ResumableError(
            f"Loader needs either batch_size= or a sampler from `samplers`, but got batch_size={batch_size} and "
            f"{given}. Write rs.Loader(dataset, batch_size=32), or give only a StatefulDistributedSampler or a "
            "DistributedDynamicBatchSampler.",
            kind="needs_sampler",
        )
    if isinstance(dataset, Shards) and not isinstance(sampler, ShardSampler):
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
    return sampler


def check_stream(dataset: Any, sampler: BatchSampler | None, batch_size: int | None) -> None:
    """Refuse an `IterableDataset` that cannot be resumed, and arguments that do not suit one.

    Args:
        dataset: The `IterableDataset`.
        sampler: The loader's `sampler` argument, which must be None.
        batch_size: The loader's `batch_size` argument, which must be given.
    """
    if not (hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")):
        raise ResumableError(
            f"The IterableDataset {type(dataset).__name__} has no position to resume from. "
            "Give it state_dict and load_state_dict, or use rs.Shards.",
            kind="stream_without_state",
        )
    if sampler is not None:
        raise ResumableError(
            f"An IterableDataset decides its own order, but Loader also got a {type(sampler).__name__}. "
            "Remove the sampler, and give only batch_size=.",
            kind="stream_with_sampler",
        )
    whole_number("batch_size", batch_size, 1)


def usable_options(dataset: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Return the options for the `DataLoader`, without those that do not apply.

    Args:
        dataset: The loader's data set.
        options: The loader's other keyword arguments.

    Raises:
        ResumableError: If an option would change the order of the samples.
    """
    refused = sorted(options.keys() & _ORDER_OPTIONS)
    if refused:
        raise ResumableError(
            f"Loader takes no {refused[0]}=, as the sampler alone decides the order. Remove it. To choose the order, "
            "give a sampler such as StatefulDistributedSampler(dataset, 32, shuffle=False, drop_last=True).",
            kind="order_option",
        )
    dropped: set[str] = set()
    if not options.get("num_workers"):
        dropped |= _WORKER_OPTIONS  # The number of workers is free to change, also to none.
    if isinstance(dataset, IterableDataset) or epoch_receivers(dataset, unwrap=True):
        dropped.add("persistent_workers")  # They would keep the first epoch's copy of the data set.
    return {name: value for name, value in options.items() if name not in dropped}


def shield_workers(options: dict[str, Any]) -> str | None:
    """Change a `DataLoader`'s options so that its workers ignore signals and live as long as their rank.

    Args:
        options: The options, which are changed in place.

    Returns:
        The workers' start method, such as "fork". None if there are no workers, or they cannot be shielded here.
    """
    if not options.get("num_workers") or not signals.CAN_SHIELD_WORKERS:
        return None
    options["worker_init_fn"] = functools.partial(signals.shield_worker, options.get("worker_init_fn"))
    # Not a fork server, which newer Pythons prefer: a signal to the job would end it, and its workers with it.
    context = options.get("multiprocessing_context") or multiprocessing.get_start_method(allow_none=True) or "fork"
    options["multiprocessing_context"] = context
    return context if isinstance(context, str) else context.get_start_method()
