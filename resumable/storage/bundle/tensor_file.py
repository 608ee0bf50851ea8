"""safetensors files as streams.

The library's own calls cannot checksum while they write or read into a tensor that exists, and both halve the cost
of a large bundle. The layout is the library's: the header's length, a JSON header, then the tensors' bytes.
"""

import ctypes
import io
import itertools
import json
import mmap
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from resumable.errors import DamagedBundle
from resumable.storage.bundle.manifest import FileRecord
from resumable.storage.checked_json import check_size
from resumable.storage.files import is_remote, write_past_cache, writing

DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
# (a stored tensor's key, how many of its elements to pass over, the tensor to fill from there)
Read = tuple[str, int, torch.Tensor]
Headers = dict[str, tuple[int, dict[str, Any]]]  # By a file's name: its header's size, and entries.
# Large enough to keep a disk busy, and small enough to be in the processor's cache still when it is hashed.
_BLOCK = 2 << 20
_LARGEST_HEADER = 100_000_000  # The library's limit.


def can_hold(value: object) -> bool:
    """Whether a value is a tensor that a safetensors file can hold.

    Args:
        value: Anything.
    """
    if not isinstance(value, torch.Tensor):
        return False
    return value.layout == torch.strided and not value.is_meta and value.dtype in DTYPE_CODES


def tensor_bytes(tensor: torch.Tensor) -> memoryview:
    """A tensor's bytes in row-major order. They are copied only if they do not lie so in host memory.

    Args:
        tensor: A dense tensor on any device.
    """
    if not _is_plain(tensor):
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return _memory(tensor)


def write(path: Path, tensors: Mapping[str, torch.Tensor]) -> FileRecord:
    """Write a safetensors file durably, and checksum it on the way.

    Args:
        path: The file, whose folder must exist.
        tensors: By their keys, tensors that pass `can_hold`, on any device.

    Returns:
        The file's size and checksum, for the manifest.
    """
    # Widest elements first, so that every tensor is aligned for readers that map the file.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())
    header = _header(path, ordered)
    parts = itertools.chain([memoryview(header)], (tensor_bytes(tensor) for _, tensor in ordered))
    checksum = xxhash.xxh3_64()
    size = 0
    with writing(path) as file:
        for block in _blocks(parts):
            checksum.update(block)
            size += len(block)
            if len(block) == _BLOCK and not is_remote(path):
                write_past_cache(file, block)
            else:
                file.write(block)
    return {"size": size, "xxh3": checksum.hexdigest()}


def _header(path: Path, tensors: list[tuple[str, torch.Tensor]]) -> bytes:
    """All that comes before the tensors' bytes."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for key, tensor in tensors:
        end = start + tensor.nbytes
        entries[key] = {"dtype": DTYPE_CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": (start, end)}
        start = end
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    check_size(f"The names of the tensors in {path.name}", len(header), _LARGEST_HEADER, "Use fewer, larger tensors.")
    return len(header).to_bytes(8, "little") + header


def _blocks(parts: Iterable[memoryview]) -> Iterator[memoryview]:
    """The same bytes in full, page-aligned blocks, and then the rest. Each is valid until the next is asked for."""
    block = np.frombuffer(mmap.mmap(-1, _BLOCK), np.uint8)
    filled = 0
    for part in parts:
        rest = np.frombuffer(part, np.uint8)  # NumPy lets other threads run while it copies.
        while filled + len(rest) >= _BLOCK:
            room = _BLOCK - filled
            block[filled:] = rest[:room]
            yield block.data
            rest = rest[room:]
            filled = 0
        block[filled : filled + len(rest)] = rest
        filled += len(rest)
        del part, rest  # They may hold a copy of a large tensor, which should go before the next one is made.
    yield block[:filled].data


def read(path: Path, reads: list[Read], headers: Headers) -> None:
    """Fill tensors from a safetensors file.

    Args:
        path: The file.
        reads: What to read, and into which contiguous tensors.
        headers: Remembers each file's header, for callers that read one tensor at a time.

    Raises:
        DamagedBundle: The file is too short for one of the reads.
    """
    options: dict[str, Any] = {}
    if is_remote(path) and len(reads) == 1:
        options["cache_type"] = "none"  # No reading ahead.
    with path.open("rb", **options) as file:
        size = file.seek(0, io.SEEK_END)
        if path.name not in headers:
            file.seek(0)
            header_size = int.from_bytes(file.read(8), "little")
            header = file.read(min(header_size, _LARGEST_HEADER))
            headers[path.name] = (header_size, json.loads(header))
        header_size, entries = headers[path.name]
        # In the file's order, as an object store reads ahead.
        for key, skipped, target in sorted(reads, key=lambda each: entries[each[0]]["data_offsets"]):
            start, end = entries[key]["data_offsets"]
            start += skipped * target.element_size()
            if not 0 <= start <= end - target.nbytes <= size:
                raise DamagedBundle(f"{path} does not hold all of {key}")
            landing = target if _is_plain(target) else torch.empty(target.shape, dtype=target.dtype, device="cpu")
            file.seek(8 + header_size + start)
            if file.readinto(_memory(landing)) != target.nbytes:
                raise DamagedBundle(f"{path} does not hold all of {key}")
            if landing is not target:
                target.copy_(landing)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory holds the very bytes that a file would."""
    return tensor.is_cpu and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _memory(tensor: torch.Tensor) -> memoryview:
    # Going through NumPy would forbid the tensor's owner ever to resize it.
    memory: Any = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    memory.owner = tensor  # The view keeps the tensor alive, which may be a copy that nobody else holds.
    return memoryview(memory).cast("B")
