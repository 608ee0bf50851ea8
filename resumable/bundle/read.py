"""Reading a bundle."""

import json
import math
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from resumable.bundle import tensorfile, tree
from resumable.bundle.manifest import IO_THREADS, LARGEST_JSON, Manifest, well_formed
from resumable.errors import DamagedBundle, ResumableError
from resumable.storage import persist, read_bytes


class Bundle:
    """A bundle whose files have been checked against the manifest: all of them, or this rank's share."""

    def __init__(self, folder: Path, rank: int = 0, ranks: int = 1) -> None:
        self.manifest = Manifest.read(folder)
        self.manifest.verify(rank, ranks)
        path = self.manifest.path(self.manifest.state_file)
        try:
            with well_formed(path):
                self._tree = json.loads(read_bytes(path, LARGEST_JSON))
        except FileNotFoundError:
            raise DamagedBundle(f"{path} is missing") from None

    def keys(self, *place: str) -> list[str]:
        """The keys of the mapping at `place`; none if nothing is there."""
        try:
            return list(tree.children(self._node(place)))
        except KeyError:
            return []

    def load(self, *place: str, into: Any = None, strict: bool = True, accelerator: torch.device | None = None) -> Any:
        """The state at `place`. Unless `strict`, a tensor of `into` that does not fit is left as it is.

        New tensors are made on the CPU, or on `accelerator` if they were saved from one.
        """
        with well_formed(self.manifest.folder):
            return self._load(place, into, strict, accelerator)

    def _load(self, place: tuple[str, ...], into: Any, strict: bool, accelerator: torch.device | None) -> Any:
        unclaimed = self.manifest.size
        reads: dict[str, list[tuple[str, torch.Tensor]]] = defaultdict(list)
        made: dict[Any, torch.Tensor] = {}
        filled = set()

        def fetch(where: tree.Place, node: Any, target: Any) -> torch.Tensor:
            nonlocal unclaimed
            shape, dtype, pieces = tuple(node["shape"]), tree.DTYPES[node["dtype"]], node["pieces"]
            if dtype not in tensorfile.DTYPE_CODES:
                raise ValueError(dtype)
            if isinstance(target, torch.Tensor) and (target.shape, target.dtype) == (shape, dtype):
                filled.add(where)
            else:
                source = (pieces[0]["file"], pieces[0]["key"], shape)
                if source in made:
                    return made[source]  # Tied weights stay tied.
                if (unclaimed := unclaimed - math.prod(shape) * dtype.itemsize) < 0:
                    raise DamagedBundle(f"{self.manifest.folder} is too small to hold {tree.describe(where)}")
                device = accelerator if accelerator and "from" in pieces[0] else "cpu"
                target = made[source] = torch.empty(shape, dtype=dtype, device=device)
            if sum(math.prod(piece.get("shape", shape)) for piece in pieces) != target.numel():
                raise DamagedBundle(f"{self.manifest.folder} lacks part of {tree.describe(where)}")
            for piece in pieces:
                reads[piece["file"]].append((piece["key"], _block(target, piece)))
            return target

        state = tree.decode(self._node(place), fetch, into)
        for where, tensor in _tensors(into) if strict else ():
            if where not in filled:
                raise ResumableError(
                    f"{self.manifest.folder} has no {tensor.dtype} tensor of shape {tuple(tensor.shape)} "
                    f"at {tree.describe(where)}, so `into` does not match it. Nothing was loaded."
                )
        with ThreadPoolExecutor(IO_THREADS) as pool:
            list(pool.map(lambda name: persist(lambda: tensorfile.read(self.manifest.path(name), reads[name])), reads))
        for _, tensor in _tensors(state):
            if tensor.is_sparse:  # Indices out of range would corrupt memory.
                torch.sparse_coo_tensor(tensor._indices(), tensor._values(), tensor.shape, check_invariants=True)
        return state

    def _node(self, place: tuple[str, ...]) -> Any:
        node = self._tree
        for key in place:
            node = tree.children(node)[key]
        return node


def _block(tensor: torch.Tensor, piece: dict[str, Any]) -> torch.Tensor:
    if "offset" not in piece:
        return tensor
    ranges = zip(piece["offset"], piece["shape"], strict=True)
    return tensor.detach()[tuple(slice(start, start + size) for start, size in ranges)]


def _tensors(state: Any, place: tree.Place = ()) -> Iterator[tuple[tree.Place, torch.Tensor]]:
    if isinstance(state, torch.Tensor):
        yield place, state
    elif isinstance(state, dict | list | tuple | deque):
        for key, item in state.items() if isinstance(state, dict) else enumerate(state):
            yield from _tensors(item, (*place, key))
