"""What a device can do, what it is called, and which errors are its own."""

import functools
from typing import Any

import torch

# Apple's GPUs have no streams, no pinned memory and no float64. A copy that does not block is not safe on them.
_BASIC_TYPES = {"mps"}
_FAULT_WORDS = ("CUDA error", "Cuda failure", "CUBLAS_STATUS", "CUDNN_STATUS", "out of memory")


@functools.cache  # Several times quicker than reading `device.type`, and each step asks often.
def has_streams(device: torch.device) -> bool:
    """Whether copies to and from `device` can run while the host goes on."""
    return device.type != "cpu" and device.type not in _BASIC_TYPES


def widest_float(device: torch.device) -> torch.dtype:
    """The most precise type that `device` can compute in."""
    return torch.float32 if device.type in _BASIC_TYPES else torch.float64


@functools.cache
def module_of(device: torch.device) -> Any:
    """torch's module for `device`, such as `torch.cuda`."""
    return torch.get_device_module(device)


def model_name(device: torch.device) -> str:
    """What `device` is sold as, such as "NVIDIA H100 80GB HBM3". For one that does not tell, its type."""
    return getattr(_properties(device), "name", device.type)


def unique_id(device: torch.device) -> str | None:
    """A name that no other device has, whichever number a process knows `device` by. None if it has none."""
    uuid = getattr(_properties(device), "uuid", None)
    return None if uuid is None else str(uuid)


def unused_memory(device: torch.device) -> int:
    """The bytes of an accelerator `device` that no process has taken, and that this one is allowed to take."""
    free, total = torch.accelerator.get_memory_info(device)
    fraction = getattr(module_of(device), "get_per_process_memory_fraction", lambda device: 1.0)(device)
    allowed = int(fraction * total) - torch.accelerator.memory_reserved(device)
    return max(0, min(free, allowed))


def is_device_error(error: BaseException) -> bool:
    """Whether `error` is a fault of the device, such as a failed kernel or a lack of memory.

    Kernels run late, so such an error can come out of any later call. It must never be blamed on that call.
    """
    if isinstance(error, torch.AcceleratorError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _FAULT_WORDS)


def is_device_broken(error: BaseException) -> bool:
    """Whether after this `error` nothing on the device can be trusted. A lack of memory leaves it sound."""
    lacks_memory = isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error) or "ALLOC" in str(error)
    return is_device_error(error) and not lacks_memory


def _properties(device: torch.device) -> Any:
    return module_of(device).get_device_properties(device) if has_streams(device) else None
