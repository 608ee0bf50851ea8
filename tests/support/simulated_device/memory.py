"""Tensors on the device. The storage of each is an alias of a CPU storage, which holds the bytes."""

import copy
import os

import torch

NAME = "sim"
DISPATCH_KEY = "PrivateUse1"
TOTAL_BYTES = 16 << 30
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

# These touch only sizes and strides, so the CPU's code serves any device.
_VIEWS = ["as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"]
_SET_STORAGE = torch.ops.aten.set_.source_Storage_storage_offset


class _State:
    process = None  # The id of the process that first used the device.
    allocated = 0
    peak = 0
    free = None
    refuses_float64 = False


class _Allocation:
    """The CPU storage behind a storage of the device. It counts as allocated for as long as it lives."""

    def __init__(self, storage):
        self.storage = storage
        self._size = storage.nbytes()
        _State.allocated += self._size
        _State.peak = max(_State.peak, _State.allocated)

    def __del__(self, state=_State):  # At exit, the module's names may be gone before the last tensor is.
        state.allocated -= self._size


def initialize():
    """Note that the device is in use. Like CUDA, it is then lost to forked children."""
    if is_in_bad_fork():
        raise RuntimeError(f"Cannot re-initialize {NAME} in forked subprocess.")
    _State.process = os.getpid()


def is_initialized():
    return _State.process == os.getpid()


def is_in_bad_fork():
    return _State.process not in (None, os.getpid())


def refuse_float64(refuses):
    """Have no float64, like Apple's MPS."""
    _State.refuses_float64 = refuses


def set_free_memory(size):
    """Report `size` bytes as free, whatever is allocated. None goes back to counting."""
    _State.free = size


def memory_allocated(device=None):
    return _State.allocated


def max_memory_allocated(device=None):
    return _State.peak


def reset_peak_memory_stats(device=None):
    _State.peak = _State.allocated


def get_memory_info(device=None):
    """The free bytes and the total."""
    initialize()
    free = TOTAL_BYTES - _State.allocated if _State.free is None else _State.free
    return free, TOTAL_BYTES


def is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def host_view(tensor):
    """A CPU tensor on the same memory as `tensor`, which may be on either side."""
    if tensor.is_cpu:
        return tensor
    view = torch._C._VariableFunctions.empty(0, dtype=tensor.dtype, device="cpu")
    view.set_(tensor.untyped_storage().allocation.storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.is_complex() or tensor.is_neg():
        torch._C._set_conj(view, tensor.is_conj())
        torch._C._set_neg(view, tensor.is_neg())
    return view


def device_view(on_host):
    """A new tensor of the device, on the memory of a CPU tensor."""
    if _State.refuses_float64 and on_host.dtype == torch.float64:
        raise TypeError(f"Cannot convert a {NAME} Tensor to float64 dtype, as the device doesn't support float64.")
    tensor = torch._C._acc.create_empty_tensor((0,), on_host.dtype)
    point_at(tensor, on_host)
    return tensor


def point_at(tensor, on_host):
    """Give a tensor of the device the memory and the shape of a CPU tensor."""
    storage = on_host.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device(NAME, 0), storage.nbytes())
    alias.allocation = _Allocation(storage)  # A storage's Python object lives as long as the storage does.
    with torch._C._AutoDispatchBelowADInplaceOrView():
        _SET_STORAGE.redispatch(CPU_KERNEL, tensor, alias, on_host.storage_offset(), on_host.shape, on_host.stride())


def install(operations):
    for name in _VIEWS:
        _use_cpu_kernel(operations, getattr(torch.ops.aten, name).default)
    _use_cpu_kernel(operations, _SET_STORAGE)
    _use_cpu_kernel(operations, torch.ops.aten.set_.source_Storage)
    _use_cpu_kernel(operations, torch.ops.aten.set_.source_Tensor)
    # As with CUDA, `parameter.data = ...` may change the device, so Module.to() keeps parameters and their ties.
    for key in DISPATCH_KEY, f"Autograd{DISPATCH_KEY}":
        operations.impl("_has_compatible_shallow_copy_type", lambda one, other: True, key)
    _do_without_an_allocator()


def _use_cpu_kernel(operations, operation):
    operations.impl(operation, lambda *args, **kwargs: operation.redispatch(CPU_KERNEL, *args, **kwargs), DISPATCH_KEY)


def _do_without_an_allocator():
    """A back end in Python has no allocator, and torch crashes wherever it asks for one."""
    torchs_deepcopy = torch.Tensor.__deepcopy__
    torchs_reduce = torch.Tensor.__reduce_ex__
    torchs_resize = torch.UntypedStorage.resize_

    def deepcopy(tensor, memo):
        if type(tensor) is not torch.Tensor or not is_on_device(tensor):
            return torchs_deepcopy(tensor, memo)
        twin = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        vars(twin).update(copy.deepcopy(vars(tensor), memo))
        return twin

    def reduce(tensor, protocol):
        if type(tensor) is not torch.Tensor or not is_on_device(tensor):
            return torchs_reduce(tensor, protocol)
        description = tensor.detach().cpu(), tensor.dtype, str(tensor.device), tensor.requires_grad
        return torch._utils._rebuild_device_tensor_from_cpu_tensor, description

    def resize(storage, size):
        # FSDP frees its gathered weights by resizing them to 0. Here they keep their memory.
        return storage if storage.device.type == NAME else torchs_resize(storage, size)

    torch.Tensor.__deepcopy__ = deepcopy
    torch.Tensor.__reduce_ex__ = reduce
    torch.UntypedStorage.resize_ = resize
