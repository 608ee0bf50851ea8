"""What an optimizer's or a scheduler's state dict lacks, or what `load_state_dict` would not bring back as it was."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Set
from typing import Any

import torch

from resumable.lifecycle.state.found.inventory import Inventory, without
from resumable.lifecycle.state.found.part import Found, lost_warnings
from resumable.lifecycle.state.optimizer_state import (
    device_of,
    has_torchs_state_dict,
    parameters_of,
    wrapped_optimizers,
)
from resumable.lifecycle.state.schedule import Schedule
from resumable.objects.baseline import Baseline
from resumable.objects.changes import ChangePacker
from resumable.objects.copies import ABSENT
from resumable.objects.kinds import Kind, kind_of
from resumable.objects.walk import Scope
from resumable.storage.bundle.state_tree import is_storable


class OptimizerState:
    """An optimizer's attributes, those of any that it wraps, and the unusual entries of their `state`.

    Args:
        name: The optimizer's name in the run.
        inventory: What the run keeps in other ways.
    """

    def __init__(self, name: str, inventory: Inventory) -> None:
        self._name = name
        self._inventory = inventory
        self._optimizer = inventory.models.optimizers[name]
        self._levels = wrapped_optimizers(self._optimizer)
        self._baseline = Baseline()
        scope = inventory.scope(without(inventory.everything(), self._levels), longest=None)
        self._baseline.add(name, self._optimizer, scope)
        for number, key, value in self._unusual_group_values():
            self._baseline.add(f"{name}.param_groups.{number}.{key}", value, scope)
        self._baseline.code.add(map(type, inventory.models.modules))

    def begin_steps(self) -> None:
        """Note what the script has set since it built the optimizer."""
        self._baseline.begin_steps(self._inventory.scope(self._inventory.everything(), longest=None))

    def find(self, kept: Mapping[str, Any]) -> Found:
        """What the optimizer's state dict does not cover. It may refer to what is `kept` in another way."""
        packer = self._baseline.packer(without(kept, self._levels))
        entries = list(self._pack_entries(packer, kept))
        group_values = []
        for number, key, value in self._unusual_group_values():
            if (packed := self._pack(packer, f"param_groups.{number}.{key}", value)) is not ABSENT:
                group_values.append([number, key, packed])
        if packer.is_empty and not (entries or group_values):
            return Found(findings=packer.findings)
        stored: dict[str, Any] = packer.packed() | {"entries": entries, "group_values": group_values}
        tensors = stored["blocks"] + [change["values"] for change in packer.changes.values() if "values" in change]
        has_arrays = any(tensor.ndim for tensor in tensors)  # Scalars fit any number of ranks.
        return Found(stored | {"layout": self.layout if has_arrays else None}, packer.findings)

    @property
    def layout(self) -> str:
        """How the ranks share the optimizer's state."""
        models = self._inventory.models
        is_sharded = any(state.shards for state in models.states.values())
        if is_sharded or self._name in models.rank_local:
            return f"{'in ranges' if is_sharded else 'shared out'} on {models.world.size} ranks"
        return "whole"

    def restore(self, stored: Mapping[str, Any], changed: Set[str]) -> list[str]:
        """Put back what was `stored`, unless the optimizer or its parameters are among the `changed` settings."""
        voiding = {f"{self._name}.{what}" for what in ("class", "groups", "state")}
        if not voiding.isdisjoint(changed) or any(key.endswith(".shapes") for key in changed):
            return []
        elsewhere = without(self._inventory.everything(), self._levels)
        applier = self._baseline.restore(stored, elsewhere, device_of(self._optimizer))
        for level, packed_key, packed_entry in stored["entries"]:
            key = applier.unpack_value(f"{self._name}.state", packed_key)
            entry = applier.unpack_value(f"{self._name}.state", packed_entry)
            if key is not ABSENT and entry is not ABSENT and level < len(self._levels):
                self._levels[level].state[key] = entry
        for number, key, packed in stored["group_values"]:
            value = applier.unpack_value(f"{self._name}.param_groups.{number}.{key}", packed)
            if value is not ABSENT and f"{self._name}.{key}" not in changed:
                self._optimizer.param_groups[number][key] = value
        return lost_warnings(applier.lost)

    def _pack_entries(self, packer: ChangePacker, kept: Mapping[str, Any]) -> Iterator[list[Any]]:
        is_declared = has_torchs_state_dict(self._optimizer) and self._name not in self._inventory.models.rank_local
        states = {id(each.state): level for level, each in enumerate(self._levels) if hasattr(each, "state")}
        parameters = parameters_of(self._optimizer)
        for level in states.values():
            state = self._levels[level].state
            is_covered = is_declared and state is self._optimizer.state
            memory_users = _count_memory_users(state, parameters)
            for key, entry in list(state.items()):
                if is_covered and _is_usual(key, entry, memory_users):
                    continue
                path = "state" if isinstance(key, torch.Tensor) else f"state.{key}"
                packed = [self._pack(packer, path, key), self._pack(packer, path, entry)]
                if packed[0] is not ABSENT and packed[1] is not ABSENT:
                    yield [level, *packed]

    def _pack(self, packer: ChangePacker, place: str, value: Any) -> Any:
        path = f"{self._name}.{place}"
        return ABSENT if Scope(patterns=self._inventory.patterns).leaves_out(path) else packer.pack_value(path, value)

    def _unusual_group_values(self) -> Iterator[tuple[int, str, Any]]:
        for number, group in enumerate(self._optimizer.param_groups):
            for key, value in group.items():
                is_code = kind_of(value) in (Kind.FUNCTION, Kind.BOUND, Kind.CLASS)
                if key != "params" and not is_code and not is_storable(value):
                    yield number, key, value


class SchedulerState:
    """The attributes of a scheduler that are not in its state dict.

    Args:
        schedule: One whose scheduler has been built, and neither stepped nor restored.
        inventory: What the run keeps in other ways.
    """

    def __init__(self, schedule: Schedule, inventory: Inventory) -> None:
        assert schedule.scheduler
        self._schedule = schedule
        self._inventory = inventory
        self._baseline = Baseline()
        name = schedule.scheduler_name
        declared = [f"{name}.{key}" for key, value in schedule.declared_state().items() if is_storable(value)]
        scope = inventory.scope(without(inventory.everything(), [schedule.scheduler]))
        self._baseline.add(name, schedule.scheduler, dataclasses.replace(scope, patterns=[*scope.patterns, *declared]))

    def find(self, kept: Mapping[str, Any]) -> Found:
        """What has changed, apart from what is `kept` in another way."""
        packer = self._baseline.packer(without(kept, [self._schedule.scheduler]))
        return Found(packer.packed() if packer.changes else {}, packer.findings)

    def restore(self, stored: Mapping[str, Any], changed: Set[str]) -> list[str]:
        """Put back what was `stored`, unless `changed` settings have made the schedule start again."""
        schedule = self._schedule
        if schedule.starts_again(changed):
            return []
        elsewhere = without(self._inventory.everything(), [schedule.scheduler])
        return lost_warnings(self._baseline.restore(stored, elsewhere, device_of(schedule.optimizer)).lost)


def _is_usual(key: Any, entry: Any, memory_users: Counter[int]) -> bool:
    """Whether an entry is numbers and tensors by name, each with memory of its own in the parameter's layout."""
    if not isinstance(key, torch.Tensor) or type(entry) is not dict:
        return False
    for value in entry.values():
        if type(value) is not torch.Tensor:
            if kind_of(value) is not Kind.ATOM:
                return False
        elif not value.is_sparse:
            strides = key.stride() if value.shape == key.shape else None
            has_usual_layout = value.stride() == strides if strides else value.is_contiguous()
            if value.requires_grad or not has_usual_layout or memory_users[_address(value)] > 1:
                return False
            if value.untyped_storage().nbytes() > value.nbytes:
                return False
    return True


def _count_memory_users(state: Mapping[Any, Any], parameters: list[torch.Tensor]) -> Counter[int]:
    values = [value for entry in state.values() if type(entry) is dict for value in entry.values()]
    plain = [each for each in values + parameters if type(each) in (torch.Tensor, torch.nn.Parameter)]
    return Counter(_address(tensor) for tensor in plain if not tensor.is_sparse and tensor.numel())


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
