"""What a run keeps by other means, under names that are the same at every start. A search for state stops there."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from resumable.lifecycle.state.model_state import plain_name
from resumable.lifecycle.state.models import Models
from resumable.lifecycle.state.optimizer_state import wrapped_optimizers
from resumable.lifecycle.state.schedules import Schedules
from resumable.objects.walk import Scope

_LONGEST_SETTING = 1000  # A data set's longer list or dict is its data.


class Inventory:
    """The run's models, optimizers, schedulers, tracked objects and data sets.

    Args:
        models: The models and their optimizers.
        schedules: The schedulers.
        patterns: The paths that the user has left out.

    Attributes:
        tracked: The tracked objects, and the parts of them that the user may hold on to, by name.
    """

    def __init__(self, models: Models, schedules: Schedules, patterns: Sequence[str]) -> None:
        self.models = models
        self.patterns = patterns
        self.tracked: dict[str, Any] = {}
        self._schedules = schedules
        self._data: dict[str, Any] = {}

    def add_data(self, name: str, dataset: Any) -> None:
        """Note a `dataset` under a `name`, with the bulk of it that a loss may also refer to."""
        self._data[f"data {name}"] = dataset
        for attribute, value in getattr(dataset, "__dict__", {}).items():
            parts = value if isinstance(value, tuple) and len(value) <= _LONGEST_SETTING else [value]
            for number, part in enumerate(parts):
                is_long = isinstance(part, list | dict) and len(part) > _LONGEST_SETTING
                if is_long or isinstance(part, torch.Tensor | np.ndarray):
                    self._data[f"data {name}.{attribute}.{number}"] = part

    def modules(self) -> dict[str, Any]:
        """Every layer of the prepared models."""
        return {
            f"layer {owner}.{plain_name(path)}{'#' * path.count('_orig_mod')}": module
            for owner, state in self.models.states.items()
            for path, module in state.model.named_modules()
        }

    def all_but_modules(self) -> dict[str, Any]:
        """Everything else."""
        named = self._data | self.tracked
        for owner, state in self.models.states.items():
            tensors = [*state.model.named_parameters(), *state.model.named_buffers()]
            named |= {f"tensor {owner}.{plain_name(name)}": tensor for name, tensor in tensors}
            named |= {f"range {owner}.{name}": fragment for name, fragment in state.fragments.items()}
        for name, optimizer in self.models.optimizers.items():
            named |= _parts_of_optimizer(name, optimizer)
        return named | {f"{each.name} scheduler": each.scheduler for each in self._schedules if each.scheduler}

    def everything(self) -> dict[str, Any]:
        """All that the run keeps."""
        return self.all_but_modules() | self.modules()

    def scope(self, elsewhere: Mapping[str, Any], **options: Any) -> Scope:
        """A scope that stops at what is `elsewhere`, and at the user's patterns. It takes `Scope`'s other `options`."""
        return Scope(elsewhere=set(map(id, elsewhere.values())), patterns=self.patterns, **options)


def without(named: Mapping[str, Any], things: Sequence[Any]) -> dict[str, Any]:
    """All that is `named`, apart from some `things`."""
    ids = set(map(id, things))
    return {name: value for name, value in named.items() if id(value) not in ids}


def _parts_of_optimizer(name: str, optimizer: Any) -> Iterator[tuple[str, Any]]:
    for level, each in enumerate(wrapped_optimizers(optimizer)):
        yield f"{name} level {level}", each
        if hasattr(each, "state"):
            yield f"{name} level {level} state", each.state
    yield f"{name} groups", optimizer.param_groups
    for number, group in enumerate(optimizer.param_groups):
        yield f"{name} group {number}", group
        for key, value in group.items():
            if key == "params" or isinstance(value, torch.Tensor):
                yield f"{name} group {number} {key}", value
