"""Lets a gloo group carry the device's tensors, as it does CUDA's when several ranks share one GPU."""

import functools
import warnings

import torch
from torch.utils._pytree import tree_map_only

from tests.support.simulated_device import kernels, memory, streams

_COLLECTIVES = [
    "allreduce_",
    "reduce_",
    "broadcast_",
    "allgather_",
    "_allgather_base_",
    "_reduce_scatter_base_",
    "alltoall_",
    "alltoall_base_",
    "gather_",
    "scatter_",
    "barrier",
]


def install(collectives):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name in _COLLECTIVES:
            operation = getattr(torch.ops.c10d, name).default
            collectives.impl(name, functools.partial(_run_on_host, operation), memory.DISPATCH_KEY)


def _run_on_host(operation, *args, **kwargs):
    streams.current_stream().run_copies_before(kernels.tensors_in(args))
    return operation(*tree_map_only(torch.Tensor, memory.host_view, args), **kwargs)
