"""Turning a batch into a message for another process, and back.

torch puts each tensor in shared memory, and the receiver then asks the sender for its file descriptor. That takes about
a millisecond, and needs a sender that still answers. Here small tensors travel inside the message, and the descriptors
of the others beside it.
"""

import io
import os
import pickle
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
from torch.multiprocessing import get_sharing_strategy, reductions

_LARGEST_COPIED_BYTES = 128 << 10


class Parcel(NamedTuple):
    """One message between two processes of a loader.

    Args:
        data: Its bytes.
        descriptors: The open files that travel with it. Whoever uses the parcel up closes them.
    """

    data: bytes | bytearray | memoryview
    descriptors: Sequence[int] = ()

    def close(self) -> None:
        """Close its descriptors."""
        for descriptor in self.descriptors:
            os.close(descriptor)


def pack(value: Any) -> Parcel:
    """Make a parcel of a `value`. It acts on storages, so tensors that share memory still do when they arrive."""
    descriptors: list[int] = []

    def reduce_storage(storage: torch.UntypedStorage) -> Any:
        if storage.device.type != "cpu" or not storage.nbytes():
            return reductions.reduce_storage(storage)
        if storage.nbytes() <= _LARGEST_COPIED_BYTES:
            return _copied_storage, (bytearray(torch.empty(0, dtype=torch.uint8).set_(storage).numpy()),)
        if get_sharing_strategy() != "file_descriptor":
            return reductions.reduce_storage(storage)
        descriptor, size = storage._share_fd_cpu_()
        descriptors.append(os.dup(descriptor))  # The storage closes its own, perhaps before the parcel has left.
        return _shared_storage, (len(descriptors) - 1, size)

    buffer = io.BytesIO()
    pickler: Any = ForkingPickler(buffer)
    pickler.dispatch_table[torch.UntypedStorage] = reduce_storage
    pickler.dump(value)
    return Parcel(buffer.getbuffer(), descriptors)


def unpack(parcel: Parcel) -> Any:
    """Return the value in a `parcel`, and use that up."""
    if not parcel.descriptors:
        return pickle.loads(parcel.data)
    try:
        return _Unpickler(parcel).load()
    finally:
        parcel.close()


class _Unpickler(pickle.Unpickler):
    def __init__(self, parcel: Parcel) -> None:
        super().__init__(io.BytesIO(parcel.data))
        self._descriptors = parcel.descriptors

    def find_class(self, module: str, name: str) -> Any:
        """Look up a function that the pickle names. The one for shared memory gets this parcel's descriptors."""
        found = super().find_class(module, name)
        if found is not _shared_storage:
            return found
        descriptors = self._descriptors
        return lambda number, size: _shared_storage(descriptors[number], size)


def _copied_storage(data: bytearray) -> torch.UntypedStorage:
    return torch.frombuffer(data, dtype=torch.uint8).clone().untyped_storage()  # Aligned, as torch's own memory is.


def _shared_storage(descriptor: int, size: int) -> Any:
    return torch.UntypedStorage._new_shared_fd_cpu(descriptor, size)  # type: ignore[attr-defined]
