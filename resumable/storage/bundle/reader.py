"""Reading a bundle: all of its state or a part, into new tensors or into those that exist."""

import math
from collections import defaultdict, deque
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import torch

from resumable import garbage_collection
from resumable.errors import DamagedBundle, ResumableError
from resumable.storage.bundle import encoded_tree, state_tree, tensor_file
from resumable.storage.bundle.manifest import Manifest, well_formed
from resumable.storage.bundle.pieces import Shard, overlapping
from resumable.storage.bundle.raw_reader import RawBundle, is_compared, read_files, require_stored
from resumable.storage.bundle.safetensors_file import Headers


class Bundle(RawBundle):
    """A stored checkpoint, open for reading with torch. Opening it checks its files against the manifest.

    Args:
        folder: The bundle's folder.
        rank: This rank, if several share the work of checking.
        ranks: How many share it. Each must learn that the others found no fault before it loads anything.

    Raises:
        DamagedBundle: A file is missing or corrupt.
        NewerFormat: A later release has written it.
    """

    def forms(self, *place: str) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of each tensor in a mapping, without reading any.

        Args:
            *place: The keys that lead there from the top of the state.
        """
        forms = {}
        for key, node in encoded_tree.children(self.node(place)).items():
            if encoded_tree.is_tensor_node(node):
                forms[key] = (tuple(node["shape"]), state_tree.DTYPES[node["dtype"]])
        return forms

    @garbage_collection.paused()
    def load(
        self,
        *place: str,
        into: Any = None,
        strict: bool = True,
        accelerator: torch.device | None = None,
        without: Container[str] = (),
    ) -> Any:
        """Read the state, or a part of it.

        Args:
            *place: The keys that lead to that part from the top of the state.
            into: State of the same structure, whose tensors are filled in place of new ones. Of a `Shard`, only its
                range is read.
            strict: Whether a tensor of `into` that does not fit is an error. Otherwise it is left as it is.
            accelerator: Where to make new tensors that were saved from an accelerator. All others are made on the
                CPU.
            without: Keys of the mapping at `place` that are not read.

        Raises:
            DamagedBundle: The stored state is corrupt.
            ResumableError: `into` does not fit. Nothing in it has been touched.
        """
        with well_formed(self.manifest.folder):
            reading = _Reading(self.manifest, self._headers, accelerator)
            node = self.node(place)
            if without:
                node = {key: item for key, item in encoded_tree.children(node).items() if key not in without}
            state = state_tree.decode(node, reading.fetch, into)
            if strict:
                self._require_filled(into, reading.filled)
            reading.finish()
            for _, tensor in _tensors(state):
                if tensor.is_sparse:  # Indices out of range would corrupt memory.
                    torch.sparse_coo_tensor(tensor._indices(), tensor._values(), tensor.shape, check_invariants=True)
            return state

    def load_compared(self) -> dict[str, Any]:
        """Read all of a run's state that `is_compared`."""
        state = self.load(without=[key for key in self.keys() if not is_compared(key)])
        ranks = {rank: _compared_entries(own) for rank, own in state.get("ranks", {}).items()}
        if any(ranks.values()):
            state["ranks"] = ranks
        else:
            state.pop("ranks", None)
        return state

    def _require_filled(self, into: Any, filled: Container[encoded_tree.Place]) -> None:
        for where, tensor in _tensors(into):
            if where not in filled:
                raise ResumableError(
                    f"{self.manifest.folder} has no {tensor.dtype} tensor of shape {tuple(tensor.shape)} "
                    f"at {encoded_tree.describe(where)}, so `into` does not match it. Nothing was loaded. "
                    "Leave that tensor out of `into`, or load without `into` to see what is stored.",
                    kind="into_mismatch",
                )


class _Reading:
    """Plans the reads first, so that each file is opened once and nothing is touched if something does not fit."""

    def __init__(self, manifest: Manifest, headers: Headers, accelerator: torch.device | None) -> None:
        self._headers = headers
        self._manifest = manifest
        self._accelerator = accelerator
        self._bytes_left = manifest.size  # A corrupt shape must not ask for more memory than the files could fill.
        self._reads: dict[str, list[tensor_file.Read]] = defaultdict(list)
        self._made: dict[Any, torch.Tensor] = {}
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.filled: set[encoded_tree.Place] = set()

    def fetch(self, where: encoded_tree.Place, node: Any, target: Any) -> torch.Tensor:
        """Plan the reading of one tensor, and give the tensor that `finish` will fill: `target`'s, if that fits."""
        shape = tuple(node["shape"])
        dtype = state_tree.DTYPES[node["dtype"]]
        pieces = node["pieces"]
        require_stored(self._manifest, where, node)
        tensor = target.tensor if isinstance(target, Shard) else target
        if isinstance(tensor, torch.Tensor) and tuple(target.shape) == shape and tensor.dtype == dtype:
            self.filled.add(where)
            start = target.start if isinstance(target, Shard) else 0
            self._plan(pieces, tensor.detach(), start)
            return tensor
        source = encoded_tree.source_of(node)
        if pieces and source in self._made:
            return self._made[source]  # Tied weights stay tied.
        self._bytes_left -= math.prod(shape) * dtype.itemsize
        if self._bytes_left < 0:
            raise DamagedBundle(f"{self._manifest.folder} is too small to hold {encoded_tree.describe(where)}")
        was_on_accelerator = pieces and "from" in pieces[0]
        device = self._accelerator if self._accelerator and was_on_accelerator else "cpu"
        tensor = self._made.setdefault(source, torch.empty(shape, dtype=dtype, device=device))
        self._plan(pieces, tensor, 0)
        return tensor

    def _plan(self, pieces: list[Any], tensor: torch.Tensor, start: int) -> None:
        """Note the reads that fill `tensor` with the stored elements from `start` on."""
        if not tensor.is_contiguous():
            contiguous = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            self._copies.append((tensor, contiguous))
            tensor = contiguous
        count = tensor.numel()
        for piece in overlapping(pieces, start, start + count):
            low = max(start, piece["start"])
            high = min(start + count, piece["start"] + piece["count"])
            part = tensor if high - low == count else tensor.view(-1)[low - start : high - start]
            self._reads[piece["file"]].append((piece["key"], low - piece["start"], part))

    def finish(self) -> None:
        """Do the reads that were planned."""

        def read(name: str, path: Path) -> None:
            tensor_file.read(path, self._reads[name], self._headers)

        read_files(self._manifest, self._reads, read)
        for target, source in self._copies:
            target.copy_(source)


def _compared_entries(entries: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if is_compared(key)}


def _tensors(state: Any, place: encoded_tree.Place = ()) -> Iterator[tuple[encoded_tree.Place, torch.Tensor]]:
    if isinstance(state, torch.Tensor):
        yield place, state
    elif isinstance(state, dict | list | tuple | deque):
        entries = state.items() if isinstance(state, dict) else enumerate(state)
        for key, item in entries:
            yield from _tensors(item, (*place, key))
