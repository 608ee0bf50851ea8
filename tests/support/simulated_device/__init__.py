"""A simulated accelerator, "sim": real numbers and CUDA's rules, in pure Python and without a GPU.

Its tensors are plain tensors on torch's PrivateUse1 key. They point at CPU memory, so each kernel is the CPU's own.
Each process sees one device, number 0, as under a scheduler that binds a GPU to each task.

    memory.py           tensors on the device, and how much memory they take
    pinned_memory.py    host memory that counts as pinned
    kernels.py          runs any operation on the CPU
    kernel_rules.py     what CUDA's kernels refuse, wait for, or cannot do deterministically
    copies.py           copies between the host and the device
    streams.py          streams and events, which hold copies back until something waits for them
    host_waits.py       lists the host's waits for the device, and raises late errors
    generator.py        the device's random generator
    autocast.py         mixed precision
    process_group.py    a back end with NCCL's rules
    gloo.py             lets gloo carry the device's tensors, as it does CUDA's
    device_module.py    torch.sim and torch.accelerator
    for_deepspeed.py    makes it DeepSpeed's accelerator too, in the ranks of tests/support/ranks.py

Not simulated: the rounding and speed of CUDA's kernels, kernels that run late (only copies do), the reuse of memory
that `record_stream` guards against, running out of memory, sparse tensors, graphs, torch.compile, the generic classes
`torch.Stream`, `torch.Event` and `torch.Generator`, and `tensor.is_cuda`.
"""

import functools

import torch

from tests.support.simulated_device import (
    autocast,
    copies,
    device_module,
    gloo,
    kernels,
    memory,
    pinned_memory,
    process_group,
)
from tests.support.simulated_device.copies import bytes_copied_to_host
from tests.support.simulated_device.host_waits import fail_late, waits
from tests.support.simulated_device.memory import NAME, refuse_float64, set_free_memory

__all__ = ["NAME", "bytes_copied_to_host", "fail_late", "install", "refuse_float64", "set_free_memory", "waits"]

_libraries = []  # Kernels stay registered only as long as their library lives.


@functools.cache
def install():
    """Make "sim" this process's accelerator. It cannot be undone, and a second call does nothing."""
    fallbacks = torch.library.Library("_", "IMPL")
    operations = torch.library.Library("aten", "IMPL")
    collectives = torch.library.Library("c10d", "IMPL")
    _libraries.extend([fallbacks, operations, collectives])
    device_module.install()
    memory.install(operations)
    pinned_memory.install()
    kernels.install(fallbacks, operations)
    copies.install(operations)
    autocast.install(fallbacks, operations)
    process_group.install()
    gloo.install(collectives)
