"""The device's default back end, "strict": gloo underneath, with NCCL's rules on top.

Above all, a rank is not told that another has died or left. It waits until the timeout, or until it aborts its group.
"""

import contextlib
import ctypes
import threading
import time
import types

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from tests.support.simulated_device import device_module, kernels, memory, streams

BACKEND = "strict"
_UNSUPPORTED_TYPES = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
_POLL_SECONDS = 0.0002


def install():
    dist.Backend.register_backend(BACKEND, StrictGroup, devices=[memory.NAME])
    dist.Backend.default_device_backend_map[memory.NAME] = BACKEND


class _Work(dist.Work):
    """A collective under way. `afterwards` runs once it has succeeded."""

    def __init__(self, gloos_work, timeout, aborted, afterwards=None):
        super().__init__()
        self._gloos_work = gloos_work
        self._deadline = time.monotonic() + timeout.total_seconds()
        self._aborted = aborted
        self._afterwards = afterwards

    def is_completed(self):
        if not self._gloos_work.is_completed():
            return False
        try:
            self._gloos_work.wait()
        except RuntimeError:  # gloo has noticed that a rank is gone. NCCL would not have.
            return False
        if self._afterwards:
            self._afterwards()
            self._afterwards = None
        return True

    def wait(self, timeout=None):
        while not self.is_completed():
            if self._aborted.wait(_POLL_SECONDS):
                raise dist.DistBackendError("The communicator was aborted.")
            if time.monotonic() > self._deadline:
                raise dist.DistBackendError("Watchdog caught collective operation timeout.")
        return True


class StrictGroup(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.options = types.SimpleNamespace(_timeout=timeout)
        self._aborted = threading.Event()
        store.set(f"device/{rank}", str(device_module.get_device_properties().uuid))
        self._has_duplicates = len({store.get(f"device/{other}") for other in range(size)}) < size
        self._gloo = dist.ProcessGroupGloo(dist.PrefixStore("collectives", store), rank, size, timeout)
        # A group of its own, so that a rank's leaving is never matched with another rank's collective.
        self._leaving = dist.ProcessGroupGloo(dist.PrefixStore("leaving", store), rank, size, timeout)
        # Rank 0 may host the store, so it must not go on and end while another rank is still connecting.
        self._leaving.barrier().wait()

    def shutdown(self):
        """Like ncclCommFinalize, this waits for the other ranks, and does not wake them."""
        with contextlib.suppress(dist.DistBackendError):
            self._watch(self._leaving.barrier()).wait()

    def abort(self):
        self._aborted.set()
        # gloo's destructor would wait for the collectives that are under way, so it must never run.
        for group in self._gloo, self._leaving:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))

    def allreduce(self, *args, **kwargs):
        return self._start("allreduce", *args, **kwargs)

    def reduce(self, *args, **kwargs):
        return self._start("reduce", *args, **kwargs)

    def broadcast(self, *args, **kwargs):
        return self._start("broadcast", *args, **kwargs)

    def allgather(self, *args, **kwargs):
        return self._start("allgather", *args, **kwargs)

    def gather(self, *args, **kwargs):
        return self._start("gather", *args, **kwargs)

    def scatter(self, *args, **kwargs):
        return self._start("scatter", *args, **kwargs)

    def alltoall(self, *args, **kwargs):
        return self._start("alltoall", *args, **kwargs)

    def all_to_all_single(self, *args, **kwargs):
        return self._start("alltoall_base", *args, **kwargs)

    def barrier(self, opts=None):
        return self._start("barrier")

    def all_gather_single(self, output, own, opts=None):
        self._check([output, own])
        return self._start("allgather", [list(output.view(self.size(), -1))], [own.view(-1)])

    def reduce_scatter_single(self, output, whole, opts):
        """gloo's own does its work only in a wait that cannot be aborted."""
        self._check([output, whole])
        total = memory.host_view(whole).clone().view(self.size(), *output.shape)
        averages = opts.reduceOp == dist.ReduceOp.AVG

        def keep_own_part():
            own = total[self.rank()]
            memory.host_view(output).copy_(own / self.size() if averages else own)

        return self._watch(self._gloo.allreduce(total, dist.ReduceOp.SUM if averages else opts.reduceOp), keep_own_part)

    # The names by which torch's C++ code calls them.
    alltoall_base = all_to_all_single
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single

    def _start(self, name, *args, **kwargs):
        self._check(kernels.tensors_in(args))
        on_host = tree_map_only(torch.Tensor, memory.host_view, args)
        return self._watch(getattr(self._gloo, name)(*on_host, **kwargs))

    def _watch(self, gloos_work, afterwards=None):
        return _Work(gloos_work, self.options._timeout, self._aborted, afterwards)

    def _check(self, tensors):
        for tensor in tensors:
            if not memory.is_on_device(tensor):
                raise RuntimeError(f"No backend type associated with device type {tensor.device.type}")
            if tensor.is_sparse or not tensor.is_contiguous():
                raise ValueError("Tensors must be contiguous")
            if tensor.dtype in _UNSUPPORTED_TYPES:
                raise TypeError(f"Input tensor data type is not supported for NCCL process group: {tensor.dtype}")
        if self._has_duplicates:  # NCCL connects at the first collective, and only then notices.
            raise dist.DistBackendError("Duplicate GPU detected: two ranks are on the same device.")
        if self._aborted.is_set():
            raise dist.DistBackendError("The communicator was aborted.")
        streams.current_stream().run_copies_before(tensors)

    # torch keeps the following in a back end in C++, which a group in Python does not have.

    def getBackendName(self):
        return BACKEND

    def _get_backend(self, device):
        if device.type != memory.NAME:
            raise RuntimeError(f"No backend type associated with device type {device.type}")
        return self

    @property
    def _device_types(self):
        return [torch.device(memory.NAME)]

    @property
    def group_name(self):
        return dist.distributed_c10d._world.pg_names[self]
