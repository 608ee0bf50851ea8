"""A checksum of each step's data, from which a later look can tell which sample has changed.

It is two sums over the rows of the step's batches. The first adds up a hash of each row, and the second that hash times
the row's place in the step. If one row changes, the second sum moves by its place times as much as the first, which
gives the place away. Sums can also be added over the ranks, in any order.

Ledgers store these checksums, so the hash must never change.
"""

import functools
from collections.abc import Iterable, Mapping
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
_MOST_WORDS = 1 << 16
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
        if (array := _as_array(value)) is not None:
            self._add_array(array, slot, size)
        elif isinstance(value, list | tuple | Mapping) and depth < _DEEPEST:
            for item in value.values() if isinstance(value, Mapping) else value:
                if self._values_seen >= _MOST_VALUES:
                    return
                self._values_seen += 1
                self._add(item, slot, size, depth + 1)

    def _add_array(self, array: NDArray[Any], slot: int, size: int) -> None:
        has_row_for_each = array.ndim > 0 and len(array) == size
        words = _words(array.reshape(size if has_row_for_each else 1, -1))
        rows, columns = words.shape
        plain, by_row = (_row_weights(rows) @ (words @ _column_weights()[:columns])).tolist()
        factor = 2 * self._values_seen + 1  # So that the same change in two arrays cannot cancel out.
        self._plain += factor * plain
        if has_row_for_each:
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


def _as_array(value: Any) -> NDArray[Any] | None:
    """Its numbers, or the hashes of its texts. None if it has neither, or if they are not at hand."""
    if type(value) is torch.Tensor:
        if not value.is_cpu:
            return None
        try:
            value = (value.view(torch.int16) if value.dtype is torch.bfloat16 else value).numpy(force=True)
        except (TypeError, RuntimeError):  # NumPy has no such dtype or layout.
            return None
    if isinstance(value, np.ndarray):
        return np.asarray(value) if value.size and value.dtype.kind in "biufc" else None
    if isinstance(value, str | bytes):
        return np.array(_hash_of_text(value), np.uint32)
    if isinstance(value, list | tuple) and value and isinstance(value[0], str | bytes):
        are_texts = all(isinstance(item, str | bytes) for item in value)
        return np.array(list(map(_hash_of_text, value)), np.uint32) if are_texts else None
    return None


def _hash_of_text(text: str | bytes) -> int:
    return xxhash.xxh32_intdigest(text if isinstance(text, bytes) else text.encode(errors="surrogatepass"))


def _words(rows: NDArray[Any]) -> NDArray[Any]:
    """The bits of each row, as unsigned integers of up to 32 bits."""
    word_size = min(rows.itemsize, 4)
    count = rows.nbytes // word_size
    if count > _MOST_WORDS:
        spacing = count // (_MOST_WORDS - 4) + 1
        rows = rows[:, :: spacing | 1]  # An odd one does not keep to one column or one channel of an image.
    return np.ascontiguousarray(rows).view(f"u{word_size}")


@functools.cache
def _column_weights() -> NDArray[np.uint64]:
    """Odd numbers that look random: the cubes of a sequence with the golden ratio's step, with their halves mixed."""
    numbers = np.arange(1, _MOST_WORDS + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    cubes = numbers * numbers * numbers
    return (cubes ^ (cubes >> np.uint64(32))) | np.uint64(1)


@functools.lru_cache(64)
def _row_weights(rows: int) -> NDArray[np.uint64]:
    """For the two sums: ones, and the rows' numbers."""
    return np.stack([np.ones(rows, np.uint64), np.arange(rows, dtype=np.uint64)])
