"""The objects that a script has built before one of its loops."""

import argparse
import copy
import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence, Set
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset

from resumable.distributed.ddp_buckets import settle_buckets
from resumable.distributed.process_group import World
from resumable.lifecycle.state.found.inventory import Inventory, without
from resumable.lifecycle.state.found.optimizers import OptimizerState, SchedulerState
from resumable.lifecycle.state.found.part import Part, lost_warnings
from resumable.lifecycle.state.model_state import plain_name
from resumable.lifecycle.state.optimizer_state import remove_later_groups, wrapped_optimizers
from resumable.lifecycle.state.schedule import Schedule
from resumable.lifecycle.state.schedules import Schedules
from resumable.lifecycle.state.script import data_objects
from resumable.lifecycle.state.script.discovery import Discovered, discover
from resumable.lifecycle.state.script.grafts import Grafts
from resumable.lifecycle.state.script.models import ScriptModels
from resumable.lifecycle.state.structure import Structures
from resumable.objects.baseline import Baseline
from resumable.objects.changes import ChangeApplier, ChangePacker
from resumable.objects.kinds import Kind, kind_of
from resumable.objects.known_code import KnownCode
from resumable.objects.walk import Scope
from resumable.storage.bundle.reader import Bundle
from resumable.storage.plain_values import Settings
from resumable.storage.provider import StateProvider

Roots = Sequence[tuple[str, Any]]

_CODE = (Kind.FUNCTION, Kind.BOUND, Kind.CLASS)


@dataclasses.dataclass
class Surroundings:
    """What a group must know of the run.

    Args:
        world: The ranks.
        patterns: The paths that the user has left out.
        code: The script's.
        outer: The groups that were built before this one, and are still in use.
        older: The ids of objects that a loop has made earlier, which a resume does not build again.
    """

    world: World
    patterns: Sequence[str]
    code: KnownCode
    outer: Sequence["Group"]
    older: Set[int] = frozenset()


class Group:
    """Objects that the script builds again at a resume. A checkpoint holds how they have changed since.

    Args:
        roots: The objects, each after its name.
        around: The run.

    Attributes:
        is_whole: Whether a checkpoint also holds what has not changed. That is needed for what was built inside a
            loop, as a resume builds it from a later state of the objects outside.
        is_beside_training: Whether those include an optimizer, so that even its settings may come out otherwise.
        settings: Those of the models and the optimizers, as they were built.
        loader_settings: By path, those of each loader.
        providers: What saves their declared state, in the order in which it is restored.
        data_roots: Its data sets and samplers, each after its path.
        other_roots: The same for all else that is searched for changes.
    """

    def __init__(self, roots: Roots, around: Surroundings) -> None:
        self._world = around.world
        self.patterns = around.patterns
        self.older = around.older
        # Code comes last, so that an object has the name of its own variable, and not that of a function which uses it.
        roots = sorted(roots, key=lambda root: (kind_of(root[1]) in _CODE, root[0]))
        self.is_whole = bool(around.outer)
        self.is_beside_training: bool = any(group.found.optimizers for group in around.outer)
        outside = _Union([around.older, *(group.ids for group in around.outer)])
        taken = {name for group in around.outer for name in (*group.models.states, *group.found.optimizers)}
        self.found: Discovered = discover(roots, Scope(elsewhere=outside, patterns=around.patterns), taken)
        self.models: ScriptModels = ScriptModels(self._world, self.found, [group.models for group in around.outer])
        self.schedules = Schedules()
        for name, optimizer in self.found.optimizers.items():
            schedule = Schedule(name, "train", optimizer, None, "update")
            schedule.scheduler = self.found.schedulers.get(name)
            schedule.scheduler_name = schedule.scheduler_name if "optimizer" in name else f"{name}.scheduler"
            schedule.pace = "user"
            self.schedules.add(schedule)
        self.settings = self._first_settings()
        loaders = {} if self.is_beside_training else self.found.loaders
        self.loader_settings = {path: data_objects.loader_settings(path, loader) for path, loader in loaders.items()}
        self._first_schedules = self._schedule_states()
        self._grafts = Grafts(self.found.models, around.code)

        self._structures = Structures(self.models, around.code)
        for name in self.models.states:
            self._structures.add(name)
        self.providers: list[StateProvider] = [self._structures, self.models, self.schedules]
        self._inventory = Inventory(self.models, self.schedules, around.patterns)
        self._inventory.tracked = self._kept_by_hand()
        self._parts: dict[str, Part] = {name: OptimizerState(name, self._inventory) for name in self.models.optimizers}
        for schedule in self.schedules:
            if schedule.scheduler:
                self._parts[schedule.scheduler_name] = SchedulerState(schedule, self._inventory)

        self._made: dict[int, Any] = {}  # A group is only ever restored from one checkpoint.
        self.baseline = Baseline(around.code)
        self._add_to_baseline(roots, outside)
        if not self.is_beside_training:  # Such as the data of one fold.
            self.baseline.leave_as_built(data_objects.is_large)
        self.ids: set[int] = set(map(id, self.known().values()))
        for wrapper in self.found.ddp_wrappers.values():
            settle_buckets(wrapper)
        for loader in self.found.loaders.values():
            data_objects.shield_workers(loader)

    def known(self) -> dict[str, Any]:
        """All its objects, by names that are the same at every start."""
        own = {node.path: node.value for node in self.baseline.nodes if node.kind is not Kind.TUPLE}
        return own | self._inventory.everything()

    def kept_ids(self) -> set[int]:
        """The ids of its tensors, optimizers and schedulers, at which a search for changes stops."""
        return set(map(id, self._inventory.all_but_modules().values()))

    def layer_ids(self) -> set[int]:
        """The ids of its models' layers."""
        return set(map(id, self._inventory.modules().values()))

    def loose_leaves(self) -> dict[str, torch.Tensor]:
        """By path, its tensors that gather a gradient, and that no model or optimizer has."""
        tensors = {node.path: node.value for node in self.baseline.nodes if node.kind is Kind.TENSOR}
        return {path: each for path, each in tensors.items() if each.requires_grad and each.is_leaf}

    def packer(self, others: Mapping[str, Any]) -> ChangePacker:
        """Pack the changes in its ordinary objects. They may refer to those of `others`, which are by name."""
        packer = self.baseline.packer(self._elsewhere(others), is_whole=self.is_whole)
        if self.is_whole:  # What cannot be stored is a loss only if it has changed.
            packer.findings = self.baseline.packer(self._elsewhere(others)).findings
        return packer

    def capture_found(self, packer: ChangePacker, others: Mapping[str, Any]) -> dict[str, Any]:
        """All that its `providers` lack: what is in its `packer` and more. It may refer to the objects of `others`."""
        kept = self._inventory.everything() | dict(others)
        parts = {}
        for name, part in self._parts.items():
            found = part.find(kept)
            packer.findings.unstorable |= found.findings.unstorable
            if found.stored:
                parts[name] = found.stored
        return {
            "objects": packer.packed(),
            "constants": self.baseline.constants(packer.changes),
            "parts": parts,
            "gradients": {path: each.grad for path, each in self.loose_leaves().items() if each.grad is not None},
            "grafts": self._grafts.capture(packer.findings.unstorable),
            "scalers": {path: scaler.state_dict() for path, scaler in self.found.scalers.items()},
            "syncs_buffers": {path: ddp.require_forward_param_sync for path, ddp in self.found.ddp_wrappers.items()},
            "accumulation": {path: [each.step, each.sync_gradients] for path, each in self.found.accelerators.items()},
        }

    def restore(
        self, checkpoint: Bundle, stored: Mapping[str, Any], others: Mapping[str, Any], changed: Set[str]
    ) -> tuple[ChangeApplier, list[str]]:
        """Make its objects as they are in a checkpoint, whatever has been done to them in this start.

        Args:
            checkpoint: The checkpoint.
            stored: What `capture_found` gave for it.
            others: By name, the objects of the other groups.
            changed: The settings that differ on purpose.

        Returns:
            What can unpack further values of the same packer, and warnings for the user.
        """
        self._set_schedule_states(self._first_schedules)
        self.baseline.put_back()
        self.restructure(checkpoint, stored)
        for provider in self.providers:
            provider.restore(checkpoint, changed)
        warnings = []
        for name, part in self._parts.items():
            if name in stored["parts"]:
                warnings += part.restore(stored["parts"][name], changed)
        applier = self.baseline.restore(stored["objects"], self._elsewhere(others), self._world.device, self._made)
        if not changed:
            self.baseline.restore_constants(stored["constants"])

        for path, tensor in self.loose_leaves().items():
            gradient = stored.get("gradients", {}).get(path)
            tensor.grad = None if gradient is None else gradient.to(tensor.device)
        for path, scaler in self.found.scalers.items():
            if stored["scalers"].get(path):
                scaler.load_state_dict(stored["scalers"][path])
        for path, wrapper in self.found.ddp_wrappers.items():
            wrapper.require_forward_param_sync = stored["syncs_buffers"].get(path, True)
        for path, accelerator in self.found.accelerators.items():
            accelerator.step, accelerator.sync_gradients = stored["accumulation"].get(path, (0, True))
        for schedule in self.schedules:  # Otherwise the scheduler's next step warns that the optimizer has had none.
            schedule.optimizer._opt_called = True  # type: ignore[attr-defined]
        return applier, warnings + lost_warnings(applier.lost)

    def restructure(self, checkpoint: Bundle, stored: Mapping[str, Any]) -> None:
        """Give the models the layers and the pruning that a `checkpoint` has `stored`."""
        self._grafts.restore(stored["grafts"], self._world.device)
        self._structures.restore(checkpoint, set())

    def outline(self) -> dict[str, Any]:
        """A copy of each optimizer's hyperparameters and scheduler, and which layers the models have."""
        return {"schedules": self._schedule_states(), "layers": self._grafts.outline()}

    def go_back(self, outline: Mapping[str, Any]) -> None:
        """Go back to an `outline`. Parameter groups and layers that were added later are taken out."""
        self._set_schedule_states(outline["schedules"])
        self._grafts.go_back(outline["layers"])

    def take_over_schedules(self, earlier: "Group") -> None:
        """Where an `earlier` group had the same optimizer and scheduler, count them as built when that was."""
        for schedule, before in itertools.product(self.schedules, earlier.schedules):
            if schedule.optimizer is before.optimizer and schedule.scheduler is before.scheduler:
                self._first_schedules[schedule.name] = earlier._first_schedules[before.name]

    def _schedule_states(self) -> dict[str, Any]:
        return {schedule.name: copy.deepcopy(schedule.state_dict()) for schedule in self.schedules}

    def _set_schedule_states(self, states: Mapping[str, Any]) -> None:
        for schedule in self.schedules:
            if state := states.get(schedule.name):
                remove_later_groups(schedule.optimizer, kept=len(state["groups"]))
                schedule.load_state_dict(copy.deepcopy(state), set(), {"update": 0, "epoch": 0, "user": 0})

    def _first_settings(self) -> Settings:
        settings = self.models.settings() if self.found.models or self.found.optimizers else {}
        for schedule in self.schedules:
            own = schedule.settings()
            has_state = any(getattr(each, "state", None) for each in wrapped_optimizers(schedule.optimizer))
            # After the script has loaded a checkpoint of its own, these values show how far that had come.
            if has_state or getattr(schedule.scheduler, "last_epoch", 0) > 0:
                own = {key: value for key, value in own.items() if key.endswith(".class")}
            settings |= own
        return {} if self.is_beside_training else settings

    def _kept_by_hand(self) -> dict[str, Any]:
        kept = {f"wrapper {path}": each for path, each in self.found.wrappers.items()}
        for name in self.models.shared_out:
            kept[f"{name} shared out"] = self.found.optimizers[name]
        return kept

    def _add_to_baseline(self, roots: Roots, outside: "_Union") -> None:
        scope = Scope(elsewhere=_Union([outside, self.kept_ids()]), prepared=self.layer_ids(), patterns=self.patterns)
        data = [(path, value) for path, value in roots if isinstance(value, Dataset)]
        for path, loader in self.found.loaders.items():
            data += data_objects.parts_of_loader(path, loader)
        self.data_roots = data
        self.other_roots = list(roots)
        for path, value in data:
            data_scope = dataclasses.replace(scope, enters_data=True, follows_code=False)
            trace = functools.partial(data_objects.trace_of_data, is_whole=self.is_whole)
            self.baseline.add(path, value, data_scope, trace=trace)

        for name, state in self.models.states.items():
            self.baseline.add(name, state.model, scope, keeps_constants=True)
            self.other_roots.append((name, state.model))
            for key, parameter in state.model.named_parameters() if not state.shards else ():
                attributes = argparse.Namespace()
                attributes.__dict__ = vars(parameter)
                self.baseline.add(f"{name}.{plain_name(key)}", attributes, scope)
                self.other_roots.append((f"{name}.{plain_name(key)}", attributes))
        for name, value in roots:
            self.baseline.add(name, value, scope, trace=data_objects.trace_of_variable)
            self.baseline.count_as_read(value)  # A notebook's next cell is not known yet.

    def _elsewhere(self, others: Mapping[str, Any]) -> dict[str, Any]:
        own_modules = [node.value for node in self.baseline.nodes if isinstance(node.value, nn.Module)]
        return without(self._inventory.everything(), own_modules) | dict(others)


class _Union:
    """Several sets of ids as one, without copying them."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts = parts

    def __contains__(self, number: object) -> bool:
        return any(number in part for part in self._parts)
