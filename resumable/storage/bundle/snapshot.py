"""A copy of a bundle's tensors, so that training may go on while they are written."""

import numpy as np
import torch

# By a file's name, its tensors by their keys.
Files = dict[str, dict[str, torch.Tensor]]

_WORTH_HUGE_PAGES = 1 << 16  # Bytes.


class Snapshot:
    """Host memory for a copy of the state, which each save reuses."""

    def __init__(self) -> None:
        self._memory: dict[tuple[str, str], torch.Tensor] = {}

    def take(self, files: Files) -> None:
        """Copy tensors to host memory. The copies are valid until the next call.

        Args:
            files: Each tensor in it is replaced by its copy.
        """
        needed = {(name, key) for name, tensors in files.items() for key in tensors}
        for unused in self._memory.keys() - needed:
            del self._memory[unused]
        devices = set()
        for name, tensors in files.items():
            for key, tensor in tensors.items():
                copy = self._memory.get((name, key))
                if copy is None or copy.shape != tensor.shape or copy.dtype != tensor.dtype:
                    copy = _room_for(tensor)
                    self._memory[name, key] = copy
                copy.copy_(tensor.detach(), non_blocking=tensor.is_cuda)
                tensors[key] = copy
                devices.add(tensor.device)
        for device in devices:
            if device.type == "cuda":
                torch.cuda.synchronize(device)

    def close(self) -> None:
        """Free the memory."""
        self._memory.clear()


def _room_for(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_cuda or tensor.nbytes < _WORTH_HUGE_PAGES:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    # NumPy asks for huge pages, which makes the first save's page faults several times cheaper.
    memory = torch.from_numpy(np.empty(tensor.nbytes, np.uint8))
    return memory.view(tensor.dtype).view(tensor.shape)
