"""Sending a batch's small tensors from a worker inside the batch's own message.

torch puts each tensor in shared memory, and hands over its file descriptor on a connection of its own. That takes about
a millisecond, in which a pipe carries several hundred KiB.
"""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing import reductions

_LARGEST_BYTES = 128 << 10


def send_small_tensors_by_value() -> None:
    """Call it in a worker. It acts on storages, so tensors that share memory still do when they arrive."""
    ForkingPickler.register(torch.UntypedStorage, _reduce)


def _reduce(storage: torch.UntypedStorage) -> Any:
    if storage.device.type != "cpu" or not 0 < storage.nbytes() <= _LARGEST_BYTES:
        return reductions.reduce_storage(storage)
    return _rebuild, (bytearray(torch.empty(0, dtype=torch.uint8).set_(storage).numpy()),)


def _rebuild(data: bytearray) -> torch.UntypedStorage:
    return torch.frombuffer(data, dtype=torch.uint8).clone().untyped_storage()  # Aligned, as torch's own memory is.
