"""One pass over anything that a script loops over, from any item on, in the script's own order.

Unlike a `BatchSource`, a pass shares nothing out among the ranks and calls no `set_epoch`. The script does both.
"""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from resumable.data import supervision
from resumable.data.loader import Loader
from resumable.data.loader_arguments import is_stream
from resumable.data.object_contents import readable_values
from resumable.data.omissions import EarlierBatches, Omissions, StandIns, neighbours_in
from resumable.data.pass_start import PassStart, parts_of
from resumable.data.torch_loaders import as_loader
from resumable.data.users_sampler import UsersSampler
from resumable.data.workers import BatchRequest, Keying
from resumable.distributed.seeding import device_for_loading, seed_all
from resumable.objects import generators
from resumable.objects.ownership import package_of
from resumable.samplers import derive_key

Items = Generator[Any, None, None]

_SEQUENCES = (list, tuple, str, np.ndarray, torch.Tensor)
# By class name, the wrappers that give one item for each of their loader's, and the attribute that holds it.
_ITEM_FOR_ITEM = {"tqdm": "iterable", "DataLoaderShard": "base_dataloader"}
# For each of the script's loaders, ours, and its data set as the workers have got it.
_LOADERS: weakref.WeakKeyDictionary[Any, tuple[Loader, PassStart | None]] = weakref.WeakKeyDictionary()


class PassKeys(NamedTuple):
    """What the random numbers of a pass depend on.

    Args:
        order: For the sampler.
        augment: For reading and collating.
    """

    order: int
    augment: int

    def part(self, number: int) -> "PassKeys":
        """The keys for one of several passes that run side by side, by its `number`."""
        return PassKeys(derive_key(self.order, number), derive_key(self.augment, number))


class Pass:
    """Goes through an iterable. A pass that cannot seek gets to an item by drawing the earlier ones again.

    Args:
        iterable: Anything that can be looped over.
    """

    can_seek = False
    first: Any = None  # Where it begins, if that may differ at a resume.

    def __init__(self, iterable: Any) -> None:
        self.iterable = iterable

    def items(self, keys: PassKeys, start: int) -> Items:
        """Yield the items from number `start` on, under some `keys`. The global generators are left in any state."""
        yield from itertools.islice(self._all_items(keys), start, None)

    def begin_at(self, first: Any) -> None:
        """Begin where the pass that was saved began, which had this `first`."""
        self.first = first

    def note_start(self) -> PassStart:
        """Note the state that the items will depend on. Call it before `items`."""
        return PassStart(self.objects())

    def objects(self) -> dict[str, Any]:
        """By name, the objects with that state."""
        return {"iterable": self.iterable}

    def last_indices(self) -> Sequence[Any] | None:
        """Which samples of a data set the latest item has, if that is known."""
        return None

    def _all_items(self, keys: PassKeys) -> Items:
        seed_all(device_for_loading(), keys.order)
        for number, item in enumerate(self._source(keys)):
            yield item
            seed_all(device_for_loading(), keys.augment, number)

    def _source(self, keys: PassKeys) -> Iterable[Any]:
        loader = self.iterable
        if type(loader) is not Loader or loader.is_stream:
            return loader
        return loader.batches(_omissions(loader.dataset, keys, neighbours_in(loader.dataset)))


class _SequencePass(Pass):
    can_seek = True

    def items(self, keys: PassKeys, start: int) -> Items:
        for number in itertools.count(start):
            if number >= len(self.iterable):  # The loop may add to its own list.
                return
            yield self.iterable[number]

    def objects(self) -> dict[str, Any]:
        return {}


class _RangePass(_SequencePass):
    """A script that also loads checkpoints of its own begins its range at the last of those, so the start is saved."""

    first: int

    def __init__(self, iterable: range) -> None:
        super().__init__(iterable)
        self.first = iterable.start

    def items(self, keys: PassKeys, start: int) -> Items:
        yield from range(self.first, self.iterable.stop, self.iterable.step)[start:]


class _CounterPass(_SequencePass):
    """`itertools.count`, or an iterator over a sequence. As state, it may have been moved past an item already."""

    first: int

    def __init__(self, iterable: Iterator[Any]) -> None:
        super().__init__(iterable)
        self._values, self.first = generators.sequence_behind(iterable)

    def items(self, keys: PassKeys, start: int) -> Items:
        for place in itertools.count(self.first + start):
            try:
                item = self._values(place)
            except IndexError:
                return
            generators.move_past(self.iterable, place)
            yield item


class _LoaderPass(Pass):
    """A `DataLoader` over a data set that is read by index. Seeking runs its sampler, and reads no sample."""

    can_seek = True
    _last_indices: Sequence[Any] | None = None

    def items(self, keys: PassKeys, start: int) -> Items:
        theirs = self.iterable
        if theirs.batch_sampler is None:
            sampler = UsersSampler(theirs.sampler, theirs.dataset, batch_size=1, drop_last=False)
        else:
            sampler = UsersSampler(theirs.batch_sampler, theirs.dataset, batch_size=None, drop_last=False)
        sampler.tells_epoch = False
        sampler.patterns = ["*"]  # The ranks may count on drawing the same numbers from the sampler's own generators.
        earlier = EarlierBatches(theirs.dataset)
        batches = itertools.islice(
            enumerate(earlier.noting(sampler.batches(sampler.items(keys.order, 0)))), start, None
        )
        requests = (
            BatchRequest(keys.augment, "train", 0, number, 0, samples, keying=Keying.BATCH)
            for number, samples in batches
        )
        to_load, answered = itertools.tee(requests)
        omissions = _omissions(theirs.dataset, keys, earlier)
        with contextlib.closing(self._our_loader().load(to_load, omissions=omissions)) as loaded:
            for each in loaded:
                self._last_indices = each.narrow(next(answered)).samples
                yield each.batch

    def last_indices(self) -> Sequence[Any] | None:
        return self._last_indices

    def objects(self) -> dict[str, Any]:
        parts = parts_of(self.iterable)
        if not self.iterable.num_workers:  # This process reads the data set as it is at each step.
            del parts["dataset"]
        return parts

    def _our_loader(self) -> Loader:
        """The same one as in the last pass, unless persistent workers would have an outdated data set."""
        theirs = self.iterable
        if not theirs.persistent_workers:
            return as_loader("Training", theirs)
        ours, dataset = _LOADERS.get(theirs, (None, None))
        if ours is None or dataset is None or dataset.has_changed() or ours.collate is not theirs.collate_fn:
            ours = as_loader("Training", theirs)
        _LOADERS[theirs] = ours, PassStart({"dataset": theirs.dataset})
        return ours


class _StreamPass(Pass):
    def objects(self) -> dict[str, Any]:
        return {"stream": self.iterable.dataset} if is_plain_loader(self.iterable) else {}

    def _all_items(self, keys: PassKeys) -> Items:
        yield from as_loader("Training", self.iterable).stream_batches((keys.order, keys.augment))


class _WrapperPass(Pass):
    """An object around a loader, such as a progress bar or a prefetcher. It gets a stand-in for that loader."""

    def __init__(self, iterable: Any, attribute: str, inner: Pass, is_item_for_item: bool) -> None:
        super().__init__(iterable)
        self._attribute = attribute
        self._inner = inner
        self._passes_on_start = is_item_for_item
        self.can_seek = is_item_for_item and inner.can_seek

    def items(self, keys: PassKeys, start: int) -> Items:
        inner_start = start if self._passes_on_start else 0
        attributes = vars(self.iterable)
        attributes[self._attribute] = StandIn(self._inner.iterable, lambda: self._inner.items(keys, inner_start))
        try:
            outer = super().items(keys, start - inner_start)
            first = list(itertools.islice(outer, 1))
        finally:
            attributes[self._attribute] = self._inner.iterable
        while first:
            yield first.pop()
        yield from outer

    def objects(self) -> dict[str, Any]:
        return self._inner.objects()

    def last_indices(self) -> Sequence[Any] | None:
        is_progress_bar = self._attribute == _ITEM_FOR_ITEM["tqdm"] and self._passes_on_start
        return self._inner.last_indices() if is_progress_bar else None  # Any other wrapper may read ahead.


class StandIn:
    """Stands for an `original` loader where other code will loop over it, and gives what `make_items` returns."""

    def __init__(self, original: Any, make_items: Callable[[], Iterator[Any]]) -> None:
        self.original = original
        self._make_items = make_items

    def __iter__(self) -> Iterator[Any]:
        return self._make_items()

    def __len__(self) -> int:
        return len(self.original)

    def __bool__(self) -> bool:
        return not isinstance(self.original, Sequence) or bool(self.original)  # A stream's loader has no length.

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("original"), name)


class _CombinedPass(Pass):
    """`zip` or `enumerate` around loaders."""

    def __init__(self, iterable: Any, parts: list[Pass]) -> None:
        super().__init__(iterable)
        self._parts = parts
        self.first = [part.first for part in parts]
        self.can_seek = all(part.can_seek for part in parts)

    def begin_at(self, first: Any) -> None:
        for part, its_first in zip(self._parts, first, strict=False):
            part.begin_at(its_first)
        self.first = first

    def items(self, keys: PassKeys, start: int) -> Items:
        yield from zip(*(part.items(keys.part(n), start) for n, part in enumerate(self._parts)), strict=False)

    def objects(self) -> dict[str, Any]:
        return {f"{n}.{name}": each for n, part in enumerate(self._parts) for name, each in part.objects().items()}

    def last_indices(self) -> Sequence[Any] | None:
        is_enumerated = type(self.iterable) is enumerate
        return self._parts[-1].last_indices() if is_enumerated else None


def choose_pass(iterable: Any, loaders: Sequence[Any] = ()) -> Pass:
    """Choose how to go through an `iterable`. It may have begun to read one of the script's `loaders`."""
    cls = type(iterable)
    if cls is range:
        return _RangePass(iterable)
    if generators.is_counter(iterable):
        return _CounterPass(iterable)
    if cls in _SEQUENCES:
        return _SequencePass(iterable)
    if is_plain_loader(iterable):
        return _StreamPass(iterable) if is_stream(iterable.dataset) else _LoaderPass(iterable)
    if isinstance(iterable, _BaseDataLoaderIter):
        for loader in filter(is_plain_loader, loaders):
            if loader._index_sampler is iterable._index_sampler and not iterable._num_yielded:
                return choose_pass(loader)
    if cls is zip:
        return _CombinedPass(iterable, [choose_pass(each, loaders) for each in iterable.__reduce__()[1]])
    if cls is enumerate:
        inner, first = iterable.__reduce__()[1]
        return _CombinedPass(iterable, [_RangePass(range(first, 2**62)), choose_pass(inner, loaders)])

    attributes = getattr(iterable, "__dict__", {})
    for name in (_ITEM_FOR_ITEM[base.__name__] for base in cls.__mro__ if base.__name__ in _ITEM_FOR_ITEM):
        if attributes.get(name) is not None and not attributes.get("skip_batches"):
            return _WrapperPass(iterable, name, choose_pass(attributes[name], loaders), is_item_for_item=True)
    if package_of(cls) == "webdataset" and any(map(is_plain_loader, attributes.get("pipeline", ()))):
        return _StreamPass(iterable)
    held = [name for name, value in attributes.items() if is_plain_loader(value)]
    if len(held) == 1 and not isinstance(iterable, Iterator):
        return _WrapperPass(iterable, held[0], choose_pass(attributes[held[0]]), is_item_for_item=False)
    return Pass(iterable)


def _omissions(dataset: Any, keys: PassKeys, stand_ins: StandIns) -> Omissions | None:
    """A script's loop needs every batch: it may count them, or keep step with other ranks or with another loader."""
    name = type(dataset).__name__
    with contextlib.suppress(TypeError, NotImplementedError):  # It may have no length.
        name += f" of {len(dataset):,}"
    return supervision.omissions(name, keys.augment, stand_ins)


def is_plain_loader(value: Any) -> bool:
    """Whether `value` is a `DataLoader` that gives its batches as torch's does."""
    cls = type(value)  # Accelerate's wrappers claim another class to `isinstance`.
    return issubclass(cls, DataLoader) and package_of(cls.__iter__) in ("torch", "torchdata")


def count_samples(item: Any) -> int:
    """How many samples an `item` has: the length of its first tensor, or else 1."""
    if isinstance(item, torch.Tensor | np.ndarray):
        return len(item) if item.ndim else 1
    parts: Iterable[Any] = ()
    if isinstance(item, list | tuple):
        parts = item
    elif isinstance(item, Mapping):
        parts = readable_values(item, item.keys())
    return next((count for count in map(count_samples, itertools.islice(parts, 8)) if count > 1), 1)
