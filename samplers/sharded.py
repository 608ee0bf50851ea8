"""Batches from a corpus that is read a few shards at a time.

The shards are divided once into fixed groups, called windows. Each epoch shuffles the windows and the samples within
each, and lines up all their batches. That line is cut into one stream for each micro-batch of a step. So a stream stays
in a window until it has used it up, whatever the shards' sizes and whichever rank runs it.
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
from .keys import Indices, derive_key
from .permutation import permuted


class ShardSampler(BatchSampler):
    """The sampler for a corpus in shards. `rs.Shards.sampler` makes one with the right counts and lengths.

    To limit memory, shuffling works on groups of shards. With `window=4`, each epoch visits fixed groups of four in a
    new order, and shuffles the samples inside each. A larger window mixes better and uses more memory.

    Args:
        counts: The number of samples in each shard. Samples are numbered through the shards, in this order.
        batch_size: The samples in one batch. With `max_tokens`, it is the most that one may hold.
        max_tokens: The most that one batch may hold, padding included. Batches then have samples of similar lengths.
        lengths: A function from a shard's number to the lengths of its samples. `max_tokens` needs it.
        window: How many shards are shuffled together.
        shuffle: Whether each epoch has a new random order.
        seed: The seed of the order. By default it is the run's seed, or 0 outside a run. Only a seed that is given here
            changes which shards share a window.

    Raises:
        ValueError: If neither `batch_size` nor `max_tokens` is given, or `max_tokens` without `lengths`.

    Example:
        >>> from samplers import ShardSampler
        >>> sampler = ShardSampler([3, 2], batch_size=2, window=1, shuffle=False)
        >>> list(sampler)
        [[0, 1], [2], [3, 4]]
        >>> sampler.shard_of(4)
        (1, 1)
    """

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
        if max_tokens and not lengths:
            raise ValueError(
                f"max_tokens={max_tokens} needs the samples' lengths. "
                "Give length= to rs.Shards (or lengths= to ShardSampler), or use batch_size instead."
            )
        if not batch_size and not max_tokens:
            raise ValueError(
                f"A shard sampler needs batch_size or max_tokens, but got batch_size={batch_size} and "
                f"max_tokens={max_tokens}. Write shards.sampler(batch_size=32), for example."
            )
        self.counts = list(counts)
        self.offsets = np.cumsum([0, *counts])  # The index of each shard's first sample, and then the total.
        super().__init__(int(self.offsets[-1]), shuffle, seed, num_replicas=1, rank=0)
        self.batch_size = batch_size
        self.max_tokens = max_tokens
        self._lengths = lengths
        self.window = whole_number("window", window, 1)

        self._windows = self._group_into_windows()
        self.window_of: dict[int, int] = {}  # By shard.
        self._batch_counts = []  # By window.
        checksum = xxhash.xxh3_64(self.offsets.data)
        for number, shards in enumerate(self._windows):
            self.window_of.update(dict.fromkeys(shards, number))
            sampler = self._window_sampler(number)
            self._batch_counts.append(sampler.step_count(1))
            checksum.update(repr(sampler.settings().get("lengths")).encode())
        self._fingerprint = checksum.hexdigest()

    @property
    def limits(self) -> dict[str, Any]:
        """The arguments `batch_size`, `max_tokens` and `window`."""
        return {"batch_size": self.batch_size, "max_tokens": self.max_tokens, "window": self.window}

    @property
    def capacity(self) -> int:
        """What one batch may hold: tokens if `max_tokens` was given, and otherwise samples."""
        return self.max_tokens or self.batch_size or 0

    def with_limits(self, limits: Mapping[str, Any]) -> Self:
        """Return a sampler over the same shards, with the `batch_size`, `max_tokens` and `window` in `limits`."""
        return type(self)(self.counts, lengths=self._lengths, shuffle=self.shuffle, seed=self.seed, **limits)

    def in_order(self) -> Self:
        """Return a sampler that gives every sample, unshuffled."""
        if not self.shuffle:
            return self
        return type(self)(self.counts, lengths=self._lengths, shuffle=False, **self.limits)

    def settings(self) -> dict[str, Any]:
        """Return all that the order depends on, with a hash of the shards' sizes and the samples' lengths."""
        return {**super().settings(), "lengths": self._fingerprint}

    def shard_of(self, index: int) -> tuple[int, int]:
        """Return the number of a sample's shard, and the sample's place in it.

        Args:
            index: The sample's index in the corpus.
        """
        shard = int(self.offsets.searchsorted(index, side="right")) - 1
        return shard, index - int(self.offsets[shard])

    def largest_batch(self, samples: Batch) -> int:
        """Return the batch size that suits the longest of `samples`."""
        if not (self.max_tokens and self._lengths):
            return self.batch_size or 1
        places = [self.shard_of(index) for index in samples]
        shards = {shard for shard, _ in places}
        lengths = {shard: np.asarray(self._lengths(shard)) for shard in shards}
        longest = max(int(lengths[shard][place]) for shard, place in places)
        return min(self.max_tokens // max(longest, 1), self.batch_size or self.num_samples)

    def step_count(self, width: int, *, fill: bool = False) -> int:
        """Return the number of steps of `width` batches in an epoch. `fill` has no effect on shards."""
        return (sum(self._batch_counts) + width - 1) // width

    def steps(
        self, seed: int, epoch: int, width: int, start: int = 0, *, fill: bool = False
    ) -> Iterator[tuple[Batch, int]]:
        """Yield each step's samples, and its smallest batch's size. `BatchSampler.steps` describes the arguments."""
        for batches in self.streams(seed, epoch, width, start):
            samples = list(itertools.chain.from_iterable(batches))
            yield samples, min(map(len, batches))

    def streams(self, seed: int, epoch: int, width: int, start: int = 0) -> Iterator[list[Batch]]:
        """Yield each step of an epoch, as one batch from each stream. The last step may have fewer.

        Args:
            seed: The seed of the order.
            epoch: The epoch, counted from 0.
            width: The number of streams, which is the number of batches in one step.
            start: How many steps to skip.
        """
        window_order = self._order(len(self._windows), derive_key(seed, "order", epoch))
        window_ends = np.cumsum([self._batch_counts[number] for number in window_order])
        # The first `longer_streams` streams have one batch more than the others.
        full_steps, longer_streams = divmod(sum(self._batch_counts), width)
        streams = []
        for slot in range(width):
            first_batch = slot * full_steps + min(slot, longer_streams)
            streams.append(self._batches_from(first_batch + start, window_order, window_ends, seed, epoch))
        for step in range(start, self.step_count(width)):
            active = streams if step < full_steps else streams[:longer_streams]
            yield [next(stream) for stream in active]

    def _batches_from(
        self, first_batch: int, window_order: list[int], window_ends: Indices, seed: int, epoch: int
    ) -> Iterator[Batch]:
        """Yield the epoch's line of batches from `first_batch` on, without planning the windows before it."""
        first_place = int(window_ends.searchsorted(first_batch, side="right"))
        for place in range(first_place, len(window_order)):
            number = window_order[place]
            window_start = int(window_ends[place]) - self._batch_counts[number]
            to_skip = max(0, first_batch - window_start)
            ranges = [np.arange(self.offsets[shard], self.offsets[shard + 1]) for shard in self._windows[number]]
            corpus_indices = np.concatenate(ranges)
            window_seed = derive_key(seed, "window", number)
            for batch, _ in self._window_sampler(number).steps(window_seed, epoch, 1, to_skip):
                yield corpus_indices[batch].tolist()

    def _order(self, count: int, key: int) -> list[int]:
        if self.shuffle:
            return permuted(count, key, 0, count).tolist()
        return list(range(count))

    def _group_into_windows(self) -> list[list[int]]:
        order = self._order(len(self.counts), derive_key(self.seed or 0, "windows"))
        shards = [shard for shard in order if self.counts[shard] > 0]
        starts = range(0, len(shards), self.window)
        return [sorted(shards[start : start + self.window]) for start in starts]

    def _window_sampler(self, number: int) -> BatchSampler:
        """Make the sampler for one window. Its indices count from that window's first sample."""
        shards = self._windows[number]
        if self.max_tokens and self._lengths:
            lengths = np.concatenate([self._lengths(shard) for shard in shards])
            return DistributedDynamicBatchSampler(
                lengths, self.max_tokens, max_batch_size=self.batch_size, shuffle=self.shuffle
            )
        samples = range(sum(self.counts[shard] for shard in shards))
        return StatefulDistributedSampler(samples, self.batch_size or 0, shuffle=self.shuffle)
