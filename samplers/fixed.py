"""Batches of a fixed size."""

from collections.abc import Iterator, Mapping, Sized
from copy import copy
from typing import Any, Self

from .base import Batch, BatchSampler, whole_number
from .keys import derive_key
from .permutation import permuted

# Indices are permuted about this many at a time, which spreads NumPy's cost per call and bounds the memory.
_BLOCK = 4096


class StatefulDistributedSampler(BatchSampler):
    """Batches of `batch_size` indices into `dataset`. Seeking to any position takes constant time and memory."""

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
        return {"batch_size": self.batch_size, "drop_last": self.drop_last}

    @property
    def capacity(self) -> int:
        return self.batch_size

    def with_limits(self, limits: Mapping[str, Any]) -> Self:
        other = copy(self)
        other.batch_size, other.drop_last = limits["batch_size"], limits["drop_last"]
        return other

    def in_order(self) -> Self:
        other = copy(self)
        other.shuffle = other.drop_last = False
        return other

    def largest_batch(self, samples: Batch) -> int:
        return self.batch_size

    def step_count(self, width: int, *, fill: bool = False) -> int:
        whole, rest = divmod(self.num_samples, width * self.batch_size)
        unfillable = fill and rest < width and (self.batch_size == 1 or whole == 0)
        return whole + (rest > 0 and not self.drop_last and not unfillable)

    def steps(
        self, seed: int, epoch: int, width: int, start: int = 0, *, fill: bool = False
    ) -> Iterator[tuple[Batch, int]]:
        size, count = width * self.batch_size, self.step_count(width, fill=fill)

        def offset(step: int) -> int:
            if fill and step == count - 1:
                return min(step * size, self.num_samples - width)
            return min(step * size, self.num_samples)

        key = derive_key(seed, "order", epoch)
        steps_per_block = max(1, _BLOCK // size)
        for first in range(start, count, steps_per_block):
            last = min(first + steps_per_block, count)
            low, high = offset(first), offset(last)
            block = permuted(self.num_samples, key, low, high).tolist() if self.shuffle else list(range(low, high))
            for step in range(first, last):
                yield block[offset(step) - low : offset(step + 1) - low], self.batch_size
