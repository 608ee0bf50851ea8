"""A checksum of each step's data, from which a later look can tell which sample has changed.

It is two sums over the rows of the step's batches. The first adds up a hash of each row, and the second that hash times
the row's place in the step. If one row changes, the second sum moves by its place times as much as the first, which
gives the place away. The hash depends on the place too, or equal changes to two rows would point at the one between
them. Sums can be added over the ranks, in any order.

Ledgers store these checksums, so the hash must never change.
"""

import functools
from collections import UserDict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from resumable.distributed.metric_reduction import Terms, Totals

_BITS = 44  # So that a float holds the sum of 512 ranks' checksums exactly.
_MODULUS = 1 << _BITS
_HEX_DIGITS = _BITS // 4
_PLACES_IN_A_SLOT = 4099  # A prime. In a larger micro-batch, a place may stand for two samples.
# These bound the cost. Of a larger array, evenly spaced values of each row are hashed.
_MOST_BYTES = 1 << 18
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
        if (rows := _as_rows(value, size)) is not None:
            self._add_rows(rows, slot, size)
        elif depth < _DEEPEST:
            for item in _contents(value):
                if self._values_seen >= _MOST_VALUES:
                    return
                self._values_seen += 1
                self._add(item, slot, size, depth + 1)

    def _add_rows(self, rows: NDArray[Any], slot: int, size: int) -> None:
        words = np.ascontiguousarray(rows).view(f"u{min(rows.itemsize, 4)}")
        count, columns = words.shape
        plain, by_row = (_row_weights(count) @ (words @ _column_weights()[:columns])).tolist()
        factor = _factor(slot, self._values_seen)
        self._plain += factor * plain
        if count == size:
            self._by_place += factor * (_number_of(Place(slot, 0)) * plain + by_row)


def take_checksum(totals: Totals) -> str | None:
    """Remove the step's checksum from the ranks' `totals`, and return it as text. None if no data was seen."""
    plain = int(totals.pop(_PLAIN, 0)) % _MODULUS
    by_place = int(totals.pop(_BY_PLACE, 0)) % _MODULUS
    return f"{plain:0{_HEX_DIGITS}x}{by_place:0{_HEX_DIGITS}x}" if plain or by_place else None


def changed_place(before: str, now: str, places: Iterable[Place]) -> Place | None:
    """Find the sample whose change explains two checksums of a step. None if no single one does.

    Args:
        before: One result of `take_checksum`.
        now: Another, which differs from it.
        places: Those of all the step's samples.
    """
    plain = int(now[:_HEX_DIGITS], 16) - int(before[:_HEX_DIGITS], 16)
    by_place = int(now[_HEX_DIGITS:], 16) - int(before[_HEX_DIGITS:], 16)
    fitting = [place for place in places if (_number_of(place) * plain - by_place) % _MODULUS == 0]
    return fitting[0] if len(fitting) == 1 else None


def _number_of(place: Place) -> int:
    return 1 + place.slot * _PLACES_IN_A_SLOT + place.row  # 0 is left for what belongs to no one sample.


def _contents(value: Any) -> Iterable[Any]:
    """Any other mapping may do work when it is read, which the script has not asked for."""
    if isinstance(value, UserDict):  # Such as a tokenizer's result.
        value = value.data
    if isinstance(value, dict):
        return dict.values(value)
    return value if isinstance(value, list | tuple) else ()


def _as_rows(value: Any, size: int) -> NDArray[Any] | None:
    """Its numbers or its texts' hashes, if it has any: in a row for each of `size` samples, or else in one."""
    array: Any = _hashes_of_texts(value) if isinstance(value, str | bytes | list | tuple) else value
    if not _is_at_hand(array):
        return None
    has_row_for_each = array.ndim > 0 and len(array) == size
    array = _thinned(array, first_axis=1 if has_row_for_each else 0)
    if isinstance(array, torch.Tensor):
        try:
            array = (array.view(torch.int16) if array.dtype is torch.bfloat16 else array).numpy(force=True)
        except (TypeError, RuntimeError):  # NumPy has no such dtype.
            return None
    return np.asarray(array).reshape(size if has_row_for_each else 1, -1) if array.size else None


def _is_at_hand(value: Any) -> bool:
    if type(value) is torch.Tensor:
        return value.is_cpu and value.layout is torch.strided and not (value.is_nested or value.is_quantized)
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"


def _thinned(array: Any, first_axis: int) -> Any:
    """A view that is small enough. Unlike reshaping, slicing copies nothing, whatever the strides."""
    while array.nbytes > _MOST_BYTES and max(array.shape[first_axis:], default=1) > 1:
        longest = max(range(first_axis, array.ndim), key=array.shape.__getitem__)
        array = array[(slice(None),) * longest + (slice(None, None, 3),)]
    return array


def _hashes_of_texts(value: Any) -> NDArray[np.uint32] | None:
    if isinstance(value, str | bytes):
        return np.array(_hash_of_text(value), np.uint32)
    are_texts = 0 < len(value) <= _MOST_TEXTS and all(isinstance(item, str | bytes) for item in value)
    return np.array(list(map(_hash_of_text, value)), np.uint32) if are_texts else None


def _hash_of_text(text: str | bytes) -> int:
    return xxhash.xxh32_intdigest(text if isinstance(text, bytes) else text.encode(errors="surrogatepass"))


def _odd_numbers(count: int, seed: int) -> NDArray[np.uint64]:
    """They look random: the cubes of a sequence with the golden ratio's step, with their halves mixed."""
    numbers = np.arange(count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    cubes = numbers * numbers * numbers
    return (cubes ^ (cubes >> np.uint64(32))) | np.uint64(1)


@functools.cache
def _column_weights() -> NDArray[np.uint64]:
    return _odd_numbers(_MOST_BYTES, seed=0x243F6A8885A308D3)


@functools.lru_cache(64)
def _row_weights(rows: int) -> NDArray[np.uint64]:
    """For the two sums: a weight for each row, and that times the row's number."""
    weights = _odd_numbers(rows, seed=0x13198A2E03707344)
    return np.stack([weights, weights * np.arange(rows, dtype=np.uint64)])


@functools.lru_cache(4096)
def _factor(slot: int, array_number: int) -> int:
    return xxhash.xxh3_64_intdigest(f"{slot} {array_number}".encode()) | 1
