"""Saving and restoring an optimizer's state under the names of the model's parameters.

torch keys that state by each parameter's number, which changes with the groups. Learning rates and other
hyperparameters are not here: the optimizer's `Schedule` keeps them, on every engine. What a state dict
lacks or cannot hold is in `found.optimizers`.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from resumable.errors import ResumableError
from resumable.objects.kinds import is_optimizer
from resumable.storage.bundle.state_tree import is_storable


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    """The parameters of all the optimizer's groups, in order."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def device_of(optimizer: Optimizer) -> torch.device | None:
    """Where the optimizer's first parameter is, or None if it has none."""
    return next((parameter.device for parameter in parameters_of(optimizer)), None)


def copy_weights(optimizer: Optimizer) -> Callable[[], None]:
    """Copy the weights that `optimizer` trains, and return a function that puts them back."""
    parameters = [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
    copies = [parameter.detach().clone() for parameter in parameters]

    def put_back() -> None:
        for parameter, values in zip(parameters, copies, strict=True):
            parameter.detach().copy_(values)

    return put_back


def wrapped_optimizers(optimizer: Any) -> list[Any]:
    """The `optimizer`, and then those inside it, as Lookahead has one."""
    levels = [optimizer]
    for level in levels:
        for attribute in vars(level).values():
            candidates = attribute.values() if type(attribute) is dict else attribute
            for value in candidates if type(attribute) in (list, tuple, dict) else [attribute]:
                if is_optimizer(value) and not any(value is known for known in levels):
                    levels.append(value)
    return levels


def has_torchs_state_dict(optimizer: Any) -> bool:
    """Whether the state dict of `optimizer` is simply its `state`, by number."""
    is_inherited = getattr(getattr(optimizer, "state_dict", None), "__func__", None) is Optimizer.state_dict
    hooks = [getattr(optimizer, f"_optimizer_state_dict_{when}_hooks", True) for when in ("pre", "post")]
    return is_inherited and not any(hooks)


def storable_part(entries: Any) -> Any:
    """Some `entries` of a state dict, without those that are objects."""
    if not isinstance(entries, dict):
        return entries if is_storable(entries) else None
    is_usual = type(entries) is dict and all(type(value) in (torch.Tensor, int, float) for value in entries.values())
    if is_usual or is_storable(entries):
        return entries
    return {key: value for key, value in entries.items() if is_storable([key, value])}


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
    members = group_names(optimizer, names)
    parameters = [parameter for parameter in parameters_of(optimizer) if not is_lazy(parameter)]
    packed = {
        "state": {},
        "members": members,
        "shapes": {names[parameter]: list(parameter.shape) for parameter in parameters},
        "dtypes": {names[parameter]: parameter.dtype for parameter in parameters},
        # State that belongs to no parameter, and whatever else the optimizer's class adds to its state dict.
        "shared": {},
        "other": {},
    }
    state_dict = _state_dict_of(optimizer)
    if not _has_torchs_layout(state_dict, optimizer):
        return packed | {"own_layout": state_dict if is_storable(state_dict) else None}

    other = dict(state_dict)
    name_by_number = _names_by_number(other.pop("param_groups"), members)
    state = other.pop("state")
    return packed | {
        # In the groups' order, which unlike the order of first use is the same on every engine.
        "state": {name: storable_part(state[number]) for number, name in name_by_number.items() if number in state},
        "shared": storable_part({key: value for key, value in state.items() if key not in name_by_number}),
        "other": storable_part(other),
    }


def _state_dict_of(optimizer: Any) -> Any:
    """None for a wrapper that has none, or that inherits torch's without having called its constructor."""
    method = getattr(type(optimizer), "state_dict", None)
    is_broken = method is Optimizer.state_dict and not hasattr(optimizer, "_optimizer_state_dict_pre_hooks")
    return None if method is None or is_broken else optimizer.state_dict()


def _has_torchs_layout(state_dict: Any, optimizer: Optimizer) -> bool:
    if not isinstance(state_dict, dict) or not isinstance(state_dict.get("state"), dict):
        return False
    sizes = [len(group.get("params", ())) for group in state_dict.get("param_groups", ())]
    return sizes == [len(group["params"]) for group in optimizer.param_groups]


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


def remove_later_groups(optimizer: Optimizer, kept: int) -> None:
    """Take all but so many `kept` groups out of an `optimizer`, with their state."""
    while len(optimizer.param_groups) > kept:
        for parameter in optimizer.param_groups.pop()["params"]:
            getattr(optimizer, "state", {}).pop(parameter, None)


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
        _follow_saved_order(optimizer, saved["members"], names)
    parameters = {name: parameter for parameter, name in names.items()}
    present = _state_dict_of(optimizer)
    if "own_layout" in saved or not _has_torchs_layout(present, optimizer):
        shapes = {name: list(parameter.shape) for name, parameter in parameters.items() if name in saved["shapes"]}
        if saved.get("own_layout") is not None and shapes == saved["shapes"] and not regrouped:
            with _keeping_containers(optimizer):
                optimizer.load_state_dict(saved["own_layout"])
        return
    groups = present.pop("param_groups")
    name_by_number = _names_by_number(groups, group_names(optimizer, names))

    state = {}
    for number, name in name_by_number.items():
        if name in saved["state"] and saved["shapes"][name] == list(parameters[name].shape):
            state[number] = saved["state"][name]
    with _keeping_containers(optimizer):
        # Where the saved entries lack an object, the new optimizer's own stands in until the found state is restored.
        optimizer.load_state_dict(
            {**present, **saved["other"], "state": {**state, **saved["shared"]}, "param_groups": groups}
        )

    all_on_device = {
        parameter
        for group in optimizer.param_groups
        if group.get("fused") or group.get("capturable")
        for parameter in group["params"]
    }
    for number, entries in state.items():
        name = name_by_number[number]
        parameter = parameters[name]
        if isinstance(entries, dict) and parameter in getattr(optimizer, "state", ()):
            _undo_conversions(optimizer.state[parameter], entries, parameter, saved["dtypes"][name])
            if parameter not in all_on_device:
                _leave_scalars_on_host(optimizer.state[parameter], entries)


def _follow_saved_order(optimizer: Optimizer, members: list[list[str]], names: dict[torch.Tensor, str]) -> None:
    """Pruning moves a parameter behind its neighbours, and their order is that of the gradient's sums."""
    for group, saved_names in zip(optimizer.param_groups, members, strict=False):
        by_name = {names[parameter]: parameter for parameter in group["params"]}
        if by_name.keys() == set(saved_names):
            group["params"][:] = [by_name[name] for name in saved_names]


@contextlib.contextmanager
def _keeping_containers(optimizer: Optimizer) -> Iterator[None]:
    """load_state_dict makes a new `state` and new groups, where a wrapper or a scheduler still has the old ones."""
    levels = [vars(level) for level in wrapped_optimizers(optimizer)]
    before = [{name: level[name] for name in ("state", "param_groups") if name in level} for level in levels]
    yield
    for level, containers in zip(levels, before, strict=True):
        if "state" in containers and level["state"] is not containers["state"]:
            containers["state"].clear()
            containers["state"].update(level["state"])
        level.update(containers)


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
