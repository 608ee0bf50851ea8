"""Any iterable of indices, made a function of the seed and the epoch."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import xxhash
from torch.utils.data import DistributedSampler

from resumable.data.fingerprint import fingerprint
from resumable.data.own_attributes import left_as_it_is
from resumable.data.own_generators import Lent, OwnGenerators, give_back
from resumable.data.workers import items_of
from resumable.distributed.seeding import preserved, seed_host
from resumable.errors import ResumableError
from resumable.objects import generators
from resumable.samplers import Batch, derive_key, forward_epoch

# A sampler that says it has up to this many items is run to its end at once. Any other may be endless.
_MOST_LISTED = 1 << 24
_AT_A_TIME = 1 << 12
_ITEMS_COMPARED = 1000
_CPU = torch.device("cpu")
_ARRAYS = (torch.Tensor, np.ndarray, np.generic)


class UsersSampler:
    """Runs a sampler that is not ours under the epoch's key. Seeking goes over its indices, and reads no sample.

    Args:
        sampler: Gives indices, or lists of them.
        dataset: What they are for.
        batch_size: For a sampler of indices. None for one that gives lists.
        drop_last: Whether to leave out a last batch that has fewer than `batch_size` samples.

    Attributes:
        patterns: The paths of the sampler's own generators that are not keyed.
        tells_epoch: Whether to call the sampler's `set_epoch`, which a protected script does itself.
        is_listed: Whether the sampler has been run to its end for the present epoch, before its first step.
        own_data: If each rank has a data set of its own, this rank and the sizes of all ranks' data sets.
    """

    seed = None  # As for our samplers, this means the run's.

    def __init__(self, sampler: Any, dataset: Any, batch_size: int | None, drop_last: bool) -> None:
        self.sampler = sampler
        self.batch_size = batch_size
        self.drop_last = drop_last
        self.patterns: Sequence[str] = ()
        self.epoch = 0
        self.tells_epoch = True
        self.is_listed = False
        self.own_data: tuple[int, list[int]] | None = None
        self.dataset = dataset

    def __len__(self) -> int:
        """Return the batches of an epoch, outside a run."""
        return self.count_batches(len(self.sampler))

    def __iter__(self) -> Iterator[Batch]:
        """Yield an epoch's batches, outside a run."""
        return self.batches(self._keyed(self.sampler, 0, self.epoch))

    def set_epoch(self, epoch: int) -> None:
        """Choose the `epoch` for a loop outside a run."""
        self.epoch = epoch

    @property
    def limits(self) -> dict[str, Any]:
        """What decides how samples are grouped. The name of its kind keeps it apart from our samplers' limits."""
        if self.batch_size is None:
            return {"users_batches": True}
        return {"users_indices": True, "batch_size": self.batch_size}

    def settings(self) -> dict[str, Any]:
        """What is known of the order without running the sampler."""
        settings: dict[str, Any] = {"sampler": type(self.sampler).__name__}
        if self.batch_size:
            settings |= {"batch_size": self.batch_size, "drop_last": self.drop_last}
        if self.own_data:
            return {**settings, "samples": sum(self.own_data[1])}
        return {**settings, "samples": len(self.dataset)} if hasattr(self.dataset, "__len__") else settings

    def count_items(self) -> int | None:
        """How many items the sampler says that an epoch has, if it does."""
        with preserved(_CPU):  # Some count by sampling.
            seed_host("length")
            return _length_of(self._for_all_ranks())

    def count_batches(self, items: int) -> int:
        """How many batches so many of its `items` make."""
        if self.batch_size is None:
            return items
        return items // self.batch_size if self.drop_last else math.ceil(items / self.batch_size)

    def items(self, seed: int, epoch: int) -> Iterator[Any]:
        """Yield the indices or the lists of an `epoch` under a `seed`."""
        if self.own_data:
            seed = derive_key(seed, "rank", self.own_data[0])
        return self._keyed(self._for_all_ranks(), seed, epoch)

    def batches(self, items: Iterator[Any], keeps_last: bool = False) -> Iterator[Batch]:
        """Make batches of some of its `items`. If it `keeps_last`, `drop_last` has no effect."""
        if self.batch_size is None:
            yield from map(self._as_batch, items)
            return
        while batch := [_as_index(item) for item in itertools.islice(items, self.batch_size)]:
            if len(batch) == self.batch_size or keeps_last or not self.drop_last:
                yield batch

    def beginning(self, seed: int) -> str:
        """Run the first epoch under a `seed`, and return a hash of how it begins."""
        count = math.ceil(_ITEMS_COMPARED / (self.batch_size or 1))
        batches = list(itertools.islice(self.batches(self.items(seed, 0)), count))
        return xxhash.xxh3_64_hexdigest(_text_of(batches).encode()) if batches else ""

    def has_hidden_state(self, seed: int) -> bool:
        """In a forked child, tell whether running it under a `seed` changes more than `OwnAttributes` can put back."""
        with left_as_it_is(self.sampler, apart_from=[self.dataset]):
            first = self.beginning(seed)
        return self.beginning(seed) != first

    def validation_batches(self, gather: Callable[[Any], list[Any]]) -> list[Batch]:
        """Return the batches of all ranks together, which `gather` shares among them. They are the same each time."""
        with left_as_it_is(self.sampler, apart_from=[self.dataset]):
            items = self.items(0, 0)
            own: list[Any] = [_as_index(item) for item in items] if self.batch_size else list(self.batches(items))
        shares = gather(own)
        if self.batch_size is None:
            is_same_on_all = len(set(map(_text_of, shares))) == 1
            return own if is_same_on_all else _without_repeats(shares)
        # A rank's part may be padded with repeats, and a sampler may draw with replacement.
        own = [index for (index,) in _without_repeats([[[index] for index in share] for share in shares])]
        if all(type(index) is int for index in own):
            own.sort()
        return [own[first : first + self.batch_size] for first in range(0, len(own), self.batch_size)]

    def _for_all_ranks(self) -> Any:
        """torch's DistributedSampler gives each rank a part of one order. The run shares out that order itself."""
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        if type(self.sampler) is not DistributedSampler or self.sampler.num_replicas != ranks:
            return self.sampler
        return DistributedSampler(self.sampler.dataset, 1, 0, self.sampler.shuffle, self.sampler.seed)

    def _keyed(self, sampler: Any, seed: int, epoch: int) -> Iterator[Any]:
        """The sampler draws from generators that nothing else uses meanwhile, however long its epoch lasts."""
        own = OwnGenerators([("sampler", sampler)], self.patterns, lent={}, apart_from=[self.dataset])
        used = [generators.PYTHON_GLOBAL, generators.NUMPY_GLOBAL, torch.default_generator, *own]
        with _lending(used):
            seed_host(seed, "sampler", epoch)
            own.seed(seed, "sampler", epoch)
            if self.tells_epoch:
                forward_epoch(sampler, epoch)
            length = _length_of(sampler)
            wanted = length + _AT_A_TIME if length is not None and length <= _MOST_LISTED else _AT_A_TIME
            iterator = items_of(sampler)
            items = list(itertools.islice(iterator, wanted))
            states = list(map(generators.state_of, used))
        self.is_listed = len(items) < wanted
        yield from items
        while len(items) == wanted:
            wanted = _AT_A_TIME
            with _lending(used):
                for generator, state in zip(used, states, strict=True):
                    generators.set_state(generator, state)
                items = list(itertools.islice(iterator, wanted))
                states = list(map(generators.state_of, used))
            yield from items

    def _as_batch(self, item: Any) -> Batch:
        if type(item) is list and set(map(type, item)) == {int}:  # As from torch's BatchSampler.
            return item.copy()
        batch = _as_index(item)
        if isinstance(batch, str) or not isinstance(batch, Iterable) or not (batch := list(map(_as_index, batch))):
            raise ResumableError(
                f"The batch sampler {type(self.sampler).__name__} must give lists of at least one index, but gave "
                f"{item!r:.80}. For a sampler of single indices, write sampler= and batch_size=.",
                kind="bad_batch_sampler",
            )
        return batch


@contextlib.contextmanager
def _lending(used: list[Any]) -> Iterator[None]:
    lent: Lent = {id(generator): (generator, generators.state_of(generator)) for generator in used}
    try:
        yield
    finally:
        give_back(lent)


def _length_of(sampler: Any) -> int | None:
    try:
        return len(sampler)
    except (TypeError, NotImplementedError, OverflowError):
        return None


def _as_index(item: Any) -> Any:
    return item.tolist() if isinstance(item, _ARRAYS) else item


def _text_of(index: Any) -> str:
    """Tells an index from any other, also in another process. An object's `repr` may do neither."""
    if isinstance(index, list | tuple):
        return f"[{','.join(map(_text_of, index))}]"
    return repr(index) if isinstance(index, int | float | str | bytes) else repr(fingerprint(index))


def _without_repeats(shares: list[list[Batch]]) -> list[Batch]:
    seen: set[str] = set()
    batches = []
    for batch in itertools.chain.from_iterable(shares):
        new = [index for index in batch if _text_of(index) not in seen]
        seen.update(map(_text_of, new))
        batches.append(new)
    return [batch for batch in batches if batch]
