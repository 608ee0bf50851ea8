"""Batches of like lengths under a budget of padded tokens.

Samples stand in a row, longest first. Each epoch every sample slides back by a random, bounded distance, and the row
is cut into steps. The bound tells how long the sample at each place can be, so the cuts are made once: every epoch
has the same number of steps, with other samples in them.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from samplers.base import Batch, BatchSampler, whole_number
from samplers.keys import Indices, derive_key, uniform
from samplers.permutation import permuted

# A sample may slide past one batch of others, or past all that are within this share of its length.
_LIKE_LENGTH = 0.99
# Sorting packs a place and an index into 64 bits.
_MAX_SAMPLES = 2**30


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
        self._fingerprint = xxhash.xxh3_64_hexdigest(self.lengths.data)

        distinct, group, counts = np.unique(-self.lengths, return_inverse=True, return_counts=True)
        group_lengths, starts = -distinct, np.concatenate([[0], np.cumsum(counts)])
        self._tie_start, self._tie_count = starts[group], counts[group]
        self._row = np.repeat(group_lengths, counts)
        places = np.arange(self.num_samples)
        # The sample at place p of the sorted row ends up before place reach[p].
        self._reach = places + 1
        if self.shuffle:
            like = starts[np.searchsorted(distinct, distinct * _LIKE_LENGTH, side="right")]
            self._reach = np.maximum(np.repeat(like, counts), places + np.repeat(self._fit(group_lengths), counts))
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
            ties, slide = (uniform(self.num_samples, derive_key(seed, use, epoch)) for use in ("ties", "slide"))
            places = np.arange(self.num_samples)
            row = _argsort(self._tie_start + ties * self._tie_count)
            row = row[_argsort(places + slide * (self._reach - places))]
            order = permuted(count, derive_key(seed, "order", epoch), start, count).tolist()
        else:
            row, order = _argsort(self._tie_start.astype(np.float64)), list(range(start, count))
        for step in order:
            yield row[offsets[step] : offsets[step + 1]].tolist(), batch_sizes[step]

    def _fit(self, lengths: Indices) -> Indices:
        return np.minimum(self.max_tokens // np.maximum(lengths, 1), self.max_batch_size or self.num_samples)

    def _cut(self, width: int, fill: bool) -> tuple[list[int], list[int]]:
        """Where in the row each step starts (and the last one ends), and each step's batch size."""
        if (width, fill) not in self._cuts:
            offsets, sizes = [0], []
            limit = self.max_batch_size or self.num_samples
            while offsets[-1] < self.num_samples:
                longest = self._row.item(self._reach.searchsorted(offsets[-1], side="right"))
                sizes.append(min(self.max_tokens // max(longest, 1), limit))
                offsets.append(min(offsets[-1] + width * sizes[-1], self.num_samples))
            if fill and offsets[-1] - offsets[-2] < width:
                if len(sizes) > 1 and sizes[-2] > 1:
                    offsets[-2], sizes[-1] = self.num_samples - width, 1
                else:
                    del offsets[-1], sizes[-1]
            self._cuts[width, fill] = offsets, sizes
        return self._cuts[width, fill]


def _argsort(places: NDArray[Any]) -> Indices:
    """Like a stable argsort of values below 2 * len(places), several times faster: one sort of unique integers."""
    bits = len(places).bit_length()
    packed = (places * 2.0 ** (62 - 2 * bits)).astype(np.int64)
    packed <<= bits
    packed |= np.arange(len(places))
    packed.sort()
    packed &= (1 << bits) - 1
    return packed


def _checked(lengths: ArrayLike, max_tokens: int) -> Indices:
    values = np.asarray(lengths)
    if values.ndim != 1 or values.dtype.kind not in "iuf":
        raise ValueError(f"lengths must be a flat sequence of numbers, not {values.dtype} of shape {values.shape}.")
    if len(values) >= _MAX_SAMPLES:
        raise ValueError(f"{len(values):,} lengths are too many: the limit is {_MAX_SAMPLES - 1:,}.")
    bad = np.flatnonzero((values < 0) | (values != np.round(values)))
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
