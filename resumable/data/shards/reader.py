"""Holding in memory only the shards that the next batches come from."""

from typing import Protocol

from resumable.data.shards.formats import Record
from resumable.samplers import ShardSampler


class Corpus(Protocol):
    """What a `Reader` needs of `rs.Shards`."""

    def read(self, shard: int) -> list[Record]:
        """Return all records of the shard with this number."""


class Reader:
    """Finds the records of each micro-batch. It holds one window of shards for each stream that this rank runs.

    Args:
        shards: The corpus.
        sampler: The sampler that has grouped its shards into windows.
    """

    def __init__(self, shards: Corpus, sampler: ShardSampler) -> None:
        self._shards = shards
        self._sampler = sampler
        self._held: dict[int, dict[int, list[Record]]] = {}  # By slot, and then by shard.

    def records(self, slot: int, samples: list[int]) -> list[Record]:
        """Return the record of each sample, and read the shards that are not in memory yet.

        Args:
            slot: The micro-batch's place in its step, which is also the number of its stream.
            samples: The samples' indices in the corpus.
        """
        places = [self._sampler.shard_of(index) for index in samples]
        needed = {shard for shard, _ in places}
        windows = {self._sampler.window_of[shard] for shard in needed}

        held = self._held.setdefault(slot, {})
        for shard in list(held):
            if self._sampler.window_of[shard] not in windows:
                del held[shard]
        for shard in sorted(needed - held.keys()):
            held[shard] = self._borrow_or_read(shard)
        return [held[shard][place] for shard, place in places]

    def _borrow_or_read(self, shard: int) -> list[Record]:
        """Two streams that are in the same window share one copy of it."""
        for held in self._held.values():
            if shard in held:
                return held[shard]
        return self._shards.read(shard)
