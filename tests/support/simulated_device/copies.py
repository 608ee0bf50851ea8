"""Copies to, from and within the device."""

import torch

from tests.support.simulated_device import memory, pinned_memory, streams


class _Count:
    bytes_to_host = 0


def bytes_copied_to_host():
    """By all threads, since the process began."""
    return _Count.bytes_to_host


def install(operations):
    operations.impl("_copy_from", _copy, memory.DISPATCH_KEY)
    operations.impl("_to_copy", _copy_to_new_tensor, memory.DISPATCH_KEY)


def _copy(source, target, non_blocking=False):
    memory.initialize()
    if not target.numel():
        return target
    stream = streams.current_stream()
    if target.is_cpu:
        _Count.bytes_to_host += target.nbytes
    if source.is_cpu:
        stream.finish_copies_into(source)

    if source.is_cpu == target.is_cpu:
        _copy_now(source, target, stream)
    elif not non_blocking:
        streams.wait_for_current_stream("blocking copy to host" if target.is_cpu else "blocking copy to device")
        _copy_now(source, target, stream)
    elif stream is not streams.default_stream():
        stream.enqueue(streams.PendingCopy(source, target))
    elif target.is_cpu:
        # The default stream's next kernel would read its source anyway. Only the host is kept waiting.
        copy = streams.PendingCopy(source, target)
        copy.run()
        stream.enqueue(copy)
    else:
        _copy_now(source, target, stream)
    return target


def _copy_now(source, target, stream):
    stream.run_copies_before([source, target])
    memory.host_view(target).copy_(memory.host_view(source))


def _copy_to_new_tensor(source, *, non_blocking=False, **options):
    """What `tensor.to` calls."""
    device = options.get("device") or source.device
    if not non_blocking or device.type == source.device.type:
        return torch.ops.aten._to_copy.default.redispatch(memory.CPU_KERNEL, source, **options)
    target = torch.empty_like(source, **options)
    # Fresh memory may hold the right values by chance, from an earlier copy. These bytes read as NaN or -1.
    memory.host_view(target).untyped_storage().fill_(0xFF)
    if target.is_cpu:
        pinned_memory.mark(target)
    return _copy(source, target, non_blocking=True)
