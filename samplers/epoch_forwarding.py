"""Passing `set_epoch` on to the data sets and samplers that have it."""

from typing import Any


def forward_epoch(outer: Any, epoch: int) -> None:
    """Call `set_epoch` on a data set or a sampler, or else on those that it wraps.

    Args:
        outer: Any data set or sampler.
        epoch: The epoch, counted from 0.
    """
    for receiver in epoch_receivers(outer):
        receiver.set_epoch(epoch)


def epoch_receivers(outer: Any) -> list[Any]:
    """Return the objects whose `set_epoch` is called by `forward_epoch`.

    Args:
        outer: Any data set or sampler. If it has a `set_epoch`, it is trusted to pass the call on itself.
    """
    if hasattr(outer, "set_epoch"):
        return [outer]
    return [receiver for inner in _wrapped_by(outer) for receiver in epoch_receivers(inner)]


def _wrapped_by(outer: Any) -> list[Any]:
    from torch.utils import data  # Here, as importing the samplers must not import torch.

    if isinstance(outer, data.ConcatDataset | data.ChainDataset | data.StackDataset):
        return list(outer.datasets.values() if isinstance(outer.datasets, dict) else outer.datasets)
    if isinstance(outer, data.Subset):
        return [outer.dataset]
    if isinstance(outer, data.DataLoader):
        return [outer.dataset, outer.sampler if outer.batch_sampler is None else outer.batch_sampler]
    # By its name, as batch samplers of any class keep it there.
    return [outer.sampler] if hasattr(outer, "sampler") and hasattr(outer, "__iter__") else []
