"""`rs.ShardMixture`: several corpora in shards as one, in chosen proportions.

Each corpus is drawn from in an endless line: lap after lap, shard by shard in a new order each lap. An epoch takes a
stretch of each line, and cuts all stretches into equally many pieces. The first pieces together make the mixture's
first shard, and so on. So each of its shards has the proportions of the whole, and needs only a few of each corpus.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from resumable.data.shards.index import entry_name
from resumable.data.shards.sharded_data import OpenShard, ShardedData, read_by_shard
from resumable.errors import ResumableError
from resumable.samplers import ShardSampler, derive_key, forward_epoch, permuted, quotas

_FEWEST_SHARDS_BLENDED = 4


class _Run(NamedTuple):
    """Neighbouring draws from one shard, whose samples each lap takes in another order."""

    corpus: int
    shard: int
    key: int  # Of that order.
    start: int
    stop: int


class ShardMixture(ShardedData):
    """Corpora in shards, mixed so that every stretch of training has the same proportions.

    Each corpus is drawn from without replacement, across epochs. So a small one repeats evenly, and a large one is gone
    through in time.

    Args:
        corpora: Each an `rs.Shards`, or what `rs.pack` has made of one.
        weights: Each corpus's share of the samples. They must be above 0, and need not add up to 1.
        size: The samples in one epoch. By default it is the size of all corpora together.
        seed: The seed of the draw.

    Raises:
        ValueError: If a weight is not above 0, or a corpus is empty or would get no sample in an epoch.

    Example:
        >>> for name in "web", "code":
        ...     with open(f"{name}.jsonl", "w") as file:
        ...         _ = file.write(f'"{name}"\\n' * 100)
        >>> mixture = rs.ShardMixture([rs.Shards("web.jsonl"), rs.Shards("code.jsonl")], weights=[3, 1], size=4)
        >>> [sorted(batch) for batch in rs.Loader(mixture, batch_size=4)]
        [['code', 'web', 'web', 'web']]
    """

    def __init__(
        self, corpora: Sequence[ShardedData], weights: Sequence[float], *, size: int | None = None, seed: int = 0
    ) -> None:
        for corpus in corpora:
            if not isinstance(corpus, ShardedData) or isinstance(corpus, ShardMixture):
                raise ResumableError(
                    f"ShardMixture mixes rs.Shards, packed or not, but got a {type(corpus).__name__}. "
                    "For data sets that are read by index, use samplers.Mixture.",
                    kind="not_shards",
                )
        self.corpora = list(corpora)
        self._quotas = quotas([len(corpus) for corpus in corpora], weights, size)
        self._seed = seed
        self._epoch = 0
        self._draws_each_epoch = True

        shards_drawn = sum(
            quota / len(corpus) * np.count_nonzero(corpus.counts)
            for quota, corpus in zip(self._quotas, corpora, strict=True)
        )
        self._pieces = math.ceil(shards_drawn / max(len(corpora), _FEWEST_SHARDS_BLENDED))
        counts = [sum(map(len, self._draws(shard))) for shard in range(self._pieces)]
        contents = entry_name([corpus.contents for corpus in corpora], self._quotas, seed)
        super().__init__(counts, contents, all(corpus.has_lengths for corpus in corpora))

    def set_epoch(self, epoch: int) -> None:
        """Draw the samples of an `epoch`. A run calls this."""
        self._epoch = epoch if self._draws_each_epoch else 0
        self._open_shards.clear()
        self._kept = ()
        for corpus in self.corpora:
            forward_epoch(corpus, epoch)

    def sampler(self, batch_size: int | None = None, **options: Any) -> ShardSampler:
        """Make the sampler for this mixture. `rs.Shards.sampler` describes `batch_size` and the `options`.

        With `max_tokens`, every epoch keeps the first one's draw, so that the samples' lengths stay true.
        """
        if options.get("max_tokens"):
            self._draws_each_epoch = False
            self.set_epoch(0)
        return super().sampler(batch_size, **{"window": 1, **options})  # Its shards are mixed already.

    def lengths(self, shard: int) -> NDArray[np.int64]:
        """Return the length of each sample of one `shard` of the mixture."""
        runs = list(self._runs(shard))
        return np.concatenate([self.corpora[run.corpus].lengths(run.shard)[self._places(run)] for run in runs])

    def _open(self, shard: int) -> OpenShard:
        runs = list(self._runs(shard))
        run_of = np.repeat(np.arange(len(runs)), [run.stop - run.start for run in runs])
        place_there = np.concatenate([self._places(run) for run in runs])

        def read_run(number: int, places: list[int]) -> list[Any]:
            return self.corpora[runs[number].corpus].samples(runs[number].shard, places)

        return lambda places: read_by_shard(run_of[places].tolist(), place_there[places].tolist(), read_run)

    def _made_from(self, shards: Collection[int]) -> list[tuple[ShardedData, Collection[int]]]:
        needed: dict[ShardedData, set[int]] = {corpus: set() for corpus in self.corpora}
        for shard in shards:
            for run in self._runs(shard):
                needed[self.corpora[run.corpus]].add(run.shard)
        return list(needed.items())

    def _draws(self, shard: int) -> list[range]:
        """The piece of each corpus's line that one shard of the mixture has."""
        pieces = []
        for quota in self._quotas:
            first = self._epoch * quota
            pieces.append(range(first + shard * quota // self._pieces, first + (shard + 1) * quota // self._pieces))
        return pieces

    def _runs(self, shard: int) -> Iterator[_Run]:
        for number, draws in enumerate(self._draws(shard)):
            corpus = self.corpora[number]
            counts = np.array(corpus.counts)
            drawn = draws.start
            while drawn < draws.stop:
                lap, place = divmod(drawn, len(corpus))
                key = derive_key(self._seed, "shard mixture", number, lap)
                order = permuted(len(counts), key, 0, len(counts))
                ends = np.cumsum(counts[order])
                turn = int(ends.searchsorted(place, side="right"))
                inner = int(order[turn])
                start = place - int(ends[turn]) + corpus.counts[inner]
                stop = min(corpus.counts[inner], start + draws.stop - drawn)
                yield _Run(number, inner, derive_key(key, inner), start, stop)
                drawn += stop - start

    def _places(self, run: _Run) -> NDArray[np.int64]:
        return permuted(self.corpora[run.corpus].counts[run.shard], run.key, run.start, run.stop)
