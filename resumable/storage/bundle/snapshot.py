"""A copy of a bundle's tensors, so that training may go on while they are written.

A script may write to any tensor as soon as the save has returned. So the tensors on an accelerator are first copied
within its own memory, which takes a millisecond for each gigabyte, and the thread that writes brings that copy to the
host while training goes on. What finds no room there goes straight to the host, ahead of the next step's kernels.
"""

from collections import defaultdict
from collections.abc import Iterable, Set
from typing import Any, NamedTuple

import torch

from resumable.devices.host_memory import HostMemory
from resumable.devices.traits import has_streams, module_of, unused_memory

# By a file's name, its tensors by their keys.
Files = dict[str, dict[str, torch.Tensor]]

_ALIGNMENT = 64
# Copies to the host take turns, on whichever stream. A step's own read should not queue behind more than this.
_CHUNK_BYTES = 16 << 20


class _Group(NamedTuple):
    """Those tensors of one file that have the same device and type, and so can be copied as one."""

    file: dict[str, torch.Tensor]
    keys: list[str]
    size: int  # In bytes.


class Snapshot:
    """One block of host memory for a copy of the state, which each save reuses.

    Args:
        device: Where the run computes.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._memory = HostMemory(0, device)
        self._may_stage = False
        self._is_first = True
        self._staged: list[tuple[torch.Tensor, torch.Tensor]] = []  # Each copy on the device, and its place here.
        self._copies_queued: Any = None  # An event.
        self._side_stream: Any = None

    def reserve(self, files: Files) -> None:
        """Take the memory for these `files` now, as pinning it is slow. Call it once a whole step has run."""
        self._make_room(_groups(files.values()))
        self._may_stage = True  # What is free on the device from now on is memory that a step does not need.

    @torch.no_grad()
    def take(self, files: Files, frozen: Set[str] = frozenset()) -> None:
        """Begin to copy tensors to host memory. The copies are valid from `finish` until the next call.

        Args:
            files: Each tensor in it is replaced by its copy.
            frozen: The files that later saves will probably not have, and for which no memory is kept at first.
        """
        passing = frozen if self._is_first else frozenset()
        self._is_first = False
        for name in passing:
            files[name].update({key: tensor.to("cpu", copy=True) for key, tensor in files[name].items()})

        groups = _groups(tensors for name, tensors in files.items() if name not in passing)
        self._make_room(groups)
        room_on_device = self._room_on_device()
        offset = 0
        for group in groups:
            originals = [group.file[key] for key in group.keys]
            flat = self._memory.bytes[offset : offset + group.size].view(originals[0].dtype)
            parts = flat.split([tensor.numel() for tensor in originals])
            copies = [part.view(tensor.shape) for part, tensor in zip(parts, originals, strict=True)]
            is_queued = originals[0].device == self._device and has_streams(self._device)
            if is_queued and 0 < group.size <= room_on_device and self._stage(originals, flat):
                room_on_device -= group.size
            else:
                torch._foreach_copy_(copies, originals, non_blocking=is_queued)
            group.file.update(zip(group.keys, copies, strict=True))
            offset += _aligned(group.size)
        if has_streams(self._device):
            self._copies_queued = module_of(self._device).current_stream(self._device).record_event()

    def finish(self) -> None:
        """Wait until the copies are in host memory. Call it in the thread that writes them."""
        if self._copies_queued is None:
            return
        module = module_of(self._device)
        self._copies_queued.synchronize()
        self._copies_queued = None
        self._side_stream = self._side_stream or module.Stream(self._device)
        with module.device(self._device), module.stream(self._side_stream):
            while self._staged:
                on_device, on_host = self._staged.pop()
                chunk = _CHUNK_BYTES // on_host.element_size()
                for source, target in zip(on_device.split(chunk), on_host.split(chunk), strict=True):
                    target.copy_(source)

    def close(self) -> None:
        """Free the memory."""
        self._staged.clear()
        self._memory.close()
        self._memory = HostMemory(0, self._device)

    def _stage(self, originals: list[torch.Tensor], on_host: torch.Tensor) -> bool:
        try:
            on_device = torch.cat([tensor.reshape(-1) for tensor in originals])
        except torch.OutOfMemoryError:  # Another process has taken the room.
            return False
        self._staged.append((on_device, on_host))
        return True

    def _make_room(self, groups: list[_Group]) -> None:
        size = sum(_aligned(group.size) for group in groups)
        if size > len(self._memory.bytes):
            self.close()
            self._memory = HostMemory(size + size // 256, self._device)  # A state that grows a little still fits.

    def _room_on_device(self) -> int:
        if not (self._may_stage and has_streams(self._device)):
            return 0
        return unused_memory(self._device) // 2  # The rest is for a step that needs more than those before it.


def _groups(files: Iterable[dict[str, torch.Tensor]]) -> list[_Group]:
    groups = []
    for file in files:
        alike = defaultdict(list)
        for key, tensor in file.items():
            alike[tensor.device, tensor.dtype].append(key)
        groups += [_Group(file, keys, sum(file[key].nbytes for key in keys)) for keys in alike.values()]
    return groups


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
