"""Reading a bundle."""

import json
import math
from collections import defaultdict, deque
from collections.abc import Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from resumable import garbage_collection
from resumable.errors import DamagedBundle, ResumableError
from resumable.storage.bundle import state_tree, tensor_file
from resumable.storage.bundle.manifest import IO_THREADS, LARGEST_JSON, Manifest, well_formed
from resumable.storage.bundle.pieces import Shard, covers, overlapping
from resumable.storage.files import read_bytes
from resumable.storage.retry import with_retries


class Bundle:
    """A bundle whose files have been checked against the manifest: all of them, or this rank's share."""

    @garbage_collection.paused()
    def __init__(self, folder: Path, rank: int = 0, ranks: int = 1) -> None:
        self.manifest = Manifest.read(folder)
        self.manifest.verify(rank, ranks)
        self._headers: tensor_file.Headers = {}
        path = self.manifest.path(self.manifest.state_file)
        try:
            with well_formed(path):
                self._tree = json.loads(read_bytes(path, LARGEST_JSON))
        except FileNotFoundError:
            raise DamagedBundle(f"{path} is missing") from None

    def keys(self, *place: str) -> list[str]:
        """The keys of the mapping at `place`; none if nothing is there."""
        try:
            return list(state_tree.children(self._node(place)))
        except KeyError:
            return []

    def forms(self, *place: str) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of each tensor in the mapping at `place`, without reading any."""
        nodes = state_tree.children(self._node(place)).items()
        tensors = ((key, node) for key, node in nodes if isinstance(node, dict) and node.get("$") == "tensor")
        return {key: (tuple(node["shape"]), state_tree.DTYPES[node["dtype"]]) for key, node in tensors}

    @garbage_collection.paused()
    def load(
        self,
        *place: str,
        into: Any = None,
        strict: bool = True,
        accelerator: torch.device | None = None,
        without: Container[str] = (),
    ) -> Any:
        """The state at `place`. Of a `Shard` in `into`, only its range is read, and keys `without` are not.

        Unless `strict`, a tensor of `into` that does not fit is left as it is. New tensors are made on the CPU, or on
        `accelerator` if they were saved from one.
        """
        with well_formed(self.manifest.folder):
            reading = _Reading(self.manifest, self._headers, accelerator)
            node = self._node(place)
            if without:
                node = {key: item for key, item in state_tree.children(node).items() if key not in without}
            state = state_tree.decode(node, reading.fetch, into)
            for where, tensor in _tensors(into) if strict else ():
                if where not in reading.filled:
                    raise ResumableError(
                        f"{self.manifest.folder} has no {tensor.dtype} tensor of shape {tuple(tensor.shape)} "
                        f"at {state_tree.describe(where)}, so `into` does not match it. Nothing was loaded.",
                        kind="into_mismatch",
                    )
            reading.finish()
            for _, tensor in _tensors(state):
                if tensor.is_sparse:  # Indices out of range would corrupt memory.
                    torch.sparse_coo_tensor(tensor._indices(), tensor._values(), tensor.shape, check_invariants=True)
            return state

    def leaves(self) -> Iterator[tuple[state_tree.Place, Any]]:
        return state_tree.leaves(self._tree)

    def load_leaf(self, node: Any) -> torch.Tensor:
        reading = _Reading(self.manifest, self._headers, None)
        tensor = reading.fetch((), node, None)
        reading.finish()
        return tensor

    def _node(self, place: tuple[str, ...]) -> Any:
        node = self._tree
        for key in place:
            node = state_tree.children(node)[key]
        return node


class _Reading:
    """Plans the reads first, so that each file is opened once and nothing is touched if something does not fit."""

    def __init__(self, manifest: Manifest, headers: tensor_file.Headers, accelerator: torch.device | None) -> None:
        self._headers = headers
        self._manifest, self._accelerator, self._unclaimed = manifest, accelerator, manifest.size
        self._reads: dict[str, list[tensor_file.Read]] = defaultdict(list)
        self._made: dict[Any, torch.Tensor] = {}
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.filled: set[state_tree.Place] = set()

    def fetch(self, where: state_tree.Place, node: Any, target: Any) -> torch.Tensor:
        shape, dtype, pieces = tuple(node["shape"]), state_tree.DTYPES[node["dtype"]], node["pieces"]
        if dtype not in tensor_file.DTYPE_CODES or not covers(pieces, math.prod(shape)):
            raise DamagedBundle(f"{self._manifest.folder} lacks part of {state_tree.describe(where)}")
        tensor, start = (target.tensor, target.start) if isinstance(target, Shard) else (target, 0)
        if isinstance(tensor, torch.Tensor) and (tuple(target.shape), tensor.dtype) == (shape, dtype):
            self.filled.add(where)
        else:
            source = (repr(pieces), shape, dtype)
            if pieces and source in self._made:
                return self._made[source]  # Tied weights stay tied.
            self._unclaimed -= math.prod(shape) * dtype.itemsize
            if self._unclaimed < 0:
                raise DamagedBundle(f"{self._manifest.folder} is too small to hold {state_tree.describe(where)}")
            device = self._accelerator if self._accelerator and pieces and "from" in pieces[0] else "cpu"
            tensor, start = self._made.setdefault(source, torch.empty(shape, dtype=dtype, device=device)), 0
        self._plan(pieces, tensor.detach(), start)
        return tensor

    def _plan(self, pieces: list[Any], tensor: torch.Tensor, start: int) -> None:
        if not tensor.is_contiguous():
            self._copies.append((tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")))
            tensor = self._copies[-1][1]
        count = tensor.numel()
        for piece in overlapping(pieces, start, start + count):
            low, high = max(start, piece["start"]), min(start + count, piece["start"] + piece["count"])
            part = tensor if high - low == count else tensor.view(-1)[low - start : high - start]
            self._reads[piece["file"]].append((piece["key"], low - piece["start"], part))

    def finish(self) -> None:
        paths = {name: self._manifest.path(name) for name in self._reads}

        def read(name: str) -> None:
            with_retries(lambda: tensor_file.read(paths[name], self._reads[name], self._headers))

        with ThreadPoolExecutor(IO_THREADS) as pool:
            list(pool.map(read, paths) if len(paths) > 1 else map(read, paths))
        for target, source in self._copies:
            target.copy_(source)


def _tensors(state: Any, place: state_tree.Place = ()) -> Iterator[tuple[state_tree.Place, torch.Tensor]]:
    if isinstance(state, torch.Tensor):
        yield place, state
    elif isinstance(state, dict | list | tuple | deque):
        for key, item in state.items() if isinstance(state, dict) else enumerate(state):
            yield from _tensors(item, (*place, key))
