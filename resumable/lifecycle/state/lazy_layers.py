"""Layers such as `nn.LazyLinear`, which get their shapes from their first input."""

import functools
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from resumable.distributed.seeding import preserved, seed_all


def lazy_names(model: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and buffers of `model` that have no shape yet, by name."""
    return {name: tensor for name, tensor in [*model.named_parameters(), *model.named_buffers()] if is_lazy(tensor)}


class LazyLayers:
    """Makes a model's lazy layers draw the same first values on every rank, whichever batch comes first.

    Args:
        model: The model.
        device: Where it computes.
        key: Seeds each layer's values, together with the layer's name.
    """

    def __init__(self, model: nn.Module, device: torch.device, key: tuple[int | str, ...]) -> None:
        self._device = device
        self._first_buffers: list[tuple[torch.Tensor, torch.Tensor]] = []
        for path, layer in model.named_modules():
            if issubclass(type(layer), LazyModuleMixin) and lazy_names(layer):
                vars(layer)["initialize_parameters"] = functools.partial(self._initialize, layer, (*key, path))

    def put_back(self) -> None:
        """Give the buffers that this step has made their first values again."""
        for buffer, values in self._first_buffers:
            buffer.copy_(values)

    def _initialize(self, layer: Any, key: tuple[int | str, ...], *inputs: Any, **named_inputs: Any) -> None:
        del layer.initialize_parameters
        buffers = [buffer for buffer in layer.buffers() if is_lazy(buffer)]
        with preserved(self._device):
            seed_all(self._device, *key)
            layer.initialize_parameters(*inputs, **named_inputs)
        self._first_buffers += [(buffer, buffer.clone()) for buffer in buffers]
