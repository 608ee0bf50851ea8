"""Saving and restoring an optimizer's state under the names of the model's parameters.

torch keys that state by each parameter's number, which changes with the groups. Learning rates and other
hyperparameters are not here: the optimizer's `Schedule` keeps them, on every engine.
"""

from typing import Any

import torch
from torch.optim import Optimizer

from resumable.errors import ResumableError


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    """The parameters of all the optimizer's groups, in order."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def device_of(optimizer: Optimizer) -> torch.device | None:
    """Where the optimizer's first parameter is, or None if it has none."""
    return next((parameter.device for parameter in parameters_of(optimizer)), None)


def group_names(optimizer: Optimizer, names: dict[torch.Tensor, str]) -> list[list[str]]:
    """For each of the optimizer's groups, the names of its parameters.

    Args:
        optimizer: The optimizer.
        names: The name of each parameter of the run's models.

    Raises:
        ResumableError: The optimizer has a parameter without a name.
    """
    for parameter in parameters_of(optimizer):
        if parameter not in names:
            raise ResumableError(
                f"An optimizer trains a parameter that belongs to no prepared model (its shape is "
                f"{tuple(parameter.shape)}), so no checkpoint would hold it. Make it part of the model, and build the "
                "optimizer from the model that its function is given.",
                kind="foreign_parameter",
            )
    return [[names[parameter] for parameter in group["params"]] for group in optimizer.param_groups]


def optimizer_state(optimizer: Optimizer, names: dict[torch.Tensor, str]) -> dict[str, Any]:
    """What a checkpoint holds of an optimizer.

    Args:
        optimizer: The optimizer.
        names: The name of each parameter of the run's models.
    """
    state_dict = optimizer.state_dict()
    members = group_names(optimizer, names)
    name_by_number = _names_by_number(state_dict.pop("param_groups"), members)
    state = state_dict.pop("state")
    parameters = parameters_of(optimizer)
    return {
        # In the groups' order, which unlike the order of first use is the same on every engine.
        "state": {name: state[number] for number, name in name_by_number.items() if number in state},
        "members": members,
        "shapes": {names[parameter]: list(parameter.shape) for parameter in parameters},
        "dtypes": {names[parameter]: parameter.dtype for parameter in parameters},
        # State that belongs to no parameter, and whatever else the optimizer's class adds to its state dict.
        "shared": {key: value for key, value in state.items() if key not in name_by_number},
        "other": state_dict,
    }


def add_later_groups(optimizer: Optimizer, members: list[list[str]], names: dict[torch.Tensor, str]) -> None:
    """Give a newly built optimizer the groups that the training loop had added to it.

    Args:
        optimizer: The optimizer.
        members: For each saved group, the names of its parameters.
        names: The name of each parameter of the run's models.
    """
    parameters = {name: parameter for parameter, name in names.items()}
    for added_names in members[len(optimizer.param_groups) :]:
        known = [parameters[name] for name in added_names if name in parameters]
        if known:
            optimizer.add_param_group({"params": known})


def load_optimizer(
    optimizer: Optimizer, saved: dict[str, Any], names: dict[torch.Tensor, str], regrouped: bool
) -> None:
    """Restore an optimizer's state. A parameter that is new, or has a new shape, starts without any.

    Args:
        optimizer: The optimizer.
        saved: What `optimizer_state` returned.
        names: The name of each parameter of the run's models.
        regrouped: Whether the script now builds other groups on purpose, so that no saved group is to be added.
    """
    if not regrouped:
        add_later_groups(optimizer, saved["members"], names)
    parameters = {name: parameter for parameter, name in names.items()}
    groups = optimizer.state_dict()["param_groups"]
    name_by_number = _names_by_number(groups, group_names(optimizer, names))

    state = {}
    for number, name in name_by_number.items():
        if name in saved["state"] and saved["shapes"][name] == list(parameters[name].shape):
            state[number] = saved["state"][name]
    optimizer.load_state_dict({**saved["other"], "state": {**state, **saved["shared"]}, "param_groups": groups})

    all_on_device = {
        parameter
        for group in optimizer.param_groups
        if group.get("fused") or group.get("capturable")
        for parameter in group["params"]
    }
    for number, entries in state.items():
        if isinstance(entries, dict):
            name = name_by_number[number]
            parameter = parameters[name]
            _undo_conversions(optimizer.state[parameter], entries, parameter, saved["dtypes"][name])
            if parameter not in all_on_device:
                _leave_scalars_on_host(optimizer.state[parameter], entries)


def _leave_scalars_on_host(loaded: dict[str, Any], saved: dict[str, Any]) -> None:
    """load_state_dict moves NAdam's scalars to the accelerator, from where each step would have to read them."""
    on_host = {key: value.is_cpu for key, value in saved.items() if isinstance(value, torch.Tensor)}
    if all(on_host.values()):
        return  # It was saved on the CPU, which says nothing of where each belongs now.
    for key, is_on_host in on_host.items():
        if is_on_host and isinstance(loaded.get(key), torch.Tensor):
            loaded[key] = loaded[key].cpu()


def _undo_conversions(
    loaded: dict[str, Any], saved: dict[str, Any], parameter: torch.Tensor, saved_parameter_dtype: torch.dtype
) -> None:
    """load_state_dict casts every tensor to its parameter's dtype, mangles strings, and forgets memory layouts."""
    # The cast is right if the weights were of another type, as ZeRO's fp32 masters of bf16 weights are.
    parameter_kept_its_dtype = saved_parameter_dtype == parameter.dtype
    for key, value in saved.items():
        if isinstance(value, str):
            loaded[key] = value
        elif isinstance(value, torch.Tensor) and isinstance(loaded.get(key), torch.Tensor):
            if loaded[key].dtype != value.dtype and parameter_kept_its_dtype:
                loaded[key] = value.to(loaded[key].device)
            if value.shape == parameter.shape and not parameter.is_contiguous():
                in_parameter_layout = torch.empty_like(parameter, dtype=loaded[key].dtype)
                loaded[key] = in_parameter_layout.copy_(loaded[key])


def _names_by_number(numbered_groups: list[dict[str, Any]], members: list[list[str]]) -> dict[int, str]:
    """The name behind each number by which the optimizer's state dict knows a parameter."""
    names: dict[int, str] = {}
    for group, member_names in zip(numbered_groups, members, strict=True):
        names.update(zip(group["params"], member_names, strict=True))
    return names
