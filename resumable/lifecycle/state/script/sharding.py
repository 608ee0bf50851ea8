"""Tensors that `fully_shard` has shared out among the ranks."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from resumable.errors import ResumableError
from resumable.lifecycle.state.model_state import ModelState
from resumable.storage.bundle.pieces import Shard


def reshard(model: nn.Module) -> None:
    """Make a `model` show its sharded parameters. After a forward pass with no backward, it shows whole ones."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def note_shards(state: ModelState, is_for_writing: bool) -> None:
    """Tell a model's `state` which ranges this rank has. If it `is_for_writing`, a range that several have counts once.

    Raises:
        ResumableError: A parameter is not cut into rows.
    """
    reshard(state.model)
    state.shards = {}
    for name, parameter in state.parameters().items():
        if not isinstance(parameter, DTensor):
            continue
        mesh = parameter.device_mesh
        placements = parameter.placements
        if not all(placement.is_replicate() or placement.is_shard(0) for placement in placements):
            raise ResumableError(
                f"{name} is sharded as {placements}, and rs.protect can save only parameters that are cut along their "
                "first dimension, as fully_shard cuts them by default.",
                kind="cannot_protect",
            )
        _, offsets = compute_local_shape_and_global_offset(parameter.shape, mesh, placements)
        values = local(parameter).view(-1)
        is_replica = any(each.is_replicate() and mesh.get_local_rank(n) > 0 for n, each in enumerate(placements))
        start = offsets[0] * math.prod(parameter.shape[1:]) if offsets else 0
        state.shards[name] = Shard(
            values[:0] if is_replica and is_for_writing else values, start, tuple(parameter.shape)
        )


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a `tensor`, or all of one that is not sharded."""
    return tensor._local_tensor.detach() if isinstance(tensor, DTensor) else tensor.detach()


def sharded_like(parameter: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Make this rank's `values` part of a tensor that is sharded as a `parameter` is."""
    assert isinstance(parameter, DTensor)
    return DTensor.from_local(
        values, parameter.device_mesh, parameter.placements, shape=parameter.shape, stride=parameter.stride()
    )


def unreduced_gradients(model: nn.Module) -> list[torch.Tensor | None]:
    """The whole gradients that a `model` holds back after `set_requires_gradient_sync(False)`."""
    return [
        getattr(each, "_unsharded_param", each.sharded_param).grad
        if each.unsharded_accumulated_grad is None and hasattr(each, "_unsharded_param")
        else each.unsharded_accumulated_grad
        for each in _managed_parameters(model)
    ]


def set_unreduced_gradients(model: nn.Module, gradients: list[torch.Tensor | None]) -> None:
    """Give a `model` the `gradients` that `unreduced_gradients` has returned."""
    for each, gradient in zip(_managed_parameters(model), gradients, strict=True):
        each.unsharded_accumulated_grad = gradient


def _managed_parameters(model: nn.Module) -> Iterator[Any]:
    states = {id(state): state for state in (m._get_fsdp_state() for m in model.modules() if isinstance(m, FSDPModule))}
    for state in states.values():
        for group in state._fsdp_param_groups:
            yield from group.fsdp_params
