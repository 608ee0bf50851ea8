"""Making a loader's worker look, to the user's code, like one of a plain `DataLoader`."""

import contextlib
import os
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data._utils import worker as torchs_worker

from resumable.samplers import derive_key


def first_worker_seed(*position: int | str, rank: int | None = None) -> int:
    """The seed of worker 0 for a `position`, on this or another `rank`. NumPy takes it too, as it has 31 bits."""
    if rank is None:
        rank = dist.get_rank() if dist.is_initialized() else 0
    return derive_key(*position, "workers", rank) >> 33


def start_worker(dataset: Any, worker: int, workers: int, first_seed: int, then: Callable[[int], None] | None) -> None:
    """In a child process, become one of a loader's workers, as `get_worker_info()` then shows.

    Args:
        dataset: The user's.
        worker: The worker's number.
        workers: How many there are.
        first_seed: The seed of worker 0.
        then: The user's `worker_init_fn`, which is called afterwards.
    """
    seed = first_seed + worker  # As in torch, where `seed - id` is what a rank's workers share.
    torchs_worker._worker_info = torchs_worker.WorkerInfo(id=worker, num_workers=workers, seed=seed, dataset=dataset)
    _give_way_to_training()
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    if then:
        then(worker)


def _give_way_to_training() -> None:
    """Linux runs a worker that is woken on the core that woke it, where the step must then wait. This stops that."""
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
