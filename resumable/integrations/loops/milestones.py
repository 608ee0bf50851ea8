"""The small values that a script had at some point in its loops.

A resumed script runs the code between its loops again. With the counters, the generators and the learning rates that
this code had the first time, it takes the same branches and builds the same objects.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from resumable.integrations.loops.variables import Variables, attributes_of_self, is_small
from resumable.lifecycle.state.script.group import Group
from resumable.objects import generators
from resumable.objects.copies import ABSENT, assign, flat_items, refill
from resumable.objects.frames import Variable
from resumable.objects.kinds import Kind, kind_of
from resumable.objects.watch import are_identical
from resumable.storage.bundle.state_tree import is_storable

_LONGEST_CONTAINER = 1000


class Milestones:
    """Takes and restores the milestones of one stage.

    Args:
        variables: The stage's, as they are when it begins.
        groups: The script's objects. The list is the caller's, and changes.
    """

    def __init__(self, variables: Variables, groups: Sequence[Group]) -> None:
        self._variables = variables
        self._groups = groups
        self._first_objects = dict(_values(variables.read()))
        values = self._first_objects.items()
        self._first = {key: flat_items(value) if _is_plain_container(value) else value for key, value in values}

    def take(self, with_optimizers: bool = True) -> dict[str, Any]:
        """Copy the small values that have changed since the stage began.

        Args:
            with_optimizers: Whether to note the learning rates too, and which groups and layers there are.
        """
        variables = self._variables.read()
        values = {}
        states = {}
        in_place = []
        for key, value in _values(variables):
            if kind_of(value) is Kind.GENERATOR and not generators.is_counter(value):
                states[key] = [generators.recipe_of(value), generators.state_of(value)]
            elif self._has_changed(key, value, variables.get(key)):
                values[key] = value.detach().clone() if isinstance(value, torch.Tensor) else copy.copy(value)
            else:
                continue
            if value is self._first_objects.get(key) and kind_of(value) is not Kind.ATOM:
                in_place.append(key)
        groups = [group.outline() for group in self._groups] if with_optimizers else []
        return {"values": values, "generators": states, "in_place": in_place, "groups": groups}

    def go_back(self, milestone: Mapping[str, Any], device: torch.device) -> None:
        """Give the script the values of a `milestone`, which is left as it is, on its `device`."""
        if not milestone:
            return
        # Only an object that the name has always had is written to. Any other may be one of the script's samples.
        first = {key: self._first_objects.get(key) for key in milestone["in_place"]}
        for key, saved in milestone["values"].items():
            value = copy.deepcopy(saved)
            if type(first.get(key)) is type(value) and key in first:
                _fill(first[key], value)
                value = first[key]
            self._set(key, value)
        for key, (recipe, state) in milestone["generators"].items():
            if kind_of(first.get(key)) is Kind.GENERATOR:
                generators.set_state(first[key], state)
            elif recipe:
                self._set(key, generators.make(recipe, state, device))
        for group, outline in zip(self._groups, milestone["groups"], strict=False):
            group.go_back(outline)

    def _set(self, key: str, value: Any) -> None:
        owner, is_attribute, attribute = key.partition(":self.")
        if not is_attribute:
            self._variables.set(key, value)
        elif variable := self._variables.read().get(f"{owner}:self"):
            vars(variable.value)[attribute] = value

    def _has_changed(self, key: str, value: Any, variable: Variable | None) -> bool:
        first = self._first.get(key, ABSENT)
        if _is_plain_container(value):
            has_changed = type(first) is not list or not are_identical(flat_items(value), first)
        elif is_small(value):
            has_changed = self._variables.is_state(key, variable) if variable else value is not first
        else:
            return False
        if has_changed:
            self._first.pop(key, None)  # It may change back, and yet differ from what a resume has restored.
        return has_changed and (type(value) in (int, float, bool, str) or is_storable(value))


def _values(variables: Mapping[str, Variable]) -> Iterator[tuple[str, Any]]:
    yield from ((key, variable.value) for key, variable in variables.items())
    yield from ((f"{key}.{name}", value) for key, name, value in attributes_of_self(variables))


def _fill(target: Any, value: Any) -> None:
    if isinstance(target, torch.Tensor):
        assign(target, value)
    else:
        refill(target, flat_items(value))


def _is_plain_container(value: Any) -> bool:
    if type(value) not in (list, dict, set) or len(value) > _LONGEST_CONTAINER:
        return False
    return all(kind_of(item) is Kind.ATOM for item in flat_items(value))
