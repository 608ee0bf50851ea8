"""One large block of host memory that an accelerator can copy into by itself."""

import contextlib
import mmap

import numpy as np
import torch

from resumable.devices.traits import has_streams


class HostMemory:
    """A block of exactly the size asked for. torch's own allocator would round a pinned one up to a power of 2.

    Args:
        size: In bytes.
        device: What will copy into it. It is pinned only if that has any use.

    Attributes:
        bytes: The block, as a tensor.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self._is_registered = False
        if not (size and has_streams(device)):
            # NumPy asks for huge pages, which makes the first page faults several times cheaper.
            self.bytes = torch.from_numpy(np.empty(max(size, 1), np.uint8))
        elif device.type == "cuda":
            # A shared mapping, as Linux copies private pinned pages for every loader worker that is forked.
            self.bytes = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)
            self._register_with_cuda(device)
        else:
            self.bytes = torch.empty(size, dtype=torch.uint8, device="cpu").pin_memory()

    def close(self) -> None:
        """Unpin the block. It is freed once no tensor refers to it."""
        if self._is_registered:
            self._is_registered = False
            torch.cuda.cudart().cudaHostUnregister(self.bytes.data_ptr())

    def _register_with_cuda(self, device: torch.device) -> None:
        status = torch.cuda.cudart().cudaHostRegister(self.bytes.data_ptr(), len(self.bytes), 0)
        self._is_registered = int(status) == 0
        if not self._is_registered:
            # Some systems limit pinned memory. Copies then block, but are right. CUDA reports the refusal once more,
            # at the next kernel, which must not be the script's.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=device)
