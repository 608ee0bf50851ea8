"""Writing a bundle: each rank writes its part, then one of them commits them all.

A rank makes a `Part` of its state and writes it, which gives a `Receipt`. It joins the receipts of the ranks below it
with `collect`, and passes the result up with `hand_in`. The first rank ends up with all of them, and calls `commit`.
"""

import functools
import json
import math
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypedDict

import torch
import xxhash

from resumable.errors import ResumableError
from resumable.storage.bundle import encoded_tree, state_tree, tensor_file
from resumable.storage.bundle.content_hash import content_hashes
from resumable.storage.bundle.manifest import IO_THREADS, LARGEST_JSON, OWN_FILE, FileRecord, Manifest, own_files
from resumable.storage.bundle.pieces import covers
from resumable.storage.bundle.snapshot import Snapshot
from resumable.storage.checked_json import check_size, seal, unseal
from resumable.storage.files import delete, is_remote, list_names, make_folder, sync, write_atomically
from resumable.storage.retry import is_storage_fault

# A file is closed at this size, so that a large state is written and checked on several threads.
_FILE_BYTES = 128 << 20
# Each top-level entry gets files of its own, as long as that makes few files.
_MAX_GROUPS = 32
# How many ranks' receipts one rank joins at each level of the tree.
_FAN = 32
_RECEIPT_TIMEOUT = 1800.0


class Receipt(TypedDict):
    """What one or more ranks have put on the disk.

    Attributes:
        tree: Their state, encoded.
        files: The files that hold its tensors, by name.
    """

    tree: Any
    files: dict[str, FileRecord]


class Part:
    """One rank's state, laid out in files but not yet written.

    Args:
        state: Nested state. Its tensors are not copied, so they must not change before `detach` or `write`.
        rank: The rank that writes it.
        generation: From `free_generation`, if the folder may hold a bundle already.
        label: Makes the names of shared files unique to this save.

    Raises:
        UnstorableState: Something in the state could only be pickled.
    """

    def __init__(self, state: Any, rank: int = 0, generation: int = 0, label: str = "") -> None:
        self.rank = rank
        self.generation = generation
        self._frozen_group = f"frozen_{label}"
        self._files: dict[str, dict[str, torch.Tensor]] = {}
        # By group, the name and size of the file that is being filled.
        self._filling: dict[str, tuple[str, int]] = {}
        # Of the shared files: the tensors' hash for each that will be written, and the record of each that exists.
        self._shared_hashes: dict[str, str] = {}
        self._reused: dict[str, FileRecord] = {}
        # The tensor is kept, so that no later one can take its address and be taken for it.
        self._seen: dict[Any, tuple[dict[str, str], torch.Tensor]] = {}
        self._tree = state_tree.encode(state, self._assign_file)

    def _assign_file(self, place: state_tree.Place, tensor: torch.Tensor) -> dict[str, str]:
        """Choose a file and a key for a tensor, and say which they are."""
        address = (tensor.device, tensor.data_ptr(), tensor.is_conj(), tensor.is_neg())
        identity = (*address, tensor.dtype, tensor.shape, tensor.stride())
        if identity in self._seen and tensor.numel():
            piece, _ = self._seen[identity]
            return piece  # Tied weights are stored once.
        group, place_in_group = self._choose_group(place)
        name = self._file_with_room(group, tensor.nbytes)
        key = ".".join(map(str, place_in_group))
        if key in self._files[name] or key == "__metadata__":
            key = f"{key}#{len(self._files[name])}"
        self._files[name][key] = tensor
        piece = {"file": name, "key": key}
        if not tensor.is_cpu:
            piece["from"] = tensor.device.type
        self._seen[identity] = (piece, tensor)
        return piece

    def _choose_group(self, place: state_tree.Place) -> tuple[str, state_tree.Place]:
        """The group, which begins the names of its files, and what is left of the place for the tensor's key."""
        if place[-1:] == (state_tree.Frozen,):
            return self._frozen_group, place[:-1]
        group = _group(str(place[0])) if len(place) > 1 else ""
        if group and (group in self._filling or len(self._filling) < _MAX_GROUPS):
            return group, place[1:]
        return "tensors", place

    def _file_with_room(self, group: str, added_bytes: int) -> str:
        name, size = self._filling.get(group, ("", 0))
        if not name or size >= _FILE_BYTES:
            name = f"{group}.g{self.generation}-r{self.rank}-{len(self._files)}.safetensors"
            size = 0
            self._files[name] = {}
        self._filling[group] = (name, size + added_bytes)
        return name

    def check_size(self) -> None:
        """Raise now what `commit` would raise later, if this part has too many plain values."""
        _state_json(self._tree)

    def reuse(self, earlier: dict[str, FileRecord]) -> None:
        """Share the frozen tensors with other bundles, and write only those that no earlier file holds.

        Only the values can tell: a frozen weight can be written to through `.data`, as a momentum encoder's is. An
        accelerator makes checksums of them itself, so they are not copied to the host.

        Args:
            earlier: The files of an earlier bundle, by name.
        """
        earlier_by_hash = {record["shared"]: name for name, record in earlier.items() if "shared" in record}
        frozen = {name: tensors for name, tensors in self._files.items() if self._is_frozen(name)}
        hashes = content_hashes(frozen.values())
        self._shared_hashes = {}
        renamed = {}
        for name, tensors_hash in zip(frozen, hashes, strict=True):
            if tensors_hash in earlier_by_hash:
                earlier_name = earlier_by_hash[tensors_hash]
                renamed[name] = earlier_name
                self._reused[earlier_name] = earlier[earlier_name]
                del self._files[name]
            else:
                self._shared_hashes[name] = tensors_hash
        if renamed:
            encoded_tree.rename_files(self._tree, renamed)

    def reserve(self, snapshot: Snapshot) -> None:
        """Take the memory that each later save of such a state will need.

        Args:
            snapshot: The memory for the copies.
        """
        snapshot.reserve({name: tensors for name, tensors in self._files.items() if not self._is_frozen(name)})

    def detach(self, snapshot: Snapshot) -> None:
        """Copy the tensors, so that training may change the originals while the copies are written.

        Args:
            snapshot: The memory for the copies. Call its `finish` before `write`.
        """
        snapshot.take(self._files, frozen=self._shared_hashes.keys())
        self._seen.clear()

    def _is_frozen(self, file: str) -> bool:
        return file.startswith(f"{self._frozen_group}.")

    def write(self, folder: Path) -> Receipt:
        """Write this part's tensors durably. They belong to no bundle until `commit`.

        Args:
            folder: The bundle's folder.
        """
        shared = folder.parent / "shared"
        paths = [shared / name if name in self._shared_hashes else folder / name for name in self._files]
        for parent in {folder, *(path.parent for path in paths)}:
            make_folder(parent)
        with ThreadPoolExecutor(IO_THREADS) as pool:
            records = pool.map(tensor_file.write, paths, self._files.values())
            files = dict(zip(self._files, records, strict=True))
        for name, tensors_hash in self._shared_hashes.items():
            files[name]["shared"] = tensors_hash
        if self._shared_hashes and not is_remote(folder):
            sync(shared)
        return {"tree": self._tree, "files": files | self._reused}


@functools.lru_cache(_MAX_GROUPS)
def _group(key: str) -> str:
    return re.sub(r"[^a-z0-9-]", "_", key.lower())[:64]


def collect(folder: Path, own: Receipt, writers: list[int], place: int, give_up: threading.Event) -> Receipt:
    """Wait for the receipts of the writers below this one, and join them with its own.

    The writers form a tree with a wide fan. Files carry the receipts, as no collective may run in a thread.

    Args:
        folder: The bundle's folder.
        own: This rank's receipt.
        writers: The ranks that write a part, in order.
        place: This rank's index in `writers`.
        give_up: Set it to end the waiting.

    Raises:
        TimeoutError: A rank did not hand in its receipt.
    """
    receipts = [own]
    stride = 1  # How far apart the writers of one level are.
    while stride < len(writers) and place % (stride * _FAN) == 0:
        below = writers[place + stride : place + stride * _FAN : stride]
        receipts += [_await_receipt(folder, rank, give_up) for rank in below]
        stride *= _FAN
    files: dict[str, FileRecord] = {}
    for receipt in receipts:
        files |= receipt["files"]
    return {"tree": encoded_tree.merge([receipt["tree"] for receipt in receipts]), "files": files}


def hand_in(folder: Path, rank: int, receipt: Receipt) -> None:
    """Leave a receipt where the writer above this one will `collect` it.

    Args:
        folder: The bundle's folder.
        rank: This rank.
        receipt: From `collect`.
    """
    write_atomically(_receipt_path(folder, rank), seal(dict(receipt)))


def _await_receipt(folder: Path, rank: int, give_up: threading.Event) -> Receipt:
    """Wait for a rank's part, which a shared file system may show late."""
    path = _receipt_path(folder, rank)
    deadline = time.monotonic() + _RECEIPT_TIMEOUT
    pause = 0.002
    while not (record := _look_for(path)):
        if give_up.wait(pause) or time.monotonic() > deadline:
            raise TimeoutError(f"rank {rank} did not write its part of {folder}")
        pause = min(2 * pause, 0.25)
    return {"tree": record["tree"], "files": record["files"]}


def _look_for(receipt: Path) -> dict[str, Any] | None:
    try:
        # Listing a folder also makes an NFS client forget that a file was missing.
        if receipt.name not in list_names(receipt.parent):
            return None
        return unseal(receipt.read_bytes())
    except Exception as error:
        if not is_storage_fault(error):
            raise
        return None


def require_whole(receipt: Receipt) -> None:
    """Refuse to commit a state of which some rank has not written its share.

    Args:
        receipt: For the parts of all ranks.
    """
    for place, node in encoded_tree.leaves(receipt["tree"]):
        if encoded_tree.is_tensor_node(node) and not covers(node["pieces"], math.prod(node["shape"])):
            raise ResumableError(
                f"The ranks hold different state, so {encoded_tree.describe(place)} could not be saved. Earlier "
                "checkpoints are intact. Make the same changes to models and optimizers on every rank.",
                kind="ranks_differ",
            )


def commit(folder: Path, receipt: Receipt, info: dict[str, Any], generation: int = 0) -> None:
    """Write the state's tree and then the manifest, which makes the parts a bundle.

    Args:
        folder: The bundle's folder.
        receipt: For the parts of all ranks.
        info: Goes into the manifest, where it can be read without loading the state.
        generation: The one that the parts were made with.
    """
    state_file = f"state.g{generation}.json"
    data = _state_json(receipt["tree"])
    write_atomically(folder / state_file, data)
    files = receipt["files"] | {state_file: FileRecord(size=len(data), xxh3=xxhash.xxh3_64_hexdigest(data))}
    Manifest(folder, info, state_file, files).write()
    for path in own_files(folder):
        if path.name not in files:
            delete(path)  # Receipts, and the bundle that this one replaces.


def _state_json(encoded: Any) -> bytes:
    data = json.dumps(encoded).encode()
    advice = "Keep large collections in tensors or NumPy arrays, which have no limit."
    check_size("The state's plain Python values", len(data), LARGEST_JSON, advice)
    return data


def free_generation(folder: Path) -> int:
    """A number that no file in a folder carries, so that writing never touches the bundle that is still in force.

    Args:
        folder: The bundle's folder.
    """
    names = [name for name in list_names(folder) if OWN_FILE.fullmatch(name)]
    generations = [int(re.findall(r"\.g(\d+)", name)[0]) for name in names]
    return max(generations, default=-1) + 1


def _receipt_path(folder: Path, rank: int) -> Path:
    return folder / f"receipt.g0-r{rank}-0.json"
