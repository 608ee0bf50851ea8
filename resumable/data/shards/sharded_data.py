"""What a loader needs of any corpus in shards, be it files, their packed documents, or a mixture."""

import bisect
import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from resumable.samplers import ShardSampler

# Makes one shard ready to be read. It gives up once the event is set.
Preparation = Callable[[threading.Event], None]
# Gives the samples at some places of one shard.
OpenShard = Callable[[list[int]], list[Any]]

_MOST_OPEN = 256  # Each may hold a file descriptor.


class ShardedData(ABC):
    """A data set whose samples are numbered through its shards. Any can be read, but neighbours are much cheaper.

    Args:
        counts: The number of samples in each shard.
        contents: A hash of all the samples' sources, by which a resume notices another corpus.
        has_lengths: Whether `lengths` knows the samples' true lengths.
    """

    def __init__(self, counts: Sequence[int], contents: str, has_lengths: bool) -> None:
        self.counts = list(counts)
        self.contents = contents
        self.has_lengths = has_lengths
        self._firsts = [0, *itertools.accumulate(counts)]
        self._open_shards: dict[int, OpenShard] = {}
        self._kept: Collection[int] = ()

    def __len__(self) -> int:
        """Return the number of samples in all shards."""
        return self._firsts[-1]

    def __getitem__(self, index: int) -> Any:
        """Return one sample, by its `index` through all shards."""
        return self.__getitems__([index + len(self) if index < 0 else index])[0]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        """Return the samples at some `indices`. Each shard is asked once."""
        if min(indices) < 0 or max(indices) >= len(self):
            raise IndexError(f"The corpus has {len(self):,} samples, but these were asked for: {indices}.")
        shards = [bisect.bisect_right(self._firsts, index) - 1 for index in indices]
        places = [index - self._firsts[shard] for shard, index in zip(shards, indices, strict=True)]
        return read_by_shard(shards, places, self.samples)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open_shards": {}}  # A spawned worker opens its own.

    def sampler(self, batch_size: int | None = None, **options: Any) -> ShardSampler:
        """Make the sampler to give to `rs.Loader` with this corpus.

        Args:
            batch_size: The samples in one micro-batch. With `max_tokens`, it is the most that one may hold.
            **options: `max_tokens`, `window`, `shuffle`, `drop_last` and `seed`, as in `samplers.ShardSampler`.
        """
        return ShardSampler(self.counts, batch_size, lengths=self.lengths if self.has_lengths else None, **options)

    def samples(self, shard: int, places: list[int]) -> list[Any]:
        """Return some samples of one `shard`, by their `places` in it."""
        if shard not in self._open_shards:
            if len(self._open_shards) >= _MOST_OPEN:
                del self._open_shards[next(iter(self._open_shards))]
            self._open_shards[shard] = self._open(shard)
        return self._open_shards[shard](places)

    def close_all_but(self, shards: Collection[int]) -> None:
        """Close each open shard that is not among these `shards`. A loader calls this as it moves on."""
        if shards == self._kept:
            return
        self._kept = shards
        self._open_shards = {shard: each for shard, each in self._open_shards.items() if shard in shards}
        for inner, inner_shards in self._made_from(shards):
            inner.close_all_but(inner_shards)

    def preparations(self, shards: Collection[int]) -> list[Preparation]:
        """Return the work that makes some `shards` quick to read, for other threads to do."""
        return [work for inner, inner_shards in self._made_from(shards) for work in inner.preparations(inner_shards)]

    @abstractmethod
    def lengths(self, shard: int) -> NDArray[np.int64]:
        """Return the length of each sample of a `shard`."""

    @abstractmethod
    def _open(self, shard: int) -> OpenShard:
        """Get ready to read any sample of a shard."""

    def _made_from(self, shards: Collection[int]) -> list[tuple["ShardedData", Collection[int]]]:
        """The corpora inside this one, each with those of its shards that these need."""
        return []


def read_by_shard(shards: list[int], places: list[int], read: Callable[[int, list[int]], list[Any]]) -> list[Any]:
    """Return the sample at each of some `shards` and `places`, in their order. `read` is called once for each shard."""
    wanted: dict[int, list[int]] = {}
    for shard, place in zip(shards, places, strict=True):
        wanted.setdefault(shard, []).append(place)
    samples = {shard: iter(read(shard, own)) for shard, own in wanted.items()}
    return [next(samples[shard]) for shard in shards]
