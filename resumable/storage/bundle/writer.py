"""Writing a bundle: each rank writes its part, then one of them commits them all."""

import functools
import json
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypedDict

import torch
import xxhash

from resumable.storage.bundle import state_tree, tensor_file
from resumable.storage.bundle.manifest import IO_THREADS, LARGEST_JSON, OWN_FILE, FileRecord, Manifest, own_files
from resumable.storage.bundle.snapshot import Snapshot
from resumable.storage.checked_json import check_size, seal, unseal
from resumable.storage.files import delete, is_remote, list_names, make_folder, sync, write_atomically
from resumable.storage.retry import is_storage_fault

# A file is closed at this size, so that a large state is written and checked on several threads.
_FILE_BYTES = 128 << 20
# Each top-level entry gets files of its own, as long as that makes few files.
_MAX_GROUPS = 32
_FAN = 32
_RECEIPT_TIMEOUT = 1800.0


class Receipt(TypedDict):
    """What one rank has put on the disk."""

    tree: Any
    files: dict[str, FileRecord]


class Part:
    """One rank's state, laid out in files but not yet written. Making one fails on what cannot be stored."""

    def __init__(self, state: Any, rank: int = 0, generation: int = 0, label: str = "") -> None:
        """`label` makes the names of shared files unique to this save."""
        self.rank, self.generation, self._frozen = rank, generation, f"frozen_{label}"
        self._contents: dict[str, str] = {}
        self._reused: dict[str, FileRecord] = {}
        self._files: dict[str, dict[str, torch.Tensor]] = {}
        self._open: dict[str, tuple[str, int]] = {}
        # The tensor is kept, so that no later one can take its address and be taken for it.
        self._seen: dict[Any, tuple[dict[str, str], torch.Tensor]] = {}
        self._tree = state_tree.encode(state, self._place)

    def _place(self, place: state_tree.Place, tensor: torch.Tensor) -> dict[str, str]:
        address = (tensor.device, tensor.data_ptr(), tensor.is_conj(), tensor.is_neg())
        identity = (*address, tensor.dtype, tensor.shape, tensor.stride())
        if identity in self._seen and tensor.numel():
            return self._seen[identity][0]  # Tied weights are stored once.
        group = _group(str(place[0])) if len(place) > 1 else ""
        if place[-1:] == (state_tree.Frozen,):
            group, place = self._frozen, place[:-1]
        elif group and (group in self._open or len(self._open) < _MAX_GROUPS):
            place = place[1:]
        else:
            group = "tensors"
        name, size = self._open.get(group, ("", _FILE_BYTES))
        if size >= _FILE_BYTES:
            name, size = f"{group}.g{self.generation}-r{self.rank}-{len(self._files)}.safetensors", 0
            self._files[name] = {}
        self._open[group] = name, size + tensor.nbytes
        key = ".".join(map(str, place))
        if key in self._files[name] or key == "__metadata__":
            key = f"{key}#{len(self._files[name])}"
        self._files[name][key] = tensor
        piece = {"file": name, "key": key} if tensor.is_cpu else {"file": name, "key": key, "from": tensor.device.type}
        self._seen[identity] = piece, tensor
        return piece

    def check_size(self) -> None:
        """Raise what the commit would raise for this part's size."""
        _state_json(self._tree)

    def reuse(self, earlier: dict[str, FileRecord]) -> None:
        """Name the shared files among `earlier` in place of writing the same tensors again.

        Hashing is the only way to know: a frozen weight can be written to, as a momentum encoder's is.
        """
        by_content = {record["shared"]: name for name, record in earlier.items() if "shared" in record}
        frozen = {name: tensors for name, tensors in self._files.items() if name.startswith(f"{self._frozen}.")}
        with ThreadPoolExecutor(IO_THREADS) as pool:
            self._contents = dict(zip(frozen, pool.map(state_tree.digest, frozen.values()), strict=True))
        renamed = {name: by_content[content] for name, content in self._contents.items() if content in by_content}
        for name, old in renamed.items():
            del self._files[name], self._contents[name]
            self._reused[old] = earlier[old]
        if renamed:
            state_tree.rename_files(self._tree, renamed)

    def detach(self, snapshot: Snapshot) -> None:
        """From here on, it writes copies."""
        snapshot.take(self._files)
        self._seen.clear()

    def write(self, folder: Path) -> Receipt:
        paths = [(folder.parent / "shared" if name in self._contents else folder) / name for name in self._files]
        for parent in {folder, *(path.parent for path in paths)}:
            make_folder(parent)
        with ThreadPoolExecutor(IO_THREADS) as pool:
            records = pool.map(tensor_file.write, paths, self._files.values())
            files = dict(zip(self._files, records, strict=True))
        for name, content in self._contents.items():
            files[name]["shared"] = content
        if self._contents and not is_remote(folder):
            sync(folder.parent / "shared")
        return {"tree": self._tree, "files": files | self._reused}


@functools.lru_cache(_MAX_GROUPS)
def _group(key: str) -> str:
    return re.sub(r"[^a-z0-9-]", "_", key.lower())[:64]


def collect(folder: Path, own: Receipt, writers: list[int], place: int, give_up: threading.Event) -> Receipt:
    """Join the receipts of the writers below this one, which is `writers[place]`, in a tree with a wide fan.

    Files carry them, as no collective may run in a thread.
    """
    receipts, stride = [own], 1
    while stride < len(writers) and place % (stride * _FAN) == 0:
        receipts += [_await_receipt(folder, rank, give_up) for rank in writers[place + stride :: stride][: _FAN - 1]]
        stride *= _FAN
    files = {name: record for receipt in receipts for name, record in receipt["files"].items()}
    return {"tree": state_tree.merge([receipt["tree"] for receipt in receipts]), "files": files}


def hand_in(folder: Path, rank: int, receipt: Receipt) -> None:
    write_atomically(_receipt_path(folder, rank), seal(dict(receipt)))


def _await_receipt(folder: Path, rank: int, give_up: threading.Event) -> Receipt:
    """Wait for a rank's part, which a shared file system may show late."""
    path, deadline, pause = _receipt_path(folder, rank), time.monotonic() + _RECEIPT_TIMEOUT, 0.002
    while not (record := _look_for(path)):
        if give_up.wait(pause) or time.monotonic() > deadline:
            raise TimeoutError(f"rank {rank} did not write its part of {folder}")
        pause = min(2 * pause, 0.25)
    return {"tree": record["tree"], "files": record["files"]}


def _look_for(receipt: Path) -> dict[str, Any] | None:
    try:
        # Listing a folder also makes an NFS client forget that a file was missing.
        return unseal(receipt.read_bytes()) if receipt.name in list_names(receipt.parent) else None
    except Exception as error:
        if not is_storage_fault(error):
            raise
        return None


def commit(folder: Path, receipt: Receipt, info: dict[str, Any], generation: int = 0) -> None:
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
    """A number that no file here carries, so that writing never touches the bundle that is still in force."""
    generations = (int(re.findall(r"\.g(\d+)", name)[0]) for name in list_names(folder) if OWN_FILE.fullmatch(name))
    return max(generations, default=-1) + 1


def _receipt_path(folder: Path, rank: int) -> Path:
    return folder / f"receipt.g0-r{rank}-0.json"
