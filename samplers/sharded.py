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
from .keys import derive_key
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
        drop_last: Whether to leave out each window's last batch if it has fewer than `batch_size` samples.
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
        drop_last: bool = False,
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
        self.drop_last = bool(drop_last)
        self._lengths = lengths
        self.window = whole_number("window", window, 1)

        self.windows = self._group_into_windows()  # The shards of each.
        self.window_of: dict[int, int] = {}  # By shard.
        self._batch_counts = []  # By window.
        checksum = xxhash.xxh3_64(self.offsets.data)
        for number, shards in enumerate(self.windows):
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
        order = {"shuffle": self.shuffle, "seed": self.seed, "drop_last": self.drop_last}
        return type(self)(self.counts, lengths=self._lengths, **{**order, **limits})

    def in_order(self) -> Self:
        """Return a sampler that gives every sample, unshuffled."""
        if not (self.shuffle or self.drop_last):
            return self
        return type(self)(self.counts, lengths=self._lengths, shuffle=False, **self.limits)

    def settings(self) -> dict[str, Any]:
        """Return all that the order depends on, with a hash of the shards' sizes and the samples' lengths."""
        settings = {**super().settings(), "lengths": self._fingerprint}
        return {**settings, "drop_last": True} if self.drop_last else settings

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
        # The first `longer_streams` streams have one batch more than the others.
        full_steps, longer_streams = divmod(sum(self._batch_counts), width)
        streams = [self.batches_from(seed, epoch, part.start) for part in self.rest_of_streams(width, start)]
        for step in range(start, self.step_count(width)):
            active = streams if step < full_steps else streams[:longer_streams]
            yield [next(stream) for stream in active]

    def rest_of_streams(self, width: int, steps: int) -> list[range]:
        """Return the batches that each of `width` streams has left after some `steps`, as places in the line."""
        full_steps, longer_streams = divmod(sum(self._batch_counts), width)
        firsts = [slot * full_steps + min(slot, longer_streams) for slot in range(width + 1)]
        return [range(min(first + steps, end), end) for first, end in itertools.pairwise(firsts)]

    def window_order(self, seed: int, epoch: int) -> list[int]:
        """Return the windows' numbers, as the line of an `epoch` has them under a `seed`."""
        return self._order(len(self.windows), derive_key(seed, "order", epoch))

    def batch_counts(self, seed: int, epoch: int) -> list[tuple[int, int]]:
        """Return each window's number of batches and of samples, as the line of an `epoch` has them under a `seed`."""
        counts = []
        for number in self.window_order(seed, epoch):
            batches = self._batch_counts[number]
            samples = sum(self.counts[shard] for shard in self.windows[number])
            counts.append((batches, min(samples, batches * (self.batch_size or samples))))
        return counts

    def batches_from(self, seed: int, epoch: int, first_batch: int) -> Iterator[Batch]:
        """Yield the line of an `epoch` under a `seed` from `first_batch` on, without planning the windows before it."""
        window_order = self.window_order(seed, epoch)
        window_ends = np.cumsum([self._batch_counts[number] for number in window_order])
        first_place = int(window_ends.searchsorted(first_batch, side="right"))
        for place in range(first_place, len(window_order)):
            number = window_order[place]
            window_start = int(window_ends[place]) - self._batch_counts[number]
            to_skip = max(0, first_batch - window_start)
            ranges = [np.arange(self.offsets[shard], self.offsets[shard + 1]) for shard in self.windows[number]]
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
        shards = self.windows[number]
        if self.max_tokens and self._lengths:
            lengths = np.concatenate([self._lengths(shard) for shard in shards])
            return DistributedDynamicBatchSampler(
                lengths, self.max_tokens, max_batch_size=self.batch_size, shuffle=self.shuffle
            )
        samples = range(sum(self.counts[shard] for shard in shards))
        return StatefulDistributedSampler(samples, self.batch_size or 0, shuffle=self.shuffle, drop_last=self.drop_last)
