"""A tensor as the bytes that are stored, for jobs that would spend most of their time on importing torch."""

import functools
from typing import NamedTuple

import numpy as np


class StoredType(NamedTuple):
    """A dtype that a safetensors file can hold.

    Args:
        code: Its name in such a file.
        size: The bytes of one element.
    """

    code: str
    size: int


# By torch's name for the dtype, which is also NumPy's if that has it.
STORED_TYPES = {
    "float64": StoredType("F64", 8),
    "float32": StoredType("F32", 4),
    "float16": StoredType("F16", 2),
    "bfloat16": StoredType("BF16", 2),
    "float8_e4m3fn": StoredType("F8_E4M3", 1),
    "float8_e5m2": StoredType("F8_E5M2", 1),
    "complex64": StoredType("C64", 8),
    "int64": StoredType("I64", 8),
    "int32": StoredType("I32", 4),
    "int16": StoredType("I16", 2),
    "int8": StoredType("I8", 1),
    "uint64": StoredType("U64", 8),
    "uint32": StoredType("U32", 4),
    "uint16": StoredType("U16", 2),
    "uint8": StoredType("U8", 1),
    "bool": StoredType("BOOL", 1),
}
_SLICE = 1 << 13  # Elements converted at a time. So few stay in the processor's cache, also as float64.


class RawTensor(NamedTuple):
    """A dense tensor in host memory.

    Args:
        dtype: A key of `STORED_TYPES`.
        shape: Its size in each dimension.
        data: Its bytes in row-major order, as a flat array of uint8.
    """

    dtype: str
    shape: tuple[int, ...]
    data: np.ndarray

    def bits(self) -> np.ndarray:
        """Return a flat view with an unsigned integer for each element."""
        return self.data.view(f"u{STORED_TYPES[self.dtype].size}")

    def numbers(self) -> np.ndarray:
        """Return the elements' exact values, flat. A dtype that NumPy lacks becomes a wider one."""
        if self.dtype == "bfloat16":  # It is the upper half of a float32.
            return (self.bits().astype(np.uint32) << 16).view(np.float32)
        if self.dtype == "float8_e5m2":  # It is the upper half of a float16.
            return (self.bits().astype(np.uint16) << 8).view(np.float16)
        if self.dtype == "float8_e4m3fn":
            return _e4m3_values()[self.bits()]
        return self.data.view(self.dtype)

    def slices(self) -> list["RawTensor"]:
        """Return flat views of its parts in order, each so small that a wider copy takes little memory."""
        size = STORED_TYPES[self.dtype].size
        parts = (self.data[start : start + _SLICE * size] for start in range(0, len(self.data), _SLICE * size))
        return [RawTensor(self.dtype, (len(part) // size,), part) for part in parts]

    def is_finite(self) -> bool:
        """Say whether it has neither NaN nor infinity."""
        return all(np.isfinite(part.numbers()).all() for part in self.slices())


@functools.cache
def _e4m3_values() -> np.ndarray:
    """The value of each byte: a sign, 4 bits of exponent with a bias of 7, and 3 of mantissa. It has no infinity."""
    codes = np.arange(128)
    exponent = codes >> 3
    fraction = (codes & 7) / 8
    magnitudes = np.where(exponent == 0, fraction * 2.0**-6, (1 + fraction) * 2.0 ** (exponent - 7))
    magnitudes[-1] = np.nan
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
