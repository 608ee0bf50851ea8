"""One kernel for every operation: run the CPU's on the same memory, and hand the result back as the device's.

It is registered as a fallback, so a library may still give the device its own kernel for an operation.
"""

import contextlib
import functools

import torch

from tests.support.simulated_device import generator, kernel_rules, memory, streams

# For a device that it does not know, torch takes another way with these, which has other bits or ends nowhere.
_RUN_WHOLE = ["convolution", "convolution_backward", "native_layer_norm", "native_group_norm"]


def install(fallbacks, operations):
    fallbacks.fallback(_run_on_cpu, memory.DISPATCH_KEY)
    for name in _RUN_WHOLE + _structured_operations():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        operation = getattr(getattr(torch.ops.aten, packet), overload or "default")
        operations.impl(operation, functools.partial(_run_on_cpu, operation), memory.DISPATCH_KEY)


def _structured_operations():
    """torch would run each of these as several operations, which takes twice as long and counts some waits twice."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    return [
        name for name in names if has_kernel(name, "CompositeExplicitAutogradNonFunctional") and has_kernel(name, "CPU")
    ]


class _Signature:
    """What an operation's schema says, read once."""

    def __init__(self, operation):
        arguments = list(enumerate(operation._schema.arguments))
        self.name = operation._schema.name.partition("::")[2]
        self.is_random = torch.Tag.nondeterministic_seeded in operation.tags
        self._written = [(place, argument.name) for place, argument in arguments if argument.is_write]
        self._tensor_places = [place for place, argument in arguments if str(argument.type) == "Tensor"]

    def outputs(self, args, kwargs):
        return tensors_in([args[place] if place < len(args) else kwargs.get(name) for place, name in self._written])

    def has_number_for_tensor(self, args):
        return any(isinstance(args[place], int | float | complex) for place in self._tensor_places if place < len(args))


_signature_of = functools.cache(_Signature)


def _run_on_cpu(operation, *args, **kwargs):
    memory.initialize()
    signature = _signature_of(operation)
    tensors = tensors_in([args, list(kwargs.values())])
    outputs = signature.outputs(args, kwargs)
    kernel_rules.check_devices(signature.name, args, tensors, outputs)
    kernel_rules.check_determinism(signature.name, args)
    streams.current_stream().run_copies_before(tensors)
    if kind := kernel_rules.kind_of_wait(signature.name, args, kwargs):
        streams.wait_for_current_stream(kind)

    # The 2 of `tensor * 2` arrives as a Python number, which only torch's public function takes for a tensor.
    if signature.has_number_for_tensor(args):
        operation = getattr(torch, signature.name, operation.overloadpacket)
    views = {id(tensor): memory.host_view(tensor) for tensor in tensors}
    host_kwargs = {name: _to_host(value, views) for name, value in kwargs.items()}
    with generator.in_place_of_the_hosts() if signature.is_random else contextlib.nullcontext():
        result = operation(*_to_host(args, views), **host_kwargs)

    for output in outputs:
        if _placement(output) != _placement(views[id(output)]):  # The kernel has resized it.
            memory.point_at(output, views[id(output)])
    return _to_device(result, {id(views[id(tensor)]): tensor for tensor in tensors})


def tensors_in(values):
    """The tensors in nested lists and tuples. torch's pytree would double the cost of a small kernel."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def _placement(tensor):
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _to_host(value, views):
    if isinstance(value, torch.Tensor):
        return views[id(value)]
    if isinstance(value, list | tuple):
        return [_to_host(item, views) for item in value]
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _to_device(result, originals):
    if isinstance(result, torch.Tensor):
        return originals[id(result)] if id(result) in originals else memory.device_view(result)
    if isinstance(result, list):
        return [_to_device(item, originals) for item in result]
    if isinstance(result, tuple):
        return tuple(_to_device(item, originals) for item in result)
    return result
