"""Pinned memory is ordinary memory with a mark on its storage, so that views of it are pinned too."""

import functools

import torch
import torch.utils._device

from tests.support.simulated_device import memory

_FACTORIES = ["empty", "empty_like", "zeros"]


def mark(tensor):
    memory.initialize()
    if not tensor.is_cpu:
        raise RuntimeError(f"cannot pin a tensor on {tensor.device}: only dense CPU tensors can be pinned")
    tensor.untyped_storage().is_marked_as_pinned = True
    return tensor


def is_pinned(tensor, device=None):
    return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), "is_marked_as_pinned")


def pin_memory(tensor, device=None):
    return tensor if is_pinned(tensor) else mark(tensor.clone())


def install():
    """Wrap torch's functions, which would ask the back end for an allocator. Python cannot give one."""
    torch.Tensor.is_pinned = is_pinned
    torch.Tensor.pin_memory = pin_memory
    # `with torch.device(...)` knows the factories from this cached list, which must hold torch's own.
    torch.utils._device._device_constructors()
    for name in _FACTORIES:
        setattr(torch, name, _able_to_pin(getattr(torch, name)))


def _able_to_pin(factory):
    @functools.wraps(factory)
    def make(*args, pin_memory=False, **kwargs):
        tensor = factory(*args, **kwargs)
        return mark(tensor) if pin_memory else tensor

    return make
