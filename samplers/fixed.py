"""Batches of a fixed size."""

import itertools
from collections.abc import Iterator, Mapping, Sized
from copy import copy
from typing import Any, Self

from .base import Batch, BatchSampler, whole_number
from .keys import derive_key
from .permutation import permuted

# Indices are permuted about this many at a time, which spreads NumPy's cost per call and bounds the memory.
_BLOCK = 4096


class StatefulDistributedSampler(BatchSampler):
    """Replaces `DistributedSampler` and `batch_size=`, and can go on from the middle of an epoch.

    No sample is repeated to fill a batch. Seeking to any position takes constant time and memory.

    Args:
        dataset: The data set. Only its length is used.
        batch_size: The samples in one batch on one rank.
        shuffle: Whether each epoch has a new random order.
        seed: The seed of the order. By default it is the run's seed, or 0 outside a run.
        drop_last: Whether to leave out an epoch's last step if its batches are not full.
        num_replicas: The number of ranks, for a plain `DataLoader`. By default it comes from the process group.
        rank: This process's rank, for a plain `DataLoader`. By default it comes from the process group.

    Example:
        >>> from samplers import StatefulDistributedSampler
        >>> sampler = StatefulDistributedSampler(range(5), 2, shuffle=False)
        >>> next(iter(sampler))
        [0, 1]
        >>> resumed = StatefulDistributedSampler(range(5), 2, shuffle=False)
        >>> resumed.load_state_dict(sampler.state_dict())
        >>> list(resumed)
        [[2, 3], [4]]
    """

    def __init__(
        self,
        dataset: Sized,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int | None = None,
        drop_last: bool = False,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.drop_last = bool(drop_last)
        super().__init__(len(dataset), shuffle, seed, num_replicas, rank)

    @property
    def limits(self) -> dict[str, Any]:
        """The arguments `batch_size` and `drop_last`."""
        return {"batch_size": self.batch_size, "drop_last": self.drop_last}

    @property
    def capacity(self) -> int:
        """The samples that one batch may hold."""
        return self.batch_size

    def with_limits(self, limits: Mapping[str, Any]) -> Self:
        """Return a copy with the `batch_size` and `drop_last` in `limits`."""
        other = copy(self)
        other.batch_size = limits["batch_size"]
        other.drop_last = limits["drop_last"]
        return other

    def in_order(self) -> Self:
        """Return a copy that gives every sample, unshuffled."""
        other = copy(self)
        other.shuffle = False
        other.drop_last = False
        return other

    def largest_batch(self, samples: Batch) -> int:
        """Return the batch size, whatever the `samples` are."""
        return self.batch_size

    def step_count(self, width: int, *, fill: bool = False) -> int:
        """Return the number of steps in an epoch. `BatchSampler.steps` describes `width` and `fill`."""
        full_steps, rest = divmod(self.num_samples, width * self.batch_size)
        if rest == 0 or self.drop_last:
            return full_steps
        can_borrow = self.batch_size > 1 and full_steps > 0
        if fill and rest < width and not can_borrow:
            return full_steps
        return full_steps + 1

    def steps(
        self, seed: int, epoch: int, width: int, start: int = 0, *, fill: bool = False
    ) -> Iterator[tuple[Batch, int]]:
        """Yield each step's samples, and the batch size. `BatchSampler.steps` describes the arguments."""
        step_size = width * self.batch_size
        step_count = self.step_count(width, fill=fill)

        def offset(step: int) -> int:
            """Return where a step starts in the epoch's order."""
            if fill and step == step_count - 1:
                return min(step * step_size, self.num_samples - width)  # It may borrow from the step before.
            return min(step * step_size, self.num_samples)

        key = derive_key(seed, "order", epoch)
        steps_per_block = max(1, _BLOCK // step_size)
        # After a seek, the first step is a block by itself, so that it need not wait for the others.
        second_block = start + (1 if start else steps_per_block)
        first_steps = range(second_block, step_count, steps_per_block)
        bounds = itertools.chain([start], first_steps, [step_count]) if start < step_count else ()
        for first_step, end_step in itertools.pairwise(bounds):
            block_start = offset(first_step)
            block_end = offset(end_step)
            if self.shuffle:
                block = permuted(self.num_samples, key, block_start, block_end).tolist()
            else:
                block = list(range(block_start, block_end))
            for step in range(first_step, end_step):
                yield block[offset(step) - block_start : offset(step + 1) - block_start], self.batch_size
