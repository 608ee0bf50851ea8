"""An optimizer's state, keyed by the names of the plain model's parameters."""

from typing import Any

import torch
from torch.optim import Optimizer

from resumable.errors import ResumableError


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def group_names(optimizer: Optimizer, names: dict[torch.Tensor, str]) -> list[list[str]]:
    if not names.keys() >= set(parameters_of(optimizer)):
        raise ResumableError(
            "An optimizer trains a parameter that belongs to no prepared model, so no bundle would hold it. "
            "Make it part of the model, and build the optimizer from the model that its function is given.",
            kind="foreign_parameter",
        )
    return [[names[parameter] for parameter in group["params"]] for group in optimizer.param_groups]


def optimizer_state(optimizer: Optimizer, names: dict[torch.Tensor, str]) -> dict[str, Any]:
    """Rates and other hyperparameters are not here: the optimizer's schedule keeps them, on every engine."""
    packed, members = optimizer.state_dict(), group_names(optimizer, names)
    by_number = _names_by_number(packed.pop("param_groups"), members)
    state = packed.pop("state")
    return {
        # In the groups' order, which unlike the order of first use is the same on every engine.
        "state": {name: state[number] for number, name in by_number.items() if number in state},
        "members": members,
        "shapes": {names[p]: list(p.shape) for p in parameters_of(optimizer)},
        "dtypes": {names[p]: p.dtype for p in parameters_of(optimizer)},
        "shared": {key: value for key, value in state.items() if key not in by_number},
        "other": packed,
    }


def add_later_groups(optimizer: Optimizer, members: list[list[str]], names: dict[torch.Tensor, str]) -> None:
    """Give the optimizer the groups that the loop had added to it. `members` names each saved group's parameters."""
    parameters = {name: parameter for parameter, name in names.items()}
    for added in members[len(optimizer.param_groups) :]:
        if known := [parameters[name] for name in added if name in parameters]:
            optimizer.add_param_group({"params": known})


def load_optimizer(
    optimizer: Optimizer, saved: dict[str, Any], names: dict[torch.Tensor, str], regrouped: bool
) -> None:
    parameters = {name: parameter for parameter, name in names.items()}
    if not regrouped:
        add_later_groups(optimizer, saved["members"], names)
    groups = optimizer.state_dict()["param_groups"]
    by_number = _names_by_number(groups, group_names(optimizer, names))
    state = {
        number: saved["state"][name]
        for number, name in by_number.items()
        if name in saved["state"] and saved["shapes"][name] == list(parameters[name].shape)
    }
    optimizer.load_state_dict({**saved["other"], "state": {**state, **saved["shared"]}, "param_groups": groups})
    # load_state_dict casts every tensor to its parameter's dtype, mangles strings, and forgets memory layouts.
    for number, entries in state.items():
        parameter = parameters[by_number[number]]
        live = optimizer.state[parameter]
        for key, value in entries.items() if isinstance(entries, dict) else ():
            if isinstance(value, str):
                live[key] = value
            elif isinstance(value, torch.Tensor) and isinstance(live.get(key), torch.Tensor):
                # Unless the weights were of another type, as ZeRO's fp32 masters of bf16 weights are.
                if live[key].dtype != value.dtype and saved["dtypes"][by_number[number]] == parameter.dtype:
                    live[key] = value.to(live[key].device)
                if value.shape == parameter.shape and not parameter.is_contiguous():
                    live[key] = torch.empty_like(parameter, dtype=live[key].dtype).copy_(live[key])


def _names_by_number(packed_groups: list[dict[str, Any]], members: list[list[str]]) -> dict[int, str]:
    pairs = zip(packed_groups, members, strict=True)
    return {number: name for group, names in pairs for number, name in zip(group["params"], names, strict=True)}
