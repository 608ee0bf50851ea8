"""Copying tensors to the accelerator while it computes."""

from typing import Any

import torch

from resumable.devices.traits import has_streams, module_of

# CUDA takes this much from ordinary memory without waiting, which is quicker than pinning it and changing streams.
_SMALL_BYTES = 64 << 10


def upload_small(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a `tensor` to a `device` on the present stream, without waiting. It must not be written to afterwards."""
    return tensor.to(device, non_blocking=has_streams(device))


class Uploader:
    """Copies large tensors from pinned memory on a stream of its own, so that no kernel has to wait for them.

    Args:
        device: Where they go.
        may_be_reused: Whether a tensor's owner may write to it as soon as `start` has returned.
    """

    def __init__(self, device: torch.device, may_be_reused: bool) -> None:
        self.device = device
        self._may_be_reused = may_be_reused
        self._stream: Any = None
        self._under_way: list[torch.Tensor] = []

    def start(self, tensor: torch.Tensor) -> torch.Tensor:
        """Begin to copy `tensor`. The result may be used after the next `finish`."""
        is_dense_on_host = tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
        if not (has_streams(self.device) and is_dense_on_host):
            return tensor.to(self.device)
        can_be_pinned = not tensor.requires_grad and 0 not in tensor.stride()
        if can_be_pinned and self._may_be_reused and tensor.is_pinned():  # Only pinned memory is read late.
            tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        if tensor.nbytes <= _SMALL_BYTES or not can_be_pinned:
            return upload_small(tensor, self.device)
        module = module_of(self.device)
        self._stream = self._stream or module.Stream(self.device)
        pinned = tensor.pin_memory()
        with module.stream(self._stream):
            copy = pinned.to(self.device, non_blocking=True)
        self._under_way.append(copy)
        return copy

    def finish(self) -> None:
        """Make the kernels that follow wait for the copies. The host does not wait."""
        if not self._under_way:
            return
        computing = module_of(self.device).current_stream(self.device)
        computing.wait_stream(self._stream)
        for copy in self._under_way:
            copy.record_stream(computing)  # Otherwise its memory could go to the next copy while kernels read it.
        self._under_way = []
