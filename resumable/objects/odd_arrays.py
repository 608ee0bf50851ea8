"""NumPy arrays that a checkpoint cannot hold as they are: of objects, of records, or mapped from a file."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xxhash

from resumable.objects.walk import LONGEST_CONTAINER, Node
from resumable.objects.watch import are_identical
from resumable.storage.bundle.state_tree import digest, is_storable

_MOST_BYTES_HASHED = 1 << 28
_RECORDS_AND_OBJECTS = "VO"


def is_odd_array(value: Any) -> bool:
    """Whether `value` is such an array, and can be written to."""
    if not isinstance(value, np.ndarray) or not value.flags.writeable:
        return False
    return type(value) is np.memmap or value.dtype.kind in _RECORDS_AND_OBJECTS


def contents_of(array: Any, pack: Callable[[Any], Any]) -> dict[str, Any]:
    """What an `array` holds, as plain data. Objects go through `pack`."""
    if array.dtype.hasobject:
        return {"size": array.size, "objects": [pack(each) for each in array.ravel().tolist()]}
    return {"size": array.size, "bytes": _bytes_of(array)}


def fill(array: Any, contents: dict[str, Any], unpack: Callable[[Any], Any]) -> None:
    """Give an `array` the `contents` from `contents_of`. Objects go through `unpack`."""
    if "bytes" in contents:
        array[...] = contents["bytes"].view(array.dtype).reshape(array.shape)
        return
    for index, packed in zip(np.ndindex(array.shape), contents["objects"], strict=True):
        array[index] = unpack(packed)


class OddArrayTrace:
    """Enough of such an array to see whether it has changed. A very large one is probably data, and is sampled.

    Args:
        node: The array.
        may_be_data: Whether to take objects that cannot be compared for unchanged, as long as they are the same ones.
    """

    def __init__(self, node: Node, may_be_data: bool = False) -> None:
        self._may_be_data = may_be_data
        self.node = node
        self._objects = self._present_objects()
        self._hash = self._present_hash()

    def differs(self) -> bool:
        """Whether it holds something else, or objects of which that cannot be told."""
        present = self._present_hash()
        return present is None or present != self._hash or not are_identical(self._present_objects(), self._objects)

    def _present_objects(self) -> list[Any]:
        array = self.node.value
        return array.ravel().tolist() if array.dtype.kind == "O" else []

    def _present_hash(self) -> str | None:
        values = self.node.value.reshape(-1)
        if not values.dtype.hasobject:
            return xxhash.xxh3_64_hexdigest(_bytes_of(values[:: 1 + values.nbytes // _MOST_BYTES_HASHED]).data)
        sample = values[:: 1 + len(values) // LONGEST_CONTAINER].tolist()
        if is_storable(sample):
            return digest(sample)
        return "" if self._may_be_data else None


def _bytes_of(array: Any) -> Any:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
