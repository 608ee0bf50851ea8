"""Batches of like lengths under a budget of padded tokens.

Samples stand in a row, longest first. Each epoch every sample slides back by a random, bounded distance, and the row
is cut into steps. The bound tells how long the sample at each place can be, so the cuts are made once: every epoch
has the same number of steps, with other samples in them.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from .base import Batch, BatchSampler, whole_number
from .keys import Indices, derive_key, uniform
from .permutation import permuted

# A sample may slide past one batch of others, or past all that are within this share of its length.
_LIKE_LENGTH = 0.99
# Sorting packs a place and an index into 64 bits.
_MAX_SAMPLES = 2**30
_BLOCK = 1 << 14  # Arithmetic on this many at a time stays in the processor's cache.


class DistributedDynamicBatchSampler(BatchSampler):
    """Batches with count x longest <= `max_tokens`. The batches of one step have like lengths and counts."""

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
        self.lengths = _checked(lengths, self.max_tokens)
        super().__init__(len(self.lengths), shuffle, seed, num_replicas, rank)
        self._most = min(self.max_batch_size or self.num_samples, self.num_samples)
        self._fingerprint = xxhash.xxh3_64_hexdigest(self.lengths.data)

        distinct, counts = np.unique(-self.lengths, return_counts=True)
        group_lengths, starts = -distinct, np.concatenate([[0], np.cumsum(counts)])
        if group_lengths[0] < self.num_samples:  # Then it is quicker to look up each length than each sample.
            self._group = distinct.searchsorted(-np.arange(group_lengths[0] + 1)).astype(np.int32)[self.lengths]
        else:
            self._group = distinct.searchsorted(-self.lengths).astype(np.int32)
        self._starts, self._counts, self._group_lengths = starts, counts, group_lengths
        # The sample at place p of the sorted row ends up before place reach[p].
        self._reach = np.arange(self.num_samples)
        if self.shuffle:
            like = starts[np.searchsorted(distinct, distinct * _LIKE_LENGTH, side="right")]
            self._reach += np.repeat(self._fit(group_lengths), counts)
            np.maximum(self._reach, np.repeat(like.astype(np.int32), counts), out=self._reach)
        else:
            self._reach += 1
        self._cuts: dict[tuple[int, bool], tuple[list[int], list[int]]] = {}

    @property
    def limits(self) -> dict[str, Any]:
        return {"max_tokens": self.max_tokens, "max_batch_size": self.max_batch_size}

    @property
    def capacity(self) -> int:
        return self.max_tokens

    def with_limits(self, limits: Mapping[str, Any]) -> Self:
        return type(self)(self.lengths, shuffle=self.shuffle, seed=self.seed, **limits)

    def in_order(self) -> Self:
        return type(self)(self.lengths, shuffle=False, **self.limits) if self.shuffle else self

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "lengths": self._fingerprint}

    def largest_batch(self, samples: Batch) -> int:
        return int(self._fit(self.lengths[samples].max()))

    def step_count(self, width: int, *, fill: bool = False) -> int:
        return len(self._cut(width, fill)[1])

    def steps(
        self, seed: int, epoch: int, width: int, start: int = 0, *, fill: bool = False
    ) -> Iterator[tuple[Batch, int]]:
        offsets, batch_sizes = self._cut(width, fill)
        count = len(batch_sizes)
        if self.shuffle:
            row = _argsort(self.num_samples, functools.partial(self._among_ties, derive_key(seed, "ties", epoch)))
            row = row[_argsort(self.num_samples, functools.partial(self._slid, derive_key(seed, "slide", epoch)))]
            order = permuted(count, derive_key(seed, "order", epoch), start, count).tolist()
        else:
            row, order = (
                _argsort(self.num_samples, lambda samples: self._starts[self._group[samples]]),
                list(range(start, count)),
            )
        for step in order:
            yield row[offsets[step] : offsets[step + 1]].tolist(), batch_sizes[step]

    def _among_ties(self, key: int, samples: Indices) -> NDArray[np.float64]:
        group = self._group[samples]
        return self._starts[group] + uniform(samples, key) * self._counts[group]

    def _slid(self, key: int, places: Indices) -> NDArray[Any]:
        return places + uniform(places, key) * (self._reach[places] - places)

    def _fit(self, lengths: Indices) -> Indices:
        return np.minimum(self.max_tokens // np.maximum(lengths, 1), self._most)

    def _cut(self, width: int, fill: bool) -> tuple[list[int], list[int]]:
        """Where in the row each step starts (and the last one ends), and each step's batch size."""
        if (width, fill) not in self._cuts:
            offsets, sizes = [0], []
            group = 0
            reaches, lengths = self._reach[self._starts[1:] - 1].tolist(), self._group_lengths.tolist()
            while offsets[-1] < self.num_samples:
                while reaches[group] <= offsets[-1]:  # No sample of this length can come so far back.
                    group += 1
                longest = lengths[group]
                sizes.append(min(self.max_tokens // max(longest, 1), self._most))
                offsets.append(min(offsets[-1] + width * sizes[-1], self.num_samples))
            if fill and offsets[-1] - offsets[-2] < width:
                if len(sizes) > 1 and sizes[-2] > 1:
                    offsets[-2], sizes[-1] = self.num_samples - width, 1
                else:
                    del offsets[-1], sizes[-1]
            self._cuts[width, fill] = offsets, sizes
        return self._cuts[width, fill]


def _argsort(count: int, place_of: Callable[[Indices], NDArray[Any]]) -> Indices:
    """A stable argsort of range(count) by places below 2 * count, made quick as one sort of unique integers."""
    bits, packed = count.bit_length(), np.empty(count, np.int64)
    for start in range(0, count, _BLOCK):
        indices = np.arange(start, min(start + _BLOCK, count))
        places = (place_of(indices) * 2.0 ** (62 - 2 * bits)).astype(np.int64)
        packed[start : start + _BLOCK] = places << bits | indices
    packed.sort()
    packed &= (1 << bits) - 1
    return packed


def _checked(lengths: ArrayLike, max_tokens: int) -> Indices:
    values = np.asarray(lengths)
    if values.ndim != 1 or values.dtype.kind not in "iuf":
        raise ValueError(f"lengths must be a flat sequence of numbers, not {values.dtype} of shape {values.shape}.")
    if len(values) >= _MAX_SAMPLES:
        raise ValueError(f"{len(values):,} lengths are too many: the limit is {_MAX_SAMPLES - 1:,}.")
    bad = np.flatnonzero((values < 0) | (values.dtype.kind == "f" and values != np.round(values)))
    if bad.size:
        raise ValueError(
            f"Sample {bad[0]} has length {values[bad[0]]}. Lengths are whole numbers from 0: "
            "count tokens, frames or milliseconds."
        )
    too_long = np.flatnonzero(values > max_tokens)
    if too_long.size:
        raise ValueError(
            f"Sample {too_long[0]} has length {values[too_long[0]]}, more than max_tokens={max_tokens} "
            f"({too_long.size} such samples in all). Raise max_tokens to {values.max()}, or shorten or remove them."
        )
    return values.astype(np.int64)
