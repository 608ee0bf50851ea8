"""safetensors files as streams of bytes. This needs no torch; `tensor_file.py` does the same with torch's tensors.

The library's own calls cannot checksum while they write or read into a tensor that exists, and both halve the cost
of a large bundle. The layout is the library's: the header's length, a JSON header, then the tensors' bytes.
"""

import contextlib
import io
import itertools
import json
import math
import mmap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash

from resumable.errors import DamagedBundle
from resumable.storage.bundle.manifest import FileRecord
from resumable.storage.bundle.raw_tensor import STORED_TYPES, RawTensor
from resumable.storage.checked_json import check_size
from resumable.storage.files import is_remote, write_past_cache, writing

Form = tuple[str, Sequence[int]]  # A tensor's dtype, as a key of `STORED_TYPES`, and its shape.
# (a stored tensor's key, how many of its bytes to pass over, the memory to fill from there)
Read = tuple[str, int, memoryview]
Headers = dict[str, tuple[int, dict[str, Any]]]  # By a file's name: its header's size, and entries.
# Large enough to keep a disk busy, and small enough to be in the processor's cache still when it is hashed.
_BLOCK = 2 << 20
_LARGEST_HEADER = 100_000_000  # The library's limit.


def write(path: Path, tensors: Mapping[str, RawTensor]) -> FileRecord:
    """Write a safetensors file durably, and checksum it on the way.

    Args:
        path: The file, whose folder must exist.
        tensors: By their keys.

    Returns:
        The file's size and checksum.
    """
    forms = {key: (tensor.dtype, tensor.shape) for key, tensor in tensors.items()}
    return write_in_turn(path, forms, lambda key: tensors[key].data.data)


def write_in_turn(path: Path, forms: Mapping[str, Form], bytes_of: Callable[[str], memoryview]) -> FileRecord:
    """Like `write`, but ask for each tensor's bytes only when their turn has come, as they may have to be copied.

    Args:
        path: The file, whose folder must exist.
        forms: The tensors' dtypes and shapes, by their keys.
        bytes_of: Takes a key, and returns that tensor's bytes in row-major order.
    """
    # Widest elements first, so that every tensor is aligned for readers that map the file.
    keys = sorted(forms, key=lambda key: -STORED_TYPES[forms[key][0]].size)
    header = _header(path, {key: forms[key] for key in keys})
    parts = itertools.chain([memoryview(header)], map(bytes_of, keys))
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


def _header(path: Path, forms: Mapping[str, Form]) -> bytes:
    """All that comes before the tensors' bytes."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for key, (dtype, shape) in forms.items():
        stored_type = STORED_TYPES[dtype]
        end = start + math.prod(shape) * stored_type.size
        entries[key] = {"dtype": stored_type.code, "shape": shape, "data_offsets": (start, end)}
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
    """Fill memory from a safetensors file.

    Args:
        path: The file.
        reads: What to read, and where to.
        headers: Remembers each file's header, for callers that read it in several goes.

    Raises:
        DamagedBundle: The file is too short for one of the reads.
    """
    with opened(path, headers, len(reads)) as file:
        for key, skipped, memory in sorted(reads, key=lambda each: file.place(each[0])):
            file.read_into(memory, key, skipped)


@contextlib.contextmanager
def opened(path: Path, headers: Headers, read_count: int) -> Iterator["OpenFile"]:
    """Open a safetensors file for reading.

    Args:
        path: The file.
        headers: Remembers each file's header, for callers that read it in several goes.
        read_count: How many reads will follow.
    """
    options: dict[str, Any] = {}
    if is_remote(path) and read_count == 1:
        options["cache_type"] = "none"  # No reading ahead.
    with path.open("rb", **options) as file:
        if path.name not in headers:
            header_size = int.from_bytes(file.read(8), "little")
            header = file.read(min(header_size, _LARGEST_HEADER))
            headers[path.name] = (header_size, json.loads(header))
        yield OpenFile(path, file, *headers[path.name])


class OpenFile:
    """A safetensors file that is being read. Get one from `opened`.

    Args:
        path: Its path, for messages.
        file: The open file.
        header_size: The length of its header.
        entries: What the header says of each tensor, by its key.
    """

    def __init__(self, path: Path, file: IO[bytes], header_size: int, entries: dict[str, Any]) -> None:
        self._path = path
        self._file: Any = file
        self._size = file.seek(0, io.SEEK_END)
        self._data_start = 8 + header_size
        self._entries = entries

    def place(self, key: str) -> list[int]:
        """Return where a tensor's bytes begin and end. Read in this order, as an object store reads ahead.

        Args:
            key: The tensor's key.
        """
        return self._entries[key]["data_offsets"]

    def read_into(self, memory: memoryview, key: str, skipped: int) -> None:
        """Fill memory with some of a tensor's bytes.

        Args:
            memory: Flat bytes.
            key: The tensor's key.
            skipped: How many of its bytes to pass over.

        Raises:
            DamagedBundle: The tensor or the file is too short.
        """
        start, end = self.place(key)
        start += skipped
        if not 0 <= start <= end - len(memory) <= self._size:
            raise DamagedBundle(f"{self._path} does not hold all of {key}")
        self._file.seek(self._data_start + start)
        if self._file.readinto(memory) != len(memory):
            raise DamagedBundle(f"{self._path} does not hold all of {key}")
