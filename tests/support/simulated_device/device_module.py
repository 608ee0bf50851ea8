"""`torch.sim`, with the names of `torch.cuda`, and the parts of `torch.accelerator` that need a back end in C++."""

import contextlib
import functools
import os
import types
import uuid
from typing import NamedTuple

import torch

from tests.support.simulated_device import generator, memory, streams

_PRODUCT_NAME = "Simulated accelerator"


class Properties(NamedTuple):
    name: str
    uuid: uuid.UUID
    total_memory: int


def get_device_properties(device=None):
    """Each rank has a device of its own, unless SIMULATED_DEVICE_IS_SHARED is set."""
    memory.initialize()
    number = 0 if os.environ.get("SIMULATED_DEVICE_IS_SHARED") else _first_local_rank()
    return Properties(_PRODUCT_NAME, uuid.UUID(int=number + 1), memory.TOTAL_BYTES)


@functools.cache
def _first_local_rank():
    """A process keeps its device when LOCAL_RANK is rewritten later, as it is for DeepSpeed."""
    return int(os.environ.get("LOCAL_RANK", "0"))


def set_device(device):
    index = device if isinstance(device, int) else torch.device(device).index
    if index != 0:
        raise torch.AcceleratorError(f"{memory.NAME} error: invalid device ordinal {index}")
    memory.initialize()


def current_device():
    memory.initialize()
    return 0


# Under the same name in torch.accelerator and in the device's module.
_IN_BOTH = {
    "current_stream": streams.current_stream,
    "set_stream": streams.set_stream,
    "synchronize": streams.synchronize,
    "empty_cache": lambda: None,
    "memory_allocated": memory.memory_allocated,
    "max_memory_allocated": memory.max_memory_allocated,
    # There is no cache, so no more is reserved than is allocated.
    "memory_reserved": memory.memory_allocated,
    "max_memory_reserved": memory.max_memory_allocated,
    "reset_peak_memory_stats": memory.reset_peak_memory_stats,
}
_IN_ACCELERATOR = {
    "set_device_index": set_device,
    "current_device_index": current_device,
    "get_memory_info": memory.get_memory_info,
}
_IN_MODULE = {
    "is_available": lambda: True,
    "is_initialized": memory.is_initialized,
    "_is_in_bad_fork": memory.is_in_bad_fork,
    "device_count": lambda: 1,
    "current_device": current_device,
    "set_device": set_device,
    "device": lambda device: contextlib.nullcontext(),
    "get_device_name": lambda device=None: _PRODUCT_NAME,
    "get_device_properties": get_device_properties,
    "mem_get_info": memory.get_memory_info,
    "get_amp_supported_dtype": lambda: [torch.float16, torch.bfloat16],
    "is_bf16_supported": lambda: True,
    "manual_seed": generator.manual_seed,
    "manual_seed_all": generator.manual_seed,
    "initial_seed": generator.initial_seed,
    "get_rng_state": generator.get_rng_state,
    "set_rng_state": generator.set_rng_state,
    "Stream": streams.Stream,
    "Event": streams.Event,
    "stream": streams.stream,
    "default_stream": streams.default_stream,
}


def install():
    module = types.ModuleType(f"torch.{memory.NAME}")
    vars(module).update(_IN_BOTH | _IN_MODULE)
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(memory.NAME, module)
    vars(torch.accelerator).update(_IN_BOTH | _IN_ACCELERATOR)
    vars(torch.accelerator.memory).update(_IN_BOTH | _IN_ACCELERATOR)
    torch.Tensor.record_stream = streams.record_stream
