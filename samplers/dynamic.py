"""Batches of similar lengths under a budget of padded tokens.

Picture the samples in a row, sorted with the longest first. Each epoch moves every sample back by a random, bounded
distance, and cuts the row into steps. The bound tells how long the sample at each place can be, so the cuts are worked
out once: every epoch has the same number of steps, with other samples in them.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from .base import Batch, BatchSampler, whole_number
from .keys import Indices, derive_key, uniform
from .permutation import permuted

# A sample may slide past one batch of others, or past all that are within this share of its length.
_SIMILAR_LENGTH = 0.99
# Sorting packs a place and an index into 64 bits.
_MAX_SAMPLES = 2**30
_BLOCK = 1 << 14  # Arithmetic on this many at a time stays in the processor's cache.


class _Cuts(NamedTuple):
    offsets: list[int]  # Where in the row each step starts, and where the last one ends.
    batch_sizes: list[int]  # One for each step.


class DistributedDynamicBatchSampler(BatchSampler):
    """Batches of samples with similar lengths, so that little is spent on padding.

    A batch's sample count times its longest length is at most `max_tokens`. The batches of one step have similar
    lengths and counts, so that no rank waits for another. Each epoch puts other samples together.

    Args:
        lengths: The length of each sample, as whole numbers: tokens, frames or milliseconds.
        max_tokens: The most that one batch on one rank may hold, padding included, in the unit of `lengths`.
        max_batch_size: The most samples that one batch may hold. By default only `max_tokens` limits it.
        shuffle: Whether each epoch has a new random order.
        seed: The seed of the order. By default it is the run's seed, or 0 outside a run.
        num_replicas: The number of ranks, for a plain `DataLoader`. By default it comes from the process group.
        rank: This process's rank, for a plain `DataLoader`. By default it comes from the process group.

    Raises:
        ValueError: If a length is negative, is not a whole number, or is above `max_tokens`.

    Example:
        >>> from samplers import DistributedDynamicBatchSampler
        >>> lengths = [2, 8, 2, 4, 2, 4]
        >>> sampler = DistributedDynamicBatchSampler(lengths, max_tokens=8, shuffle=False)
        >>> [[lengths[index] for index in batch] for batch in sampler]
        [[8], [4, 4], [2, 2, 2]]
    """

    def __init__(
        self,
        lengths: ArrayLike,
        max_tokens: int,
        *,
        max_batch_size: int | None = None,
        shuffle: bool = True,
        seed: int | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        self.max_tokens = whole_number("max_tokens", max_tokens, 1)
        self.max_batch_size = None if max_batch_size is None else whole_number("max_batch_size", max_batch_size, 1)
        self.lengths = _checked_lengths(lengths, self.max_tokens)
        super().__init__(len(self.lengths), shuffle, seed, num_replicas, rank)
        self._batch_size_limit = min(self.max_batch_size or self.num_samples, self.num_samples)
        self._fingerprint = xxhash.xxh3_64_hexdigest(self.lengths.data)

        # A group is all samples of one length. NumPy sorts upwards, so negated lengths put the longest first.
        negated_lengths, self._group_sizes = np.unique(-self.lengths, return_counts=True)
        self._group_lengths = -negated_lengths
        self._group_starts = np.concatenate([[0], np.cumsum(self._group_sizes)])
        self._group_of = self._find_groups()
        # The sample at place p of the sorted row ends up before place reach[p].
        self._reach = self._find_reach()
        self._cuts: dict[tuple[int, bool], _Cuts] = {}

    @property
    def limits(self) -> dict[str, Any]:
        """The arguments `max_tokens` and `max_batch_size`."""
        return {"max_tokens": self.max_tokens, "max_batch_size": self.max_batch_size}

    @property
    def capacity(self) -> int:
        """The tokens that one batch may hold."""
        return self.max_tokens

    def with_limits(self, limits: Mapping[str, Any]) -> Self:
        """Return a sampler over the same lengths, with the `max_tokens` and `max_batch_size` in `limits`."""
        return type(self)(self.lengths, shuffle=self.shuffle, seed=self.seed, **limits)

    def in_order(self) -> Self:
        """Return a sampler that gives every sample, with the longest first."""
        if not self.shuffle:
            return self
        return type(self)(self.lengths, shuffle=False, **self.limits)

    def settings(self) -> dict[str, Any]:
        """Return all that the order depends on, with a hash of the lengths."""
        return {**super().settings(), "lengths": self._fingerprint}

    def largest_batch(self, samples: Batch) -> int:
        """Return the batch size that suits the longest of `samples`."""
        return int(self._batch_size_for(self.lengths[samples].max()))

    def step_count(self, width: int, *, fill: bool = False) -> int:
        """Return the number of steps in an epoch. `BatchSampler.steps` describes `width` and `fill`."""
        return len(self._cuts_for(width, fill).batch_sizes)

    def steps(
        self, seed: int, epoch: int, width: int, start: int = 0, *, fill: bool = False
    ) -> Iterator[tuple[Batch, int]]:
        """Yield each step's samples, and their batch size. `BatchSampler.steps` describes the arguments."""
        offsets, batch_sizes = self._cuts_for(width, fill)
        step_count = len(batch_sizes)
        if self.shuffle:
            row = self._shuffled_row(seed, epoch)
            order = permuted(step_count, derive_key(seed, "order", epoch), start, step_count).tolist()
        else:
            row = _argsort(self.num_samples, self._start_of_group)
            order = list(range(start, step_count))
        for step in order:
            yield row[offsets[step] : offsets[step + 1]].tolist(), batch_sizes[step]

    def _find_groups(self) -> NDArray[np.int32]:
        """Return the number of each sample's group."""
        ascending = -self._group_lengths
        longest = self._group_lengths[0]
        if longest < self.num_samples:  # Then it is quicker to look up each length than each sample.
            group_of_length = ascending.searchsorted(-np.arange(longest + 1)).astype(np.int32)
            return group_of_length[self.lengths]
        return ascending.searchsorted(-self.lengths).astype(np.int32)

    def _find_reach(self) -> Indices:
        reach = np.arange(self.num_samples)
        if not self.shuffle:
            reach += 1
            return reach
        reach += np.repeat(self._batch_size_for(self._group_lengths), self._group_sizes)
        ascending = -self._group_lengths
        first_much_shorter = np.searchsorted(ascending, ascending * _SIMILAR_LENGTH, side="right")
        end_of_similar = self._group_starts[first_much_shorter].astype(np.int32)
        np.maximum(reach, np.repeat(end_of_similar, self._group_sizes), out=reach)
        return reach

    def _shuffled_row(self, seed: int, epoch: int) -> Indices:
        """Sort the samples by length with ties in random order, and then let each slide back."""
        place_in_group = functools.partial(self._random_place_in_group, derive_key(seed, "ties", epoch))
        place_after_slide = functools.partial(self._place_after_slide, derive_key(seed, "slide", epoch))
        sorted_row = _argsort(self.num_samples, place_in_group)
        return sorted_row[_argsort(self.num_samples, place_after_slide)]

    def _start_of_group(self, samples: Indices) -> Indices:
        return self._group_starts[self._group_of[samples]]

    def _random_place_in_group(self, key: int, samples: Indices) -> NDArray[np.float64]:
        groups = self._group_of[samples]
        return self._group_starts[groups] + uniform(samples, key) * self._group_sizes[groups]

    def _place_after_slide(self, key: int, places: Indices) -> NDArray[Any]:
        return places + uniform(places, key) * (self._reach[places] - places)

    def _batch_size_for(self, lengths: Indices) -> Indices:
        return np.minimum(self.max_tokens // np.maximum(lengths, 1), self._batch_size_limit)

    def _cuts_for(self, width: int, fill: bool) -> _Cuts:
        if (width, fill) not in self._cuts:
            self._cuts[width, fill] = self._cut_row(width, fill)
        return self._cuts[width, fill]

    def _cut_row(self, width: int, fill: bool) -> _Cuts:
        last_places = self._group_starts[1:] - 1
        group_reaches = self._reach[last_places].tolist()
        group_lengths = self._group_lengths.tolist()
        offsets = [0]
        batch_sizes = []
        group = 0
        while offsets[-1] < self.num_samples:
            while group_reaches[group] <= offsets[-1]:  # No sample of this length can come so far back.
                group += 1
            longest = max(group_lengths[group], 1)
            batch_size = min(self.max_tokens // longest, self._batch_size_limit)
            batch_sizes.append(batch_size)
            offsets.append(min(offsets[-1] + width * batch_size, self.num_samples))

        last_step_size = offsets[-1] - offsets[-2]
        if fill and last_step_size < width:
            can_borrow = len(batch_sizes) > 1 and batch_sizes[-2] > 1
            if can_borrow:
                offsets[-2] = self.num_samples - width
                batch_sizes[-1] = 1
            else:
                offsets.pop()
                batch_sizes.pop()
        return _Cuts(offsets, batch_sizes)


def _argsort(count: int, place_of: Callable[[Indices], NDArray[Any]]) -> Indices:
    """Sort range(count) stably by places that are below 2 * count.

    Each place is packed with its index into one integer, as sorting those is much quicker than a stable argsort.
    """
    index_bits = count.bit_length()
    scale = 2.0 ** (62 - 2 * index_bits)  # Keeps as much of each place's fraction as there is room for.
    packed = np.empty(count, np.int64)
    for start in range(0, count, _BLOCK):
        indices = np.arange(start, min(start + _BLOCK, count))
        places = (place_of(indices) * scale).astype(np.int64)
        packed[start : start + _BLOCK] = (places << index_bits) | indices
    packed.sort()
    packed &= (1 << index_bits) - 1
    return packed


def _checked_lengths(lengths: ArrayLike, max_tokens: int) -> Indices:
    values = np.asarray(lengths)
    if values.ndim != 1 or values.dtype.kind not in "iuf":
        raise ValueError(
            f"lengths must be a flat sequence of numbers, but got {values.dtype} of shape {values.shape}. "
            "Give one length for each sample, such as [len(sample) for sample in dataset]."
        )
    if len(values) >= _MAX_SAMPLES:
        raise ValueError(
            f"{len(values):,} lengths are too many: the limit is {_MAX_SAMPLES - 1:,}. "
            "Use rs.Shards, which sorts a few shards at a time."
        )
    is_invalid = values < 0
    if values.dtype.kind == "f":
        is_invalid |= values != np.round(values)
    invalid = np.flatnonzero(is_invalid)
    if invalid.size:
        raise ValueError(
            f"Sample {invalid[0]} has length {values[invalid[0]]}. Lengths are whole numbers from 0: "
            "count tokens, frames or milliseconds."
        )
    too_long = np.flatnonzero(values > max_tokens)
    if too_long.size:
        raise ValueError(
            f"Sample {too_long[0]} has length {values[too_long[0]]}, more than max_tokens={max_tokens} "
            f"({too_long.size} such samples in all). Raise max_tokens to {values.max()}, or shorten or remove them."
        )
    return values.astype(np.int64)
