"""Sharing out the writing of parameters that every rank holds whole, so that a save uses all their links and disks.

Each parameter is written whole by one rank, with its moving average and its optimizer's state. Rank 0 also writes the
structure around them, in which it leaves a gap for each tensor of another rank. The commit joins the parts.
"""

import heapq
from collections.abc import Mapping
from typing import Any

import torch

from resumable.storage.bundle.pieces import Shard
from resumable.storage.bundle.tensor_file import can_hold

# A rank takes part only for this many values. With fewer, a file of its own would cost more than it saves.
SMALLEST_SHARE = 1 << 20


def count_writers(sizes: Mapping[str, int], ranks: int) -> int:
    """Return how many of the `ranks` it is worth using for parameters of these `sizes`."""
    return max(1, min(ranks, sum(sizes.values()) // SMALLEST_SHARE))


def is_plain(value: Any) -> bool:
    """Whether `value` is a tensor that is stored as it is, and so can be left to another rank."""
    return type(value) is torch.Tensor and can_hold(value)


def choose_writers(sizes: Mapping[str, int], ranks: int) -> dict[str, int]:
    """Give each parameter a rank, so that all have about equally much to write.

    Args:
        sizes: The number of values in each parameter, by name.
        ranks: How many there are.
    """
    loads = [(0, rank) for rank in range(count_writers(sizes, ranks))]
    chosen = {}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        load, rank = loads[0]
        chosen[name] = rank
        heapq.heapreplace(loads, (load + sizes[name], rank))
    return chosen


def own_share(tensors: Mapping[str, Any], writers: Mapping[str, int], rank: int) -> dict[str, Any]:
    """Return what one rank writes of a mapping that all ranks hold.

    Args:
        tensors: The mapping.
        writers: The rank for each key. Rank 0 writes the other keys, and whatever is no plain tensor.
        rank: This rank.
    """
    share = {}
    for key, value in tensors.items():
        writer = writers.get(key, 0) if is_plain(value) else 0
        if writer == rank:
            share[key] = value
        elif rank == 0:
            share[key] = Shard(torch.empty(0, dtype=value.dtype, device="cpu"), 0, tuple(value.shape))
    return share
