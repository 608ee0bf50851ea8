"""Several data sets as one, in chosen proportions."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .base import whole_number
from .keys import Indices, derive_key
from .permutation import permuted

_BLOCK = 4096


class Mixture:
    """Each epoch has `size` samples, shared among the sets by `weights`. By default it is as large as all together.

    A set's samples are drawn without replacement, across epochs: a small set repeats evenly, and a large one is gone
    through in time. With `lengths`, a list for each set, every epoch keeps the first one's draw, and `self.lengths`
    serves a dynamic sampler.
    """

    def __init__(
        self,
        datasets: Sequence[Any],
        weights: Sequence[float],
        *,
        size: int | None = None,
        lengths: Sequence[Sequence[int]] | None = None,
        seed: int = 0,
    ) -> None:
        if len(weights) != len(datasets) or not all(0 < weight < np.inf for weight in weights):
            raise ValueError(f"Give a weight above 0 for each of the {len(datasets)} sets, not {weights}.")
        self.datasets, self.seed, self.epoch, self._rotates = list(datasets), seed, 0, lengths is None
        size = whole_number("size", sum(map(len, datasets)) if size is None else size, 1)
        self._ends = np.rint(np.cumsum(weights) / sum(weights) * size).astype(np.int64)
        self._quotas = np.diff(self._ends, prepend=0).tolist()
        if not all(self._quotas) or not all(map(len, datasets)):
            raise ValueError(f"Every set needs samples, and a share of the epoch. The shares are {self._quotas}.")
        if lengths is not None:
            self.lengths = [lengths[number][index] for number, index in map(self.source_of, range(size))]

    def __len__(self) -> int:
        return int(self._ends[-1])

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch * self._rotates
        for dataset in self.datasets:
            if hasattr(dataset, "set_epoch"):
                dataset.set_epoch(epoch)

    def source_of(self, index: int) -> tuple[int, int]:
        """Which set a sample of this epoch comes from, and its index there."""
        number = int(self._ends.searchsorted(index, side="right"))
        size, draw = (
            len(self.datasets[number]),
            (self.epoch + 1) * self._quotas[number] + index - int(self._ends[number]),
        )
        lap, place = divmod(draw, size)
        key = derive_key(self.seed, "mixture", number, lap)
        return number, int(_order(size, key)[place] if size <= _BLOCK else permuted(size, key, place, place + 1)[0])

    def __getitem__(self, index: int) -> Any:
        number, place = self.source_of(index)
        return self.datasets[number][place]


@functools.lru_cache(256)
def _order(size: int, key: int) -> Indices:
    return permuted(size, key, 0, size)
