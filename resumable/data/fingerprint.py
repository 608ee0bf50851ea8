"""A fingerprint of one batch, to notice at a resume that the data has changed.

A checkpoint holds the fingerprint of the batch that comes next, so the check reads no sample that the run would not
read anyway. A fingerprint is a JSON object with these keys:

- "exact": a hash of the shapes, integers and text.
- "floats": two sums for each float tensor, which are compared with a tolerance.
- "extra": the same two keys for Python floats and the contents of other objects, if the batch has any.

Stored runs depend on every bit of "exact" and "floats".
"""

import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from resumable.data.object_contents import contents_of, is_lazy, readable_values
from resumable.storage.bundle.state_tree import digest

Fingerprint = dict[str, Any]

# Other hardware may compute the same features with other rounding, which is not a change of data.
_TOLERANCE = 1e-4
# An object may point at far more than its batch, so it is only followed this far.
_DEEPEST_OBJECT = 3
_MOST_VALUES = 1 << 18


def fingerprint(batch: Any) -> Fingerprint:
    """Summarize a batch of any structure.

    Python floats and the contents of other objects are summarized apart, under "extra", as they may also hold
    something that is not data, such as the time that loading took.

    This reads every value of a lazy batch. For one that the script will get, call `harmless_fingerprint` instead.

    Args:
        batch: What the collate function returned.
    """
    result = _summarize(batch, reads_lazy_parts=True)
    assert result
    return result


def fingerprint_unless_lazy(batch: Any) -> Fingerprint | None:
    """Like `fingerprint`, but give None if reading the `batch` would run the user's own code."""
    return _summarize(batch, reads_lazy_parts=False)


def same(saved: Fingerprint, present: Fingerprint) -> bool:
    """Tell whether two fingerprints are of the same data, as far as both have recorded it.

    Args:
        saved: The fingerprint from the checkpoint. One from an earlier release has no "extra".
        present: The fingerprint of the batch as it is loaded now.
    """
    if not same_core(saved, present):
        return False
    if "extra" in saved and "extra" in present:
        return same_core(saved["extra"], present["extra"])
    return True


def same_core(saved: Fingerprint, present: Fingerprint) -> bool:
    """Like `same`, but only for the tensors, integers and text in plain containers.

    Args:
        saved: The fingerprint from the checkpoint.
        present: The fingerprint of the batch as it is loaded now.
    """
    if saved["exact"] != present["exact"]:
        return False
    return all(map(_are_close, saved["floats"], present["floats"]))


def steady_part(first: Fingerprint, second: Fingerprint) -> Fingerprint | None:
    """Return what two loads of one batch agree on, or None if even their tensors differ.

    Args:
        first: The fingerprint from one load.
        second: The fingerprint from the next.
    """
    if first == second:
        return first
    if not same_core(first, second):
        return None
    return {"exact": first["exact"], "floats": first["floats"]}


def _summarize(batch: Any, reads_lazy_parts: bool) -> Fingerprint | None:
    core = _Summary(reads_lazy_parts)
    extra = _Summary(reads_lazy_parts)
    for value in core.add(batch):
        extra.add_other(value, depth=1)
    if core.lacks_lazy_parts or extra.lacks_lazy_parts:
        return None
    result = core.result()
    if extra.other_count:
        result["extra"] = extra.result()
    return result


def _are_close(saved_sums: list[float], present_sums: list[float]) -> bool:
    saved_norm, saved_wave = saved_sums
    present_norm, present_wave = present_sums
    difference = max(abs(saved_norm - present_norm), abs(saved_wave - present_wave))
    return difference <= _TOLERANCE * saved_norm


class _Summary:
    """Collects the "exact" and "floats" keys of a fingerprint."""

    def __init__(self, reads_lazy_parts: bool) -> None:
        self.lacks_lazy_parts = False  # Whether a lazy part was met and left unread.
        self.other_count = 0  # How many values were given to `add_other`.
        self._reads_lazy_parts = reads_lazy_parts
        self._exact = xxhash.xxh3_64()
        self._tensor_sums: list[list[float]] = []
        self._python_floats: list[float] = []

    def add(self, value: Any) -> list[Any]:
        """Take in tensors, integers and text, also in plain containers. Returns the values that are none of these."""
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            value = torch.from_numpy(np.array(value))
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
            self._add_tensor(value)
        elif isinstance(value, str | bytes | int):
            self._exact.update(ascii(value).encode())
        elif not self._reads_lazy_parts and is_lazy(value):
            self.lacks_lazy_parts = True
        elif isinstance(value, Mapping):
            keys = sorted(value.keys(), key=str)  # Iterating over a TensorDict would give its rows.
            values = list(readable_values(value, keys))
            # If none can be read, its attributes must tell it from other batches.
            return [value] if keys and not values else self.add(values)
        elif isinstance(value, list | tuple):
            others = []
            for item in value:
                others += self.add(item)
            return others
        elif is_dataclass(value) and not isinstance(value, type):
            return self.add([getattr(value, field.name) for field in fields(value)])
        elif value is not None:
            return [value]
        return []

    def add_other(self, value: Any, depth: int) -> None:
        """Take in a value that `add` has returned, which was found `depth` objects deep."""
        self.other_count += 1
        if isinstance(value, float):
            self._python_floats.append(value)
        elif depth <= _DEEPEST_OBJECT and self.other_count <= _MOST_VALUES:
            try:
                others = self.add(contents_of(value))
            except Exception:  # Looking into a user's object must never cost a save.
                return
            for other in others:
                self.add_other(other, depth + 1)

    def result(self) -> Fingerprint:
        """Return the summary of all that was taken in."""
        sums = list(self._tensor_sums)
        if self._python_floats:
            finite = np.nan_to_num(self._python_floats, nan=0, posinf=0, neginf=0)
            sums.append(_norm_and_wave(finite))
        return {"exact": self._exact.hexdigest(), "floats": sums}

    def _add_tensor(self, tensor: torch.Tensor) -> None:
        self._exact.update(repr(tuple(tensor.shape)).encode())
        if tensor.is_floating_point() or tensor.is_complex():
            numbers = tensor.detach().real.cpu().double().flatten().nan_to_num(0, 0, 0)
            self._tensor_sums.append(_norm_and_wave(numbers.numpy()))
        else:
            self._exact.update(digest(tensor).encode())


def _norm_and_wave(numbers: NDArray[np.float64]) -> list[float]:
    """Return the Euclidean norm, and a sum weighted by a sine wave, which also depends on the numbers' order."""
    numbers = numbers.clip(-1e30, 1e30)
    norm = math.sqrt(np.square(numbers).sum())
    wave = np.sin(np.arange(1, len(numbers) + 1))
    return [norm, float((numbers * wave).sum())]
