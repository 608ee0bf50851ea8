"""A copy of a model's buffers, to go back to."""

from collections.abc import Iterable

import torch
from torch import nn


class BufferCopy:
    """Copes with modules that replace a buffer, resize it or fill an empty one, as well as those that write to it."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self._tables = [part._buffers for model in models for part in model.modules()]
        self._slots: list[tuple[dict[str, torch.Tensor | None], str]] = []
        self._originals: list[torch.Tensor | None] = []
        self._live: list[torch.Tensor] = []
        self._copies: list[torch.Tensor] = []

    def present(self) -> list[torch.Tensor]:
        return [buffer for buffers in self._tables for buffer in buffers.values() if buffer is not None]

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
