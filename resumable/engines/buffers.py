"""A copy of a model's buffers, to go back to."""

from collections.abc import Iterable

import torch
from torch import nn


class BufferCopy:
    """Copes with modules that replace a buffer, resize it or fill an empty one, as well as those that write to it."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self._slots = [(part._buffers, name) for model in models for part in model.modules() for name in part._buffers]
        self._originals: list[torch.Tensor | None] = []
        self._live: list[torch.Tensor] = []
        self._copies: list[torch.Tensor] = []

    def present(self) -> list[torch.Tensor]:
        return [buffer for buffers, name in self._slots if (buffer := buffers[name]) is not None]

    def take(self) -> None:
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
