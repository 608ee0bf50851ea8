"""Passing `set_epoch` on to the data sets that have it."""

from typing import Any


def forward_epoch(dataset: Any, epoch: int, *, unwrap: bool) -> None:
    """Call `set_epoch` on a data set, if it has that method.

    Args:
        dataset: Any data set.
        epoch: The epoch, counted from 0.
        unwrap: Whether to also reach the data sets inside a `Subset` or a `ConcatDataset`.
    """
    for receiver in epoch_receivers(dataset, unwrap=unwrap):
        receiver.set_epoch(epoch)


def epoch_receivers(dataset: Any, *, unwrap: bool) -> list[Any]:
    """Return the data sets whose `set_epoch` is called by `forward_epoch`.

    Args:
        dataset: Any data set.
        unwrap: Whether to look inside a `Subset` or a `ConcatDataset`, which have no `set_epoch` themselves.
    """
    if hasattr(dataset, "set_epoch"):
        return [dataset]
    receivers = []
    if unwrap:
        for inner in _wrapped_by(dataset):
            receivers += epoch_receivers(inner, unwrap=True)
    return receivers


def _wrapped_by(dataset: Any) -> list[Any]:
    from torch.utils.data import ConcatDataset, Subset  # Here, as importing the samplers must not import torch.

    if isinstance(dataset, ConcatDataset):
        return dataset.datasets
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    return []
