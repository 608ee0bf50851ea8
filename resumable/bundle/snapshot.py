"""A copy of a bundle's tensors, so that training may go on while they are written."""

import threading
from collections.abc import Container

import numpy as np
import torch

Files = dict[str, dict[str, torch.Tensor]]

_WORTH_DELAYING = 1 << 16  # Bytes.


class Snapshot:
    """Its memory is reused by each save.

    Tensors that are not expected to change soon are copied late, beside the next forward and backward pass. Until then
    torch holds them copy-on-write, so a write through torch or NumPy that does come only costs time. One through a
    pointer that was taken earlier would not be seen, so this is for tensors that no code of the user's is given.
    """

    def __init__(self) -> None:
        self._memory: dict[tuple[str, str], torch.Tensor] = {}
        self._late: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._lent: list[torch.Tensor] = []
        self._lock = threading.Lock()

    def take(self, files: Files, resting: Container[str]) -> None:
        """Put a copy in the place of each tensor. Those of the files that are `resting` are whole after `finish`."""
        for unused in self._memory.keys() - {(name, key) for name, tensors in files.items() for key in tensors}:
            del self._memory[unused]
        devices = set()
        for name, tensors in files.items():
            for key, tensor in tensors.items():
                copy = self._memory.get((name, key))
                if copy is None or copy.shape != tensor.shape or copy.dtype != tensor.dtype:
                    copy = _room_for(tensor)
                tensors[key] = self._memory[name, key] = copy
                if name in resting and (clone := _lazy_clone(tensor)) is not None:
                    self._late.append((copy, clone))
                    self._lent.append(tensor)
                else:
                    copy.copy_(tensor.detach(), non_blocking=tensor.is_cuda)
                    devices.add(tensor.device)
        for device in devices:
            if device.type == "cuda":
                torch.cuda.synchronize(device)

    def finish(self) -> None:
        """From any thread."""
        with self._lock:
            while self._late:
                torch.Tensor.copy_(*self._late[-1])
                self._late.pop()

    def give_back(self) -> None:
        """Before the resting tensors change. With their clones gone, they own their memory again without a copy."""
        if self._lent:
            self.finish()
            while self._lent:
                self._lent.pop().data_ptr()  # Asks for write access, which a kernel may not do inside a parallel loop.

    def close(self) -> None:
        self.give_back()
        self._memory.clear()


def _room_for(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_cuda or tensor.nbytes < _WORTH_DELAYING:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    # NumPy asks for huge pages, which makes the first save's page faults several times cheaper.
    return torch.from_numpy(np.empty(tensor.nbytes, np.uint8)).view(tensor.dtype).view(tensor.shape)


def _lazy_clone(tensor: torch.Tensor) -> torch.Tensor | None:
    # Memory that NumPy can see is not resizable, and would be written to behind torch's back.
    if tensor.nbytes < _WORTH_DELAYING or not tensor.is_cpu or not tensor.untyped_storage().resizable():
        return None
    try:
        return tensor.detach()._lazy_clone()
    except RuntimeError:  # It is another allocator's, such as shared or pinned memory.
        return None
