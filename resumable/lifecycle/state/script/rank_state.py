"""What no state dict has of a script's models and optimizers: gradients, shared memory, and each rank's own part."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from resumable.distributed.process_group import World
from resumable.lifecycle.state.model_state import ModelState, plain_name
from resumable.lifecycle.state.optimizer_state import parameters_of, storable_part
from resumable.lifecycle.state.script import sharding
from resumable.objects.copies import assign
from resumable.storage.bundle.content_hash import state_hash


def gradients_of(state: ModelState) -> dict[str, Any]:
    """The gradients in the model of a `state`. The script may add to them before it clears them."""
    parameters = state.parameters().items()
    stored: dict[str, Any] = {name: sharding.local(each.grad) for name, each in parameters if each.grad is not None}
    unreduced = sharding.unreduced_gradients(state.model) if state.shards else []
    return stored | {"": unreduced} if any(each is not None for each in unreduced) else stored


def set_gradients(state: ModelState, stored: Mapping[str, Any]) -> None:
    """Give the model of a `state` the gradients that were `stored`, and no others."""
    for name, parameter in state.parameters().items():
        gradient = stored.get(name)
        if gradient is None or gradient.shape != sharding.local(parameter).shape:
            parameter.grad = None
        elif isinstance(parameter, DTensor):
            parameter.grad = sharding.sharded_like(parameter, gradient)
        elif gradient.is_sparse:
            parameter.grad = gradient.to(parameter.device)
        else:
            parameter.grad = torch.empty_like(parameter, dtype=gradient.dtype).copy_(gradient)  # In its layout.
    if "" in stored:
        sharding.set_unreduced_gradients(state.model, stored[""])


def own_tensors(state: ModelState, world: World) -> dict[str, torch.Tensor]:
    """On every rank of the `world`, those in the model of a `state` that differ from rank 0's, as a batch norm's do."""
    if world.size == 1:
        return {}
    own: dict[str, torch.Tensor] = {}
    for named in state.model.named_buffers(), state.model.named_parameters():
        tensors = {plain_name(name): each.detach() for name, each in named if not _is_apart(each)}
        hashes = world.gather(state_hash(tensors))
        if hashes[world.rank] != hashes[0]:
            own |= tensors
    return own


def buffers_of(state: ModelState) -> dict[str, torch.Tensor]:
    """The buffers in the model of a `state`, as `own_tensors` gives them if they differ."""
    return {plain_name(name): each.detach() for name, each in state.model.named_buffers() if not _is_apart(each)}


def set_own_tensors(state: ModelState, stored: Mapping[str, torch.Tensor]) -> None:
    """Write what `own_tensors` has `stored` into the model of a `state`."""
    for name, tensor in [*state.model.named_buffers(), *state.model.named_parameters()]:
        if plain_name(name) in stored:
            assign(tensor, stored[plain_name(name)])


def sharing_memory(states: Mapping[str, ModelState]) -> list[list[str]]:
    """The names of those parameters in some models' `states` that have the same memory, as after `a.data = b.data`."""
    users = defaultdict(list)
    for name, parameter in _plain_parameters(states).items():
        users[parameter.device, parameter.data_ptr(), parameter.shape, parameter.stride()].append(name)
    return [names for names in users.values() if len(names) > 1]


def share_memory(states: Mapping[str, ModelState], groups: list[list[str]]) -> None:
    """Give the same memory to the parameters in some models' `states` that are in one of the `groups`."""
    parameters = _plain_parameters(states)
    for names in groups:
        present = [parameters[name] for name in names if name in parameters]
        for parameter in present[1:]:
            parameter.data = present[0].data


def own_part(optimizer: Any) -> Any:
    """If an `optimizer` has only this rank's share of its state, the optimizer that holds that. Otherwise None."""
    if type(optimizer).__name__ == "ZeroRedundancyOptimizer":
        return optimizer.optim
    return optimizer if any(isinstance(each, DTensor) for each in parameters_of(optimizer)) else None


def share_of(optimizer: Any) -> list[dict[str, Any]]:
    """The state of an `optimizer` from `own_part`, for each of its parameters in turn."""
    shares = []
    for parameter in parameters_of(optimizer):
        entries = optimizer.state.get(parameter, {})
        sharded = {key: sharding.local(value) for key, value in entries.items() if isinstance(value, DTensor)}
        shares.append({"entries": storable_part(entries | sharded), "sharded": list(sharded)})
    return shares


def set_share(optimizer: Any, shares: list[dict[str, Any]]) -> None:
    """Give an `optimizer` the `shares` that `share_of` has returned."""
    optimizer.state.clear()
    for parameter, share in zip(parameters_of(optimizer), shares, strict=True):
        if entries := share["entries"]:
            sharded = {key: sharding.sharded_like(parameter, entries[key]) for key in share["sharded"]}
            optimizer.state[parameter] = entries | sharded


def _plain_parameters(states: Mapping[str, ModelState]) -> dict[str, torch.Tensor]:
    named = ((f"{owner}/{name}", each) for owner, state in states.items() for name, each in state.parameters().items())
    return {name: each for name, each in named if type(each) is nn.Parameter and not each.is_sparse and each.data_ptr()}


def _is_apart(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, DTensor) or is_lazy(tensor)
