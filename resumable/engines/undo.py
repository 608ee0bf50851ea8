"""Undoing an optimizer's step, for a training step that is rolled back after one of its updates."""

import copy
from collections.abc import Callable

from torch.optim import Optimizer


def make_undo(optimizer: Optimizer) -> Callable[[], None]:
    """Copy the optimizer's weights, state and settings, and return a function that puts them back."""
    parameters = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    values = [parameter.detach().clone() for parameter in parameters]
    state = {key: copy.deepcopy(entries) for key, entries in optimizer.state.items()}
    groups = [
        {key: copy.deepcopy(v) for key, v in group.items() if key != "params"} for group in optimizer.param_groups
    ]

    def undo() -> None:
        for parameter, value in zip(parameters, values, strict=True):
            parameter.detach().copy_(value)
        optimizer.state.clear()
        optimizer.state.update(state)
        for group, earlier in zip(optimizer.param_groups, groups, strict=False):
            group.update(earlier)

    return undo
