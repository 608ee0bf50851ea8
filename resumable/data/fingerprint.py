"""A fingerprint of one batch, to notice at a resume that the data has changed.

A bundle holds that of the batch which comes next, so the check reads no sample that the run would not read anyway.
"""

import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from types import ModuleType
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch.utils.data import Dataset

from resumable.storage.bundle.state_tree import digest

Fingerprint = dict[str, Any]

# Other hardware may compute the same features with other rounding, which is not a change of data.
_TOLERANCE = 1e-4
# An object may point at far more than its batch, so it is only followed this far.
_DEEPEST_OBJECT = 3
_MOST_VALUES = 1 << 18


def fingerprint(batch: Any) -> Fingerprint:
    """Sum up a batch of any make.

    Shapes, integers and text are hashed. Each float tensor gives its size, and a sum that depends on its order.
    Python floats and the contents of other objects are summed up apart, under "extra", as they may also hold
    something that is no data, such as the time that loading took.
    """
    core = _Summary()
    extra = _Summary()
    for value in core.add(batch):
        extra.add_other(value, depth=1)
    return core.result() | ({"extra": extra.result()} if extra.count else {})


def same(saved: Fingerprint, present: Fingerprint) -> bool:
    """Whether two fingerprints are of the same data, as far as both have recorded it."""
    both_have_extra = "extra" in saved and "extra" in present
    return same_core(saved, present) and (not both_have_extra or same_core(saved["extra"], present["extra"]))


def same_core(saved: Fingerprint, present: Fingerprint) -> bool:
    """Like `same`, for the tensors, integers and text in plain containers."""
    return saved["exact"] == present["exact"] and all(
        max(abs(size - new_size), abs(wave - new_wave)) <= _TOLERANCE * size
        for (size, wave), (new_size, new_wave) in zip(saved["floats"], present["floats"], strict=False)
    )


class _Summary:
    def __init__(self) -> None:
        self.count = 0  # Of the values given to `add_other`.
        self._exact = xxhash.xxh3_64()
        self._tensors: list[list[float]] = []
        self._floats: list[float] = []

    def add(self, value: Any) -> list[Any]:
        """Take in tensors, integers and text, also in plain containers. Returns the values that are none of these."""
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            value = torch.from_numpy(np.array(value))
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
            self._add_tensor(value)
        elif isinstance(value, str | bytes | int):
            self._exact.update(ascii(value).encode())
        elif isinstance(value, Mapping):
            return self.add([value[key] for key in sorted(value, key=str)])
        elif isinstance(value, list | tuple):
            return [other for item in value for other in self.add(item)]
        elif is_dataclass(value) and not isinstance(value, type):
            return self.add([getattr(value, field.name) for field in fields(value)])
        elif value is not None:
            return [value]
        return []

    def add_other(self, value: Any, depth: int) -> None:
        """Take in what `add` has returned."""
        self.count += 1
        if isinstance(value, float):
            self._floats.append(value)
        elif depth <= _DEEPEST_OBJECT and self.count <= _MOST_VALUES:
            try:
                others = self.add(_contents(value))
            except Exception:  # Looking into a user's object must never cost a save.
                return
            for other in others:
                self.add_other(other, depth + 1)

    def result(self) -> Fingerprint:
        floats = [_size_and_wave(np.nan_to_num(self._floats, nan=0, posinf=0, neginf=0))] if self._floats else []
        return {"exact": self._exact.hexdigest(), "floats": self._tensors + floats}

    def _add_tensor(self, tensor: torch.Tensor) -> None:
        self._exact.update(repr(tuple(tensor.shape)).encode())
        if tensor.is_floating_point() or tensor.is_complex():
            numbers = tensor.detach().real.cpu().double().flatten().nan_to_num(0, 0, 0)
            self._tensors.append(_size_and_wave(numbers.numpy()))
        else:
            self._exact.update(digest(tensor).encode())


def _size_and_wave(numbers: NDArray[np.float64]) -> list[float]:
    numbers = numbers.clip(-1e30, 1e30)
    wave = np.sin(np.arange(1, len(numbers) + 1))
    return [math.sqrt(np.square(numbers).sum()), float((numbers * wave).sum())]


def _contents(value: Any) -> Any:
    """The data in an object, as plain containers."""
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            return list(value.unbind())
        entries = value.to_sparse_coo().coalesce()
        return [entries.indices(), entries.values()]
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(item for item in value if isinstance(item, str | int | float))
    if hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__"):  # An image, or a data frame.
        return np.asarray(value)
    if isinstance(value, Dataset | torch.nn.Module | ModuleType | type):
        return None
    slots = [name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ())]
    return {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
