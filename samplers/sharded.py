"""Batches from a corpus that is read a few shards at a time.

The shards are dealt into windows once. Each epoch shuffles the windows and the samples within each, lines up all their
batches, and cuts that line into one stream for each micro-batch of a step. So a stream stays in a window until it has
used it up, whatever the shards' sizes and whichever rank runs it.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from .base import Batch, BatchSampler, whole_number
from .dynamic import DistributedDynamicBatchSampler
from .fixed import StatefulDistributedSampler
from .keys import derive_key
from .permutation import permuted


class ShardSampler(BatchSampler):
    """`counts` are the shards' sizes, and samples are numbered through them. `lengths(shard)` gives one shard's."""

    def __init__(
        self,
        counts: Sequence[int],
        batch_size: int | None = None,
        *,
        max_tokens: int | None = None,
        lengths: Callable[[int], ArrayLike] | None = None,
        window: int = 4,
        shuffle: bool = True,
        seed: int | None = None,
    ) -> None:
        if (max_tokens and not lengths) or not (batch_size or max_tokens):
            raise ValueError("Give batch_size, or max_tokens and a way to know the samples' lengths.")
        self.counts, self.offsets = list(counts), np.cumsum([0, *counts])
        super().__init__(int(self.offsets[-1]), shuffle, seed, 1, 0)
        self.batch_size, self.max_tokens, self._lengths = batch_size, max_tokens, lengths
        self.window = whole_number("window", window, 1)
        order = (
            permuted(len(counts), derive_key(seed or 0, "windows"), 0, len(counts)) if shuffle else range(len(counts))
        )
        shards = [int(shard) for shard in order if counts[shard]]
        self._windows = [sorted(shards[first : first + window]) for first in range(0, len(shards), window)]
        self.window_of = {shard: number for number, members in enumerate(self._windows) for shard in members}
        checksum, self._batch_counts = xxhash.xxh3_64(self.offsets.data), []
        for number in range(len(self._windows)):
            sampler = self._within(number)
            checksum.update(repr(sampler.settings().get("lengths")).encode())
            self._batch_counts.append(sampler.step_count(1))
        self._fingerprint = checksum.hexdigest()

    @property
    def limits(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size, "max_tokens": self.max_tokens, "window": self.window}

    @property
    def capacity(self) -> int:
        return self.max_tokens or self.batch_size or 0

    def with_limits(self, limits: Mapping[str, Any]) -> Self:
        return type(self)(self.counts, lengths=self._lengths, shuffle=self.shuffle, seed=self.seed, **limits)

    def in_order(self) -> Self:
        return type(self)(self.counts, lengths=self._lengths, shuffle=False, **self.limits) if self.shuffle else self

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "lengths": self._fingerprint}

    def shard_of(self, index: int) -> tuple[int, int]:
        """A sample's shard, and its place there."""
        shard = int(self.offsets.searchsorted(index, side="right")) - 1
        return shard, index - int(self.offsets[shard])

    def largest_batch(self, samples: Batch) -> int:
        if not (self.max_tokens and self._lengths):
            return self.batch_size or 1
        places = list(map(self.shard_of, samples))
        lengths = {shard: np.asarray(self._lengths(shard)) for shard in {shard for shard, _ in places}}
        longest = max(1, *(int(lengths[shard][place]) for shard, place in places))
        return min(self.max_tokens // longest, self.batch_size or self.num_samples)

    def step_count(self, width: int, *, fill: bool = False) -> int:
        return -(-sum(self._batch_counts) // width)

    def steps(
        self, seed: int, epoch: int, width: int, start: int = 0, *, fill: bool = False
    ) -> Iterator[tuple[Batch, int]]:
        for batches in self.streams(seed, epoch, width, start):
            yield [index for batch in batches for index in batch], min(map(len, batches))

    def streams(self, seed: int, epoch: int, width: int, start: int = 0) -> Iterator[list[Batch]]:
        """Each step from `start` on, as one batch from each stream."""
        count = len(self._windows)
        order = permuted(count, derive_key(seed, "order", epoch), 0, count).tolist() if self.shuffle else range(count)
        ends = np.cumsum([self._batch_counts[number] for number in order])
        size, extra = divmod(int(ends[-1]), width)

        def stream(first: int) -> Iterator[Batch]:
            for place in range(int(ends.searchsorted(first, side="right")), count):
                number = order[place]
                indices = np.concatenate([np.arange(*self.offsets[s : s + 2]) for s in self._windows[number]])
                skipped = max(0, first - int(ends[place]) + self._batch_counts[number])
                for batch, _ in self._within(number).steps(derive_key(seed, "window", number), epoch, 1, skipped):
                    yield indices[batch].tolist()

        lines = [stream(slot * size + min(slot, extra) + start) for slot in range(width)]
        for step in range(start, self.step_count(width)):
            yield [next(line) for line in itertools.islice(lines, width if step < size else extra)]

    def _within(self, number: int) -> BatchSampler:
        shards = self._windows[number]
        if self.max_tokens and self._lengths:
            lengths = np.concatenate([self._lengths(shard) for shard in shards])
            return DistributedDynamicBatchSampler(
                lengths, self.max_tokens, max_batch_size=self.batch_size, shuffle=self.shuffle
            )
        samples = range(sum(self.counts[shard] for shard in shards))
        return StatefulDistributedSampler(samples, self.batch_size or 0, shuffle=self.shuffle)
