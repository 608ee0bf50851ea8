"""A checksum of each step's data, from which a later look can tell which sample has changed.

It is two sums over the rows of the step's batches. The first adds up a hash of each row, and the second that hash times
the row's place in the step. If one row changes, the second sum moves by its place times as much as the first, which
gives the place away. The hash depends on the place too, or equal changes to two rows would point at the one between
them. Sums can be added over the ranks, in any order.

Ledgers store these checksums, so the hash must never change.
"""

import ctypes
from collections import UserDict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from resumable.distributed.metric_reduction import Terms, Totals

_BITS = 44  # So that a float holds the sum of 512 ranks' checksums exactly.
_MODULUS = 1 << _BITS
_HEX_DIGITS = _BITS // 4
# These bound the cost.
_MOST_ROWS = 1024  # A larger micro-batch is hashed as a whole, which tells no samples apart.
_MOST_BYTES = 1 << 18  # Of a larger array, evenly spaced values of each row are hashed.
_MOST_TEXTS = 1 << 12
_MOST_VALUES = 32
_DEEPEST = 4
# They travel with the step's metrics, under names that no tag has.
_PLAIN = ("", "data")
_BY_PLACE = ("", "data by place")


class Place(NamedTuple):
    """Where a sample is in a step.

    Args:
        slot: Its micro-batch's number among those of all ranks.
        row: Its number in that micro-batch.
    """

    slot: int
    row: int


class Checksum:
    """Adds up one rank's micro-batches of a step.

    It sees the arrays, the tensors in host memory and the text in plain containers, and reads nothing from a device.
    """

    def __init__(self) -> None:
        self._plain = 0
        self._by_place = 0
        self._values_seen = 0

    def add(self, batch: Any, slot: int, size: int) -> None:
        """Take in a micro-batch, before any code can change it.

        Args:
            batch: As it comes from the loader.
            slot: Its number among the step's micro-batches on all ranks.
            size: How many samples it has.
        """
        self._values_seen = 0
        self._add(batch, slot, size, depth=0)

    def terms(self) -> Terms:
        """Return this rank's share, for `take_checksum` to find in the ranks' totals."""
        return {_PLAIN: [self._plain % _MODULUS], _BY_PLACE: [self._by_place % _MODULUS]}

    def _add(self, value: Any, slot: int, size: int, depth: int) -> None:
        if _is_array_at_hand(value):
            shape = value.shape
            has_row_for_each = len(shape) > 0 and shape[0] == size
            data = _bytes_of(value, first_axis=1 if has_row_for_each else 0)
            self._add_bytes(data, slot, size if has_row_for_each else 0)
        elif isinstance(value, str | bytes):
            self._add_bytes(_hash_of_text(value), slot, rows=0)
        elif _are_texts(value):
            self._add_bytes(b"".join(map(_hash_of_text, value)), slot, size if len(value) == size else 0)
        elif depth < _DEEPEST:
            for item in _contents(value):
                if self._values_seen >= _MOST_VALUES:
                    return
                self._values_seen += 1
                self._add(item, slot, size, depth + 1)

    def _add_bytes(self, data: bytes, slot: int, rows: int) -> None:
        """`rows` is the number of samples that the `data` is evenly divided among, or 0 if it is no one sample's."""
        if not data:
            return
        first_number = _number_of(slot, row=0)
        salt = self._values_seen << 48
        if not 0 < rows <= _MOST_ROWS:
            self._plain += xxh3_64_intdigest(data, salt + first_number)
            return
        width = len(data) // rows
        for number, start in enumerate(range(0, len(data), width), first_number):
            row_hash = xxh3_64_intdigest(data[start : start + width], salt + number)
            self._plain += row_hash
            self._by_place += number * row_hash


def take_checksum(totals: Totals) -> str | None:
    """Remove the step's checksum from the ranks' `totals`, and return it as text. None if no data was seen."""
    plain = int(totals.pop(_PLAIN, 0)) % _MODULUS
    by_place = int(totals.pop(_BY_PLACE, 0)) % _MODULUS
    both = (plain << _BITS) | by_place
    return both.to_bytes(2 * _BITS // 8).hex() if both else None


def changed_place(before: str, now: str, places: Iterable[Place]) -> Place | None:
    """Find the sample whose change explains two checksums of a step. None if no single one does.

    Args:
        before: One result of `take_checksum`.
        now: Another, which differs from it.
        places: Those of all the step's samples.
    """
    plain = int(now[:_HEX_DIGITS], 16) - int(before[:_HEX_DIGITS], 16)
    by_place = int(now[_HEX_DIGITS:], 16) - int(before[_HEX_DIGITS:], 16)
    told_apart = (place for place in places if place.row < _MOST_ROWS)
    fitting = [place for place in told_apart if (_number_of(*place) * plain - by_place) % _MODULUS == 0]
    return fitting[0] if len(fitting) == 1 else None


def _number_of(slot: int, row: int) -> int:
    return 1 + slot * _MOST_ROWS + row  # 0 is left for what belongs to no one sample.


def _contents(value: Any) -> Iterable[Any]:
    """Any other mapping may do work when it is read, which the script has not asked for."""
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, UserDict):  # Such as a tokenizer's result.
        value = value.data
    return dict.values(value) if isinstance(value, dict) else ()


def _is_array_at_hand(value: Any) -> bool:
    if type(value) is torch.Tensor:
        return value.is_cpu and value.layout is torch.strided and not (value.is_nested or value.is_quantized)
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"


def _bytes_of(array: Any, first_axis: int) -> bytes:
    """Those of an array or a tensor, row by row. If there are too many, the axes from the `first_axis` are thinned."""
    # Unlike reshaping, slicing copies nothing, whatever the strides.
    while array.nbytes > _MOST_BYTES and max(array.shape[first_axis:], default=1) > 1:
        longest = max(range(first_axis, array.ndim), key=array.shape.__getitem__)
        array = array[(slice(None),) * longest + (slice(None, None, 3),)]
    if isinstance(array, np.ndarray):
        return array.tobytes()
    # Not through `numpy()`, which is slower, lacks some dtypes, and stops the script from resizing the tensor.
    tensor = array.contiguous()
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes) if tensor.data_ptr() else b""


def _are_texts(value: Any) -> bool:
    if not (isinstance(value, list | tuple) and 0 < len(value) <= _MOST_TEXTS):
        return False
    return isinstance(value[0], str | bytes) and all(isinstance(item, str | bytes) for item in value)


def _hash_of_text(text: str | bytes) -> bytes:
    return xxh3_64_digest(text if isinstance(text, bytes) else text.encode(errors="surrogatepass"))
