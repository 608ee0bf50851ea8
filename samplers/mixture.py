"""Several data sets as one, in chosen proportions."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .base import whole_number
from .epoch_forwarding import forward_epoch
from .keys import Indices, derive_key
from .permutation import permuted

# The order of a data set up to this size is built whole and cached. A larger one is looked up sample by sample.
_CACHE_UP_TO = 4096


class Mixture:
    """A data set that draws from several others in chosen proportions. It replaces a `WeightedRandomSampler`.

    Each data set's samples are drawn without replacement, across epochs. So a small one repeats evenly, and a large one
    is gone through in time. The mixture lists its samples one data set after the other, and the sampler shuffles them.

    Args:
        datasets: The data sets, each with `__len__` and `__getitem__`.
        weights: Each data set's share of an epoch. They must be above 0, and need not add up to 1.
        size: The samples in one epoch. By default it is the size of all data sets together.
        lengths: For each data set, the length of each sample. The mixture then has an attribute `lengths` to give to
            a `DistributedDynamicBatchSampler`, and every epoch keeps the first one's draw, so that those stay true.
        seed: The seed of the draw.

    Raises:
        ValueError: If a weight is not above 0, or a data set is empty or would get no sample in an epoch.

    Example:
        >>> from samplers import Mixture
        >>> mixture = Mixture([["speech"] * 100, ["music"] * 100], weights=[3, 1], size=4)
        >>> [mixture[index] for index in range(len(mixture))]
        ['speech', 'speech', 'speech', 'music']
        >>> loader = rs.Loader(mixture, batch_size=2)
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
        self.datasets = list(datasets)
        self.seed = seed
        self.epoch = 0
        self._draws_each_epoch = lengths is None
        # How many samples each data set's part of an epoch has, and where it ends.
        self._quotas = quotas([len(dataset) for dataset in datasets], weights, size)
        self._ends = np.cumsum(self._quotas)
        if lengths is not None:
            drawn = [np.asarray(each)[self._first_draw(number)] for number, each in enumerate(lengths)]
            self.lengths = np.concatenate(drawn).tolist()

    def __len__(self) -> int:
        """Return the number of samples in one epoch."""
        return int(self._ends[-1])

    def __getitem__(self, index: int) -> Any:
        """Return a sample of this epoch."""
        number, index_there = self.source_of(index)
        return self.datasets[number][index_there]

    def set_epoch(self, epoch: int) -> None:
        """Draw an epoch's samples, and tell each data set that has a `set_epoch` of its own. A run calls this.

        Args:
            epoch: The epoch, counted from 0.
        """
        self.epoch = epoch if self._draws_each_epoch else 0
        for dataset in self.datasets:
            forward_epoch(dataset, epoch)

    def source_of(self, index: int) -> tuple[int, int]:
        """Tell where a sample of this epoch comes from.

        Args:
            index: The sample's index in the mixture.

        Returns:
            The number of its data set, and its index there.
        """
        number = int(self._ends.searchsorted(index, side="right"))
        quota = self._quotas[number]
        part_start = int(self._ends[number]) - quota
        earlier_draws = self.epoch * quota + index - part_start
        # Each lap through a data set has an order of its own.
        size = len(self.datasets[number])
        lap, place = divmod(earlier_draws, size)
        key = derive_key(self.seed, "mixture", number, lap)
        if size <= _CACHE_UP_TO:
            return number, int(_whole_order(size, key)[place])
        return number, int(permuted(size, key, place, place + 1)[0])

    def _first_draw(self, number: int) -> Indices:
        """Return what `source_of` gives in epoch 0 for all of one data set's part."""
        size = len(self.datasets[number])
        quota = self._quotas[number]
        laps = []
        for lap, first in enumerate(range(0, quota, size)):
            laps.append(permuted(size, derive_key(self.seed, "mixture", number, lap), 0, min(size, quota - first)))
        return np.concatenate(laps)


def quotas(sizes: Sequence[int], weights: Sequence[float], size: int | None) -> list[int]:
    """Return how many samples each data set gives to one epoch of a mixture.

    Args:
        sizes: The data sets' sizes.
        weights: Their shares.
        size: The samples in one epoch, or None for as many as the data sets have together.

    Raises:
        ValueError: If a weight is not above 0, or a data set is empty or would get no sample.
    """
    if len(weights) != len(sizes) or not all(0 < weight < np.inf for weight in weights):
        raise ValueError(
            f"A mixture needs a finite weight above 0 for each of its {len(sizes)} data sets, but got {weights}."
        )
    size = whole_number("size", sum(sizes) if size is None else size, 1)
    ends = np.rint(np.cumsum(weights) / sum(weights) * size).astype(np.int64)
    shares = np.diff(ends, prepend=0).tolist()
    if 0 in shares or 0 in sizes:
        raise ValueError(
            f"Every data set of a mixture needs samples and a share of the epoch, but their sizes are {sizes} and "
            f"their shares are {shares}. Remove an empty one, or raise size= or a weight."
        )
    return shares


@functools.lru_cache(256)
def _whole_order(size: int, key: int) -> Indices:
    return permuted(size, key, 0, size)
