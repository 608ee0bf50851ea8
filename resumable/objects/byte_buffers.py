"""Python's own flat arrays: `bytearray` and `array.array`."""

import array
from typing import Any

import numpy as np
import xxhash

from resumable.objects.walk import Node


def is_byte_buffer(value: Any) -> bool:
    """Whether `value` is one."""
    return type(value) in (bytearray, array.array)


def bytes_in(buffer: Any) -> Any:
    """A copy of what a `buffer` holds, as a NumPy array of bytes."""
    return np.frombuffer(bytearray(buffer), np.uint8)


def fill(buffer: Any, values: Any) -> None:
    """Give a `buffer` the `values` from `bytes_in`, in place."""
    content = values.tobytes()
    buffer[:] = content if isinstance(buffer, bytearray) else array.array(buffer.typecode, content)


class BufferHash:
    """A hash of what such an array held.

    Args:
        node: The array.
    """

    def __init__(self, node: Node) -> None:
        self.node = node
        self._hash = xxhash.xxh3_128_digest(node.value)

    def differs(self) -> bool:
        """Whether it holds something else."""
        return xxhash.xxh3_128_digest(self.node.value) != self._hash
