"""Making a loader's worker look, to the user's code, like one of a plain `DataLoader`."""

import contextlib
import dataclasses
import os
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data._utils import worker as torchs_worker

from resumable.data.small_tensors import send_small_tensors_by_value
from resumable.samplers import derive_key


def first_worker_seed(*position: int | str, rank: int | None = None) -> int:
    """The seed of worker 0 for a `position`, on this or another `rank`. NumPy takes it too, as it has 31 bits."""
    if rank is None:
        rank = dist.get_rank() if dist.is_initialized() else 0
    return derive_key(*position, "workers", rank) >> 33


def start_worker(then: Callable[[int], None] | None, worker: int) -> None:
    """Let `get_worker_info()` show the user's data set and a seed of this worker's own.

    Args:
        then: The user's `worker_init_fn`, which is called afterwards.
        worker: The worker's number.
    """
    info = torchs_worker.get_worker_info()
    assert info
    wrapper: Any = info.dataset
    # torch always asks its worker 0 first, but after a resume it may be another's turn to read a stream.
    worker = (worker + wrapper.first_worker) % info.num_workers
    seed = wrapper.first_worker_seed + worker  # As in torch, where `seed - id` is what a rank's workers share.
    torchs_worker._worker_info = dataclasses.replace(info, id=worker, seed=seed, dataset=wrapper.dataset)
    send_small_tensors_by_value()
    _give_way_to_training()
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    if then:
        then(worker)


def pose_as_worker(wrapper: Any, worker: int, workers: int, then: Callable[[int], None] | None) -> None:
    """In a forked child, become one of a loader's workers.

    Args:
        wrapper: What torch would have for the loader's data set.
        worker: The number that the user's code is to see.
        workers: How many there are.
        then: The user's `worker_init_fn`.
    """
    torchs_worker._worker_info = torchs_worker.WorkerInfo(id=worker, num_workers=workers, seed=0, dataset=wrapper)
    start_worker(then, worker - wrapper.first_worker)


def _give_way_to_training() -> None:
    """Linux runs a worker that is woken on the core that woke it, where the step must then wait. This stops that."""
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
