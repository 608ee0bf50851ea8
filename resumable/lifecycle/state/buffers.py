"""A copy of a model's buffers, to go back to."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from resumable.distributed.process_group import World
from resumable.samplers import derive_key


class BufferCopy:
    """Copes with modules that replace a buffer, resize it or fill an empty one, as well as those that write to it."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self._tables = [part._buffers for model in models for part in model.modules()]
        self._slots: list[tuple[dict[str, torch.Tensor | None], str]] = []
        self._originals: list[torch.Tensor | None] = []
        self._live: list[torch.Tensor] = []
        self._copies: list[torch.Tensor] = []

    def take_from_first(self, world: World) -> None:
        """Give every rank rank 0's buffers, also where a forward pass has made or resized one."""
        present = [buffer for buffers in self._tables for buffer in buffers.values() if buffer is not None]
        if world.size == 1 or not any(self._tables):
            return
        if len(set(world.share(derive_key(repr(list(map(_form, present)))) >> 11))) == 1:
            world.broadcast(present)
            return
        first = world.on_first(lambda: [tree_map_only(torch.Tensor, torch.Tensor.cpu, dict(t)) for t in self._tables])
        for buffers, theirs in zip(self._tables, first if world.rank else (), strict=False):
            buffers.update(tree_map_only(torch.Tensor, lambda buffer: buffer.to(world.device), theirs))

    def take(self) -> None:
        if sum(map(len, self._tables)) != len(self._slots):
            self._slots = [(buffers, name) for buffers in self._tables for name in buffers]
        if not self._slots:
            return
        self._originals = [buffers[name] for buffers, name in self._slots]
        self._live = [buffer for buffer in self._originals if buffer is not None]
        with torch.no_grad():
            if self._live and list(map(_form, self._live)) == list(map(_form, self._copies)):
                torch._foreach_copy_(self._copies, self._live)
            else:
                self._copies = [buffer.clone() for buffer in self._live]

    def put_back(self) -> None:
        for (buffers, name), original in zip(self._slots, self._originals, strict=True):
            buffers[name] = original
        for buffer, copy in zip(self._live, self._copies, strict=True):
            assign(buffer, copy)


def assign(buffer: torch.Tensor, value: torch.Tensor) -> None:
    if buffer.shape != value.shape or buffer.is_sparse or not buffer.is_contiguous():
        # An expanded buffer cannot be written in place.
        buffer.data = value.to(buffer.device, copy=True)
    else:
        buffer.detach().copy_(value)


def _form(tensor: torch.Tensor) -> tuple[torch.Size, torch.dtype]:
    return tensor.shape, tensor.dtype
