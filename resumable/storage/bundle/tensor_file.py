"""torch's tensors into and out of safetensors files, whose layout `safetensors_file.py` knows."""

import ctypes
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from resumable.storage.bundle import safetensors_file
from resumable.storage.bundle.manifest import FileRecord
from resumable.storage.bundle.raw_tensor import STORED_TYPES, RawTensor

# The dtypes that can be stored, each with its key in `STORED_TYPES`.
DTYPE_NAMES: dict[torch.dtype, str] = {getattr(torch, name): name for name in STORED_TYPES}
# (a stored tensor's key, how many of its elements to pass over, the tensor to fill from there)
Read = tuple[str, int, torch.Tensor]


def can_hold(value: object) -> bool:
    """Whether a value is a tensor that a safetensors file can hold.

    Args:
        value: Anything.
    """
    if not isinstance(value, torch.Tensor):
        return False
    return value.layout == torch.strided and not value.is_meta and value.dtype in DTYPE_NAMES


def tensor_bytes(tensor: torch.Tensor) -> memoryview:
    """A tensor's bytes in row-major order. They are copied only if they do not lie so in host memory.

    Args:
        tensor: A dense tensor on any device.
    """
    if not _is_plain(tensor):
        tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return _memory(tensor)


def to_raw(tensor: torch.Tensor) -> RawTensor:
    """Return a tensor in the form that needs no torch. It shares the memory, unless `tensor_bytes` has to copy.

    Args:
        tensor: One that passes `can_hold`.
    """
    return RawTensor(DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), np.frombuffer(tensor_bytes(tensor), np.uint8))


def from_raw(raw: RawTensor) -> torch.Tensor:
    """Return a torch tensor that shares the memory of a raw one.

    Args:
        raw: The tensor.
    """
    dtype = getattr(torch, raw.dtype)
    if not len(raw.data):  # torch takes no empty buffer.
        return torch.empty(raw.shape, dtype=dtype, device="cpu")
    return torch.frombuffer(raw.data, dtype=dtype).view(raw.shape)


def write(path: Path, tensors: Mapping[str, torch.Tensor]) -> FileRecord:
    """Write a safetensors file durably, and checksum it on the way.

    Args:
        path: The file, whose folder must exist.
        tensors: By their keys, tensors that pass `can_hold`, on any device.

    Returns:
        The file's size and checksum, for the manifest.
    """
    forms = {key: (DTYPE_NAMES[tensor.dtype], tensor.shape) for key, tensor in tensors.items()}
    return safetensors_file.write_in_turn(path, forms, lambda key: tensor_bytes(tensors[key]))


def read(path: Path, reads: list[Read], headers: safetensors_file.Headers) -> None:
    """Fill tensors from a safetensors file.

    Args:
        path: The file.
        reads: What to read, and into which contiguous tensors.
        headers: Remembers each file's header, for callers that read one tensor at a time.

    Raises:
        DamagedBundle: The file is too short for one of the reads.
    """
    with safetensors_file.opened(path, headers, len(reads)) as file:
        for key, skipped, target in sorted(reads, key=lambda each: file.place(each[0])):
            landing = target if _is_plain(target) else torch.empty(target.shape, dtype=target.dtype, device="cpu")
            file.read_into(_memory(landing), key, skipped * target.element_size())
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
