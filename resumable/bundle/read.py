"""Reading a bundle."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from resumable.bundle import tensorfile, tree
from resumable.bundle.manifest import IO_THREADS, Manifest
from resumable.errors import DamagedBundle, ResumableError


class Bundle:
    """A bundle whose every file has been checked against the manifest."""

    def __init__(self, folder: Path) -> None:
        self.manifest = Manifest.read(folder)
        self.manifest.verify()
        self._tree = json.loads(self.manifest.path(self.manifest.state_file).read_bytes())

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
        reads: dict[str, list[tuple[str, torch.Tensor]]] = defaultdict(list)
        made: dict[Any, torch.Tensor] = {}
        filled = set()

        def fetch(where: tree.Place, node: Any, target: Any) -> torch.Tensor:
            shape, dtype, pieces = tuple(node["shape"]), tree.DTYPES[node["dtype"]], node["pieces"]
            if isinstance(target, torch.Tensor) and (target.shape, target.dtype) == (shape, dtype):
                filled.add(where)
            else:
                source = (pieces[0]["file"], pieces[0]["key"], shape)
                if source in made:
                    return made[source]  # Tied weights stay tied.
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
            list(pool.map(tensorfile.read, map(self.manifest.path, reads), reads.values()))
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
    elif isinstance(state, dict | list | tuple):
        for key, item in state.items() if isinstance(state, dict) else enumerate(state):
            yield from _tensors(item, (*place, key))
