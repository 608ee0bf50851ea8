"""torch.autocast("sim"), for the commonest operations of CUDA's two lists."""

import functools

import torch
from torch.utils._pytree import tree_map_only

from tests.support.simulated_device import memory

_KEY = f"Autocast{memory.DISPATCH_KEY}"
_WITHOUT_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
_IN_LOW_PRECISION = ["linear", "matmul", "mm", "bmm", "addmm", "conv1d", "conv2d", "scaled_dot_product_attention"]
_IN_FLOAT32 = ["cross_entropy_loss", "nll_loss", "mse_loss", "layer_norm"]


def install(fallbacks, operations):
    fallbacks.fallback(torch.library.fallthrough_kernel, _KEY)
    for name in _IN_LOW_PRECISION + _IN_FLOAT32:
        operations.impl(name, functools.partial(_cast_and_run, name), _KEY)


def _cast_and_run(name, *args, **kwargs):
    dtype = torch.float32 if name in _IN_FLOAT32 else torch.get_autocast_dtype(memory.NAME)

    def cast(tensor):
        is_eligible = memory.is_on_device(tensor) and tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if is_eligible else tensor

    with torch._C._ExcludeDispatchKeyGuard(_WITHOUT_AUTOCAST):
        args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        return getattr(torch.ops.aten, name).default(*args, **kwargs)
