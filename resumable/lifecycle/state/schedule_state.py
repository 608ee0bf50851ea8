"""What is stored of an optimizer's hyperparameters and of its scheduler, and how it is restored.

The functions here serve `Schedule`. They work on any optimizer and scheduler of torch's kind.
"""

import copy
import warnings
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from resumable.storage.bundle.state_tree import is_storable
from resumable.storage.plain_values import Settings, plain_value

# The entries of one parameter group, such as "lr" and "betas".
Group = dict[str, Any]

# A scheduler's copies of the learning rate, which is the optimizer's setting.
_LEARNING_RATE_COPIES = ("base_lrs", "_last_lr")


def is_scheduler(value: Any) -> bool:
    """Whether `value` acts as a scheduler. timm's do not derive from torch's class."""
    return (
        callable(getattr(type(value), "step", None))
        and not hasattr(value, "param_groups")
        and hasattr(value, "optimizer")
    )


def takes_counts(scheduler: Any) -> bool:
    """Whether `scheduler` is of timm's kind, which is told the number of updates and of epochs."""
    return hasattr(scheduler, "step_update")


def group_states(optimizer: Optimizer) -> list[Group]:
    """The hyperparameters of each of the optimizer's groups, without any that are objects."""
    return [_storable(_hyperparameters(group)) for group in optimizer.param_groups]


def declared_state(scheduler: Any) -> dict[str, Any]:
    """The state dict of `scheduler`, or nothing if it has none."""
    return scheduler.state_dict() if hasattr(scheduler, "state_dict") else {}


def scheduler_state(scheduler: LRScheduler | None) -> dict[str, Any]:
    """The scheduler's state dict without its functions and objects, or nothing if there is no scheduler."""
    return _storable(_without_functions(declared_state(scheduler)))


def optimizer_settings(optimizer: Optimizer) -> Settings:
    """The optimizer's class and options. With several groups, each option is a list with a value for each."""
    groups = [_hyperparameters(group) for group in optimizer.param_groups]
    for group in groups:
        if "lr" in group:
            # A scheduler has changed "lr" already, and has noted what the script asked for.
            group["lr"] = group.pop("initial_lr", group["lr"])

    settings: Settings = {"class": type(optimizer).__name__}
    options = dict.fromkeys(option for group in groups for option in group)
    for option in options:
        values = [plain_value(group.get(option)) for group in groups]
        settings[option] = values[0] if len(values) == 1 else values
    return settings


def scheduler_settings(scheduler: LRScheduler, pace: str) -> Settings:
    """The scheduler's class and options, which are its state before its first step.

    Args:
        scheduler: A scheduler that has been neither stepped nor restored.
        pace: When it is stepped.
    """
    options = _without_learning_rates(plain_value(_options(scheduler)))
    return {"class": type(scheduler).__name__, "schedule_by": pace, **options}


def lambda_factors(scheduler: Any, state: dict[str, Any]) -> list[float]:
    """What the function of each LambdaLR in a scheduler gives at some step.

    Args:
        scheduler: Any scheduler, also one that chains others; or None.
        state: A state of that scheduler, which says the step.
    """
    factors = []
    if isinstance(scheduler, LambdaLR) and "last_epoch" in state:
        step = max(0, state["last_epoch"])
        for function in copy.deepcopy(scheduler.lr_lambdas):  # Asking must not move a callable that counts its calls.
            factor = float(function(step))
            factors.append(float(f"{factor:.10g}"))  # Ten digits pass over another machine's libm.
        return factors
    inner_schedulers = getattr(scheduler, "_schedulers", ())
    for inner, inner_state in zip(inner_schedulers, state.get("_schedulers", ()), strict=False):
        factors += lambda_factors(inner, inner_state)
    return factors


def restore_groups(groups: list[Group], saved_groups: list[Group], changed: set[str], keep_cuts: bool) -> None:
    """Restore the hyperparameters of the groups that the script builds.

    Args:
        groups: The optimizer's groups.
        saved_groups: Their saved states.
        changed: The options that keep their present values.
        keep_cuts: Whether a changed learning rate is to be cut as far as ReduceLROnPlateau had cut the saved one.
    """
    for group, saved in zip(groups, saved_groups, strict=True):
        restored = {option: value for option, value in saved.items() if option not in changed}
        if keep_cuts and "lr" in changed and saved.get("initial_lr"):
            group["lr"] *= saved["lr"] / saved["initial_lr"]
            restored.pop("initial_lr", None)
        for option, value in restored.items():
            group[option] = _on_device_of(group.get(option), value)


def restore_added_groups(groups: list[Group], saved_groups: list[Group], is_new_class: bool) -> None:
    """Restore the groups that the loop had added. It will not give them their values again, whatever has changed.

    Args:
        groups: Those groups of the optimizer.
        saved_groups: Their saved states.
        is_new_class: Whether the optimizer's class has changed, so that only the options that it has are taken.
    """
    for group, saved in zip(groups, saved_groups, strict=False):
        for option, value in saved.items():
            if option in group or not is_new_class:
                present = group.pop(option, None)  # Removed and added, to get the saved order, which a digest sees.
                group[option] = _on_device_of(present, value)


def restore_scheduler(scheduler: LRScheduler, saved: dict[str, Any], changed: set[str]) -> None:
    """Restore a scheduler's state.

    Args:
        scheduler: The scheduler.
        saved: What `scheduler_state` returned.
        changed: The options that keep their present values.
    """
    restored = {option: value for option, value in saved.items() if option not in changed}
    if restored:
        scheduler.load_state_dict({**scheduler.state_dict(), **restored})


def replay(
    scheduler: LRScheduler, steps: Callable[[], None], groups: list[Group], built_groups: int, saved: dict[str, Any]
) -> None:
    """Step a new scheduler to where the run is, as if it had had its present settings from the start.

    Args:
        scheduler: The scheduler.
        steps: Takes all its steps so far.
        groups: The `param_groups` of its optimizer.
        built_groups: How many of them it was built for. The others are hidden from it meanwhile.
        saved: The saved scheduler's state.
    """
    added_groups = groups[built_groups:]
    del groups[built_groups:]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        steps()
    groups.extend(added_groups)
    if not added_groups:
        return

    # The loop may also have given the scheduler an entry for each new group, as in `base_lrs`.
    for attribute, values in vars(scheduler).items():
        saved_values = saved.get(attribute)
        if isinstance(values, list) and isinstance(saved_values, list) and len(values) == built_groups:
            values.extend(value for value in saved_values[built_groups:] if isinstance(value, int | float))


def _options(scheduler: Any, outer: tuple[Any, ...] = ()) -> dict[str, Any]:
    """A scheduler's state, with that of the schedulers which its state dict holds as objects."""
    options = scheduler_state(scheduler)
    outer = (*outer, scheduler)
    for key, value in declared_state(scheduler).items():
        held = value if isinstance(value, list | tuple) else [value]
        inner = [each for each in held if is_scheduler(each) and each not in outer]
        if inner:
            options[key] = [{"class": type(each).__name__, **_options(each, outer)} for each in inner]
    return options


def _hyperparameters(group: Group) -> Group:
    return _without_functions({key: value for key, value in group.items() if key not in ("params", "param_names")})


def _without_functions(entries: dict[str, Any]) -> dict[str, Any]:
    """Functions are code, which the script builds again."""
    return {key: value for key, value in entries.items() if not callable(value)}


def _storable(entries: dict[str, Any]) -> dict[str, Any]:
    """The rest is among the found state."""
    return {key: value for key, value in entries.items() if is_storable(value)}


def _without_learning_rates(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_learning_rates(item) for key, item in value.items() if key not in _LEARNING_RATE_COPIES}
    if isinstance(value, list):
        return [_without_learning_rates(item) for item in value]
    return value


def _on_device_of(present: Any, saved: Any) -> Any:
    """A learning rate that is kept as a tensor stays on its device."""
    if hasattr(present, "device") and hasattr(saved, "to"):
        return saved.to(present.device)
    return saved
