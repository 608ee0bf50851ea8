"""Noticing that each rank has put a data set of its own into its `DataLoader`, which must then not be shared again."""

import functools
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from resumable.data.fingerprint import fingerprint, same
from resumable.data.forked_call import call_in_forks
from resumable.data.loader import Loader
from resumable.data.users_sampler import UsersSampler
from resumable.data.workers import BatchRequest
from resumable.distributed.process_group import World
from resumable.samplers import StatefulDistributedSampler


def notice_own_data(loader: Loader, world: World) -> None:
    """If the ranks of the `world` have different data sets, make a `loader` go through all of this rank's.

    Every rank calls it. An `rs.Loader` is left as it is, as it asks for the whole data set on every rank.
    """
    if world.size == 1 or not loader.may_have_own_data:
        return
    loader.may_have_own_data = False  # Once is enough.
    sampler = loader.sampler
    is_plain = type(sampler) is StatefulDistributedSampler
    is_unshared = is_plain or (
        isinstance(sampler, UsersSampler) and not isinstance(sampler.sampler, DistributedSampler)
    )
    if not is_unshared or not hasattr(loader.dataset, "__len__"):
        return
    first, again = call_in_forks([functools.partial(_fingerprint_of_some, loader)] * 2)
    sizes, prints = zip(*world.gather((len(loader.dataset), first if first == again else None)), strict=True)
    if len(set(sizes)) == 1 and (None in prints or all(same(prints[0], other) for other in prints)):
        return
    if is_plain:
        order = RandomSampler(loader.dataset) if sampler.shuffle else SequentialSampler(loader.dataset)
        loader.sampler = UsersSampler(order, loader.dataset, sampler.batch_size, sampler.drop_last)
    loader.sampler.own_data = (world.rank, list(sizes))


def _fingerprint_of_some(loader: Loader) -> Any:
    size = len(loader.dataset)
    batches = [loader.load_in_child(BatchRequest(0, "train", 0, 0, 0, [index])) for index in (0, size // 2, size - 1)]
    # Beside its tensors, a sample may have a path that differs from one machine to the next.
    tensors = [leaf for leaf in tree_leaves(batches) if isinstance(leaf, torch.Tensor | np.ndarray)]
    return fingerprint(tensors or batches)
