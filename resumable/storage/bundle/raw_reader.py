"""Reading a bundle without torch: its structure, and its tensors as bytes. `reader.py` builds on this."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from resumable import garbage_collection
from resumable.errors import DamagedBundle
from resumable.storage.bundle import encoded_tree, safetensors_file
from resumable.storage.bundle.encoded_tree import Place, describe
from resumable.storage.bundle.manifest import IO_THREADS, LARGEST_JSON, Manifest, well_formed
from resumable.storage.bundle.pieces import covers, overlapping
from resumable.storage.bundle.raw_tensor import STORED_TYPES, RawTensor
from resumable.storage.files import read_bytes
from resumable.storage.retry import with_retries

K = TypeVar("K")

# Small tensors are read and worked on together, up to this size, as the time for each would otherwise dwarf the work.
_BATCH_BYTES = 1 << 20


def is_compared(key: str) -> bool:
    """Whether an entry of a checkpoint is the same in two runs that have the same bits.

    What a run has found by itself may hold the time. And which objects were changed in place depends on the starts.
    What has been compiled depends on the validations too.

    Args:
        key: The entry's key, at the top of the state or of a rank's own part.
    """
    return not key.startswith(("found.", "members.", "compiled."))


class RawBundle:
    """A stored checkpoint, open for reading. Opening it checks its files against the manifest.

    Args:
        folder: The bundle's folder.
        rank: This rank, if several share the work of checking.
        ranks: How many share it. Each must learn that the others found no fault before it loads anything.

    Raises:
        DamagedBundle: A file is missing or corrupt.
        NewerFormat: A later release has written it.
    """

    @garbage_collection.paused()
    def __init__(self, folder: Path, rank: int = 0, ranks: int = 1) -> None:
        self.manifest = Manifest.read(folder)
        self.manifest.verify(rank, ranks)
        self._size = self.manifest.size
        self._headers: safetensors_file.Headers = {}
        path = self.manifest.path(self.manifest.state_file)
        try:
            with well_formed(path):
                self._tree = json.loads(read_bytes(path, LARGEST_JSON))
        except FileNotFoundError:
            raise DamagedBundle(f"{path} is missing") from None

    def keys(self, *place: str) -> list[str]:
        """The keys of a mapping in the state, or none if nothing is there.

        Args:
            *place: The keys that lead there from the top of the state.
        """
        try:
            return list(encoded_tree.children(self.node(place)))
        except KeyError:
            return []

    def node(self, place: Sequence[str]) -> Any:
        """A part of the state, still encoded. `encoded_tree` looks into it.

        Args:
            place: The keys that lead there from the top of the state.

        Raises:
            KeyError: Nothing is there.
        """
        node = self._tree
        for key in place:
            node = encoded_tree.children(node)[key]
        return node

    def leaves(self) -> Iterator[tuple[Place, Any]]:
        """Every plain value and every tensor's node that `is_compared`, each with its place. No tensor is read."""
        for place, leaf in encoded_tree.leaves(self._tree):
            key = place[2:3] if place[:1] == ("ranks",) else place[:1]
            if all(is_compared(str(each)) for each in key):
                yield place, leaf

    def entries(self, *keys: str) -> Iterator[Any]:
        """The nodes under some keys, at the top of the state and in each rank's own part.

        Args:
            *keys: Such as "found.script".
        """
        for place in (), *(("ranks", rank) for rank in self.keys("ranks")):
            yield from (node for key, node in encoded_tree.children(self.node(place)).items() if key in keys)

    def read_joined(self, nodes: Mapping[Place, Any]) -> np.ndarray:
        """Read the bytes of several tensors into one flat array, one tensor after another.

        Args:
            nodes: The tensors' nodes, by their places. Use `batches` to choose them.

        Raises:
            DamagedBundle: The stored state is corrupt.
        """
        with well_formed(self.manifest.folder):
            sizes = [self._checked_size(place, node) for place, node in nodes.items()]
            data = np.empty(sum(sizes), np.uint8)
            memory = data.data
            reads: dict[str, list[safetensors_file.Read]] = defaultdict(list)
            offset = 0
            for node, size in zip(nodes.values(), sizes, strict=True):
                element_size = STORED_TYPES[node["dtype"]].size
                for piece in overlapping(node["pieces"], 0, size // element_size):
                    start = offset + piece["start"] * element_size
                    end = start + piece["count"] * element_size
                    reads[piece["file"]].append((piece["key"], 0, memory[start:end]))
                offset += size
            read_files(self.manifest, reads, lambda name, path: safetensors_file.read(path, reads[name], self._headers))
        return data

    def read_raw(self, nodes: Mapping[Place, Any]) -> dict[Place, RawTensor]:
        """Read tensors as their bytes.

        Args:
            nodes: The tensors' nodes, by their places.

        Raises:
            DamagedBundle: The stored state is corrupt.
        """
        tensors: dict[Place, RawTensor] = {}
        with well_formed(self.manifest.folder):
            if sum(map(size_of, nodes.values())) > self._size:
                raise DamagedBundle(f"{self.manifest.folder} is too small to hold all of its tensors")
            for batch in batches(nodes):
                data = self.read_joined(batch)
                tensors.update(zip(batch, split(data, batch.values()), strict=True))
        return tensors

    def _checked_size(self, place: Place, node: Any) -> int:
        require_stored(self.manifest, place, node)
        if min(node["shape"], default=0) < 0:
            raise ValueError(f"{describe(place)} has a negative size")
        size = size_of(node)
        if size > self._size:  # A corrupt shape must not ask for more memory than the files could fill.
            raise DamagedBundle(f"{self.manifest.folder} is too small to hold {describe(place)}")
        return size


def size_of(node: Any) -> int:
    """The bytes of a tensor.

    Args:
        node: Its node.
    """
    return math.prod(node["shape"]) * STORED_TYPES[node["dtype"]].size


def batches(nodes: Mapping[K, Any]) -> Iterator[dict[K, Any]]:
    """Divide tensors into batches to read together. Each has one dtype, and is small or else a single tensor.

    Args:
        nodes: The tensors' nodes, under any keys.
    """
    by_dtype: dict[str, dict[K, Any]] = defaultdict(dict)
    for key, node in nodes.items():
        by_dtype[node["dtype"]][key] = node
    for alike in by_dtype.values():
        batch: dict[K, Any] = {}
        batch_size = 0
        for key, node in alike.items():
            size = size_of(node)
            if batch and batch_size + size > _BATCH_BYTES:
                yield batch
                batch = {}
                batch_size = 0
            batch[key] = node
            batch_size += size
        yield batch


def split(data: np.ndarray, nodes: Iterable[Any]) -> Iterator[RawTensor]:
    """Yield a view of each tensor in what `read_joined` has returned.

    Args:
        data: The tensors' bytes.
        nodes: Their nodes, in the same order.
    """
    start = 0
    for node in nodes:
        end = start + size_of(node)
        yield RawTensor(node["dtype"], tuple(node["shape"]), data[start:end])
        start = end


def require_stored(manifest: Manifest, place: Place, node: Any) -> None:
    """Raise `DamagedBundle` unless a tensor's pieces make up all of it.

    Args:
        manifest: That of the bundle.
        place: Where the tensor is in the state.
        node: Its node.
    """
    if node["dtype"] not in STORED_TYPES or not covers(node["pieces"], math.prod(node["shape"])):
        raise DamagedBundle(f"{manifest.folder} lacks part of {describe(place)}")


def read_files(manifest: Manifest, names: Collection[str], read: Callable[[str, Path], None]) -> None:
    """Read some of a bundle's files side by side, and each again after a passing fault of the storage.

    Args:
        manifest: That of the bundle.
        names: The files.
        read: Takes a file's name and path, and reads it.
    """
    paths = {name: manifest.path(name) for name in names}

    def read_one(name: str) -> None:
        with_retries(lambda: read(name, paths[name]))

    if len(paths) > 1:
        with ThreadPoolExecutor(IO_THREADS) as pool:
            list(pool.map(read_one, paths))
    else:
        for name in paths:
            read_one(name)
