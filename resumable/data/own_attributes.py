"""What a sampler or a stream has changed in itself, such as a counter of epochs or a list that it shuffles in place.

The next epoch's order may depend on it, so a checkpoint holds it as it was when the present epoch began.
"""

import contextlib
import copy
import operator
import pickle
import types
from collections import deque
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from resumable.objects import generators
from resumable.objects.ownership import is_users
from resumable.objects.slots import Variables
from resumable.storage.bundle.state_tree import is_storable

# An attribute that is larger is taken for data, which the script loads again.
_LARGEST_BYTES = 256 << 20
_MOST_PARTS = 100


class OwnAttributes:
    """The plain attributes of an object, and of the iterables inside it, as the script has built them.

    Args:
        root: The sampler or the stream.
        apart_from: Objects not to look into, such as the sampler's data set.
    """

    def __init__(self, root: Any, apart_from: Iterable[Any] = ()) -> None:
        self._elsewhere = set(map(id, apart_from))
        self._holders = dict(parts_of(root, self._elsewhere))
        self._built = {key: _hash_of(value) for key, value in self._attributes()}
        others = {key: value for key, value in self._attributes() if self._built[key] is None}
        self._elsewhere |= set(map(id, others.values()))
        # Of a list of other things, such as paths, only the order is kept. Each stands beside a copy of itself.
        self._lists = {f"{key} order": (value, list(value)) for key, value in others.items() if type(value) is list}

    def changes(self, also: Container[str] = ()) -> dict[str, Any]:
        """Copies of the attributes that differ from what they were, by their paths, and `also` of those with some."""
        copies = {}
        for key, value in self._attributes():
            if key in also or _hash_of(value) not in (None, self._built.get(key)):
                copies[key] = _copy_of(value)
        for key, (present, built) in self._lists.items():
            if len(present) == len(built) and not all(map(operator.is_, present, built)):
                places = {id(item): place for place, item in enumerate(built)}
                if all(id(item) in places for item in present):
                    copies[key] = [places[id(item)] for item in present]
        return {key: value for key, value in copies.items() if is_storable(value)}

    def everything(self) -> dict[str, Any]:
        """Copies of all the attributes that were plain data, by their paths. Ask before any has changed."""
        orders = {key: range(len(built)) for key, (_, built) in self._lists.items()}
        return {key: _copy_of(value) for key, value in self._attributes()} | orders

    def restore(self, changes: Mapping[str, Any]) -> None:
        """Give the attributes the values in some `changes`. That is done in place where it can be."""
        for key, saved in changes.items():
            path, _, name = key.rpartition(".")
            if key in self._lists:
                present, built = self._lists[key]
                if len(saved) == len(built):
                    present[:] = [built[place] for place in saved]
            elif path in self._holders and name.isidentifier():
                _assign(vars(self._holders[path]), name, saved)

    def _attributes(self) -> Iterator[tuple[str, Any]]:
        for path, holder in self._holders.items():
            for name, value in vars(holder).items():
                if id(value) not in self._elsewhere:
                    yield f"{path}.{name}", value


@contextlib.contextmanager
def left_as_it_is(root: Any, apart_from: Iterable[Any] = ()) -> Iterator[None]:
    """Take back what the block changes in a validation's sampler or stream, which is `root`, `apart_from` its data."""
    attributes = OwnAttributes(root, apart_from)
    before = attributes.everything()
    try:
        yield
    finally:
        attributes.restore({key: before[key] for key in attributes.changes() if key in before})


def parts_of(root: Any, elsewhere: Iterable[int] = ()) -> Iterator[tuple[str, Any]]:
    """Yield `root` and each iterable object inside it, after its path, but none whose id is among those `elsewhere`."""
    seen = set(elsewhere)
    pending = [("", root)]
    while pending:
        path, value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if type(value) in (list, tuple, dict) and len(value) <= _MOST_PARTS:
            items = value.values() if isinstance(value, dict) else value
            pending += [(f"{path}.{number}", item) for number, item in enumerate(items)]
        elif isinstance(value, types.FunctionType) and is_users(value):  # A generator function may hold a stream.
            pending += [(f"{path}.{name}", item) for name, item in Variables(value).followed().items()]
        elif _is_part(value):
            yield path, value
            pending += [(f"{path}.{name}", item) for name, item in vars(value).items()]


def _is_part(value: Any) -> bool:
    if not hasattr(type(value), "__iter__") or not hasattr(value, "__dict__"):
        return False
    if isinstance(value, torch.nn.Module | torch.Tensor | np.ndarray | Mapping):
        return False
    is_torchs = isinstance(value, torch.utils.data.IterableDataset | torch.utils.data.DataLoader)
    return is_torchs or is_users(type(value)) or not hasattr(value, "__getitem__")


def _is_generator(value: Any) -> bool:
    return generators.is_generator_class(type(value)) and not generators.is_global(value)


def _copy_of(value: Any) -> Any:
    return generators.state_of(value) if _is_generator(value) else copy.deepcopy(value)


def _assign(attributes: dict[str, Any], name: str, saved: Any) -> None:
    present: Any = attributes.get(name)
    if _is_generator(present):
        generators.set_state(present, saved)
    elif _fits_into(present, saved):
        present[... if hasattr(present, "shape") else slice(None)] = copy.deepcopy(saved)
    else:
        attributes[name] = copy.deepcopy(saved)


def _fits_into(present: Any, saved: Any) -> bool:
    if type(present) is not type(saved):
        return False
    if isinstance(present, torch.Tensor | np.ndarray):
        return present.shape == saved.shape and present.dtype == saved.dtype
    return isinstance(present, list)


def _hash_of(value: Any) -> int | None:
    """None if it is no plain data, or too much of it."""
    hasher = _PlainHasher()
    try:
        _PlainPickler(hasher, protocol=5).dump(generators.state_of(value) if _is_generator(value) else value)
    except (_NotPlain, pickle.PicklingError, RecursionError):
        return None
    return hasher.checksum.intdigest()


class _NotPlain(Exception):
    pass


class _PlainHasher:
    def __init__(self) -> None:
        self.checksum = xxhash.xxh3_64()
        self._size = 0

    def write(self, data: Any) -> None:
        self._size += memoryview(data).nbytes
        if self._size > _LARGEST_BYTES:
            raise _NotPlain
        self.checksum.update(data)


class _PlainPickler(pickle.Pickler):
    """pickle goes through a long list many times faster than Python can. Nothing loads what this writes."""

    def reducer_override(self, value: Any) -> Any:
        """Is asked for all but the built-in numbers, text and containers."""
        if value is list:
            return NotImplemented
        if type(value) is torch.Tensor and value.layout == torch.strided and value.nbytes <= _LARGEST_BYTES:
            return list, (tuple(value.shape), value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy())
        if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.nbytes <= _LARGEST_BYTES:
            return list, (value.shape, value.tobytes())
        if isinstance(value, np.generic):
            return list, (value.item(),)
        if isinstance(value, dict):
            return list, (list(value.items()),)
        if isinstance(value, deque | tuple):
            return list, (list(value),)
        raise _NotPlain
