"""How training has rebuilt a model: what it has pruned or parametrized, and which buffers it has replaced.

These rename tensors, so a resume must do them again before it can load any weights.
"""

import re
import weakref
from collections.abc import Set
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize, prune

from resumable.lifecycle.state.model_state import ModelState, plain_name
from resumable.lifecycle.state.models import Models
from resumable.objects.changes import ChangeApplier, ChangePacker
from resumable.objects.copies import ABSENT, next_hook
from resumable.objects.known_code import KnownCode
from resumable.storage.bundle.reader import Bundle
from resumable.storage.plain_values import Settings
from resumable.storage.provider import Change, State, StateProvider

KEY = "found.structure"
# What pruning and a parametrization make of the name "weight": "weight_orig" and "parametrizations.weight.original".
_RENAMED = re.compile(r"(\w+)_orig$|parametrizations\.(\w+)\.original$")

Place = tuple[str, str]  # A layer's path, and the name that its tensor had at first.


class Structures(StateProvider):
    """The changes to all of a run's models since they were prepared. Restore it before their weights.

    Args:
        models: The models.
        code: The script's, which says which parametrizations it could have made.
    """

    def __init__(self, models: Models, code: KnownCode) -> None:
        self._models = models
        self._code = code
        self._structures: dict[str, _Structure] = {}

    def add(self, name: str) -> None:
        """Note the model that has just been prepared under a `name`."""
        self._structures[name] = _Structure(self._models.states[name], self._code, self._models.world.device)

    def compare(self, saved: Settings, present: Settings, checkpoint: Bundle | None) -> dict[str, Change]:
        """If `checkpoint` has a renamed tensor, `saved` and `present` may know it by either name."""
        if not (checkpoint and any("renamed" in checkpoint.keys(KEY, name) for name in checkpoint.keys(KEY))):
            return {}
        for key in saved.keys() & present.keys():
            if key.endswith((".shapes", ".frozen", ".groups")) and _first_names(saved[key]) == _first_names(
                present[key]
            ):
                saved[key] = present[key]
        return {}

    def capture(self) -> State:
        """On rank 0, the changes to each model that has any."""
        if self._models.world.rank > 0:
            return State()
        changes = {name: own for name, structure in self._structures.items() if (own := structure.changes())}
        return State(entries={KEY: changes} if changes else {})

    def restore(self, checkpoint: Bundle, changed: Set[str]) -> None:
        """Make the changes in `checkpoint` that the script has not made again itself, whatever has `changed`."""
        for name in self._structures.keys() & checkpoint.keys(KEY):
            self._structures[name].repeat(checkpoint.load(KEY, name, accelerator=self._models.world.device))


class _Structure:
    def __init__(self, state: ModelState, code: KnownCode, device: torch.device) -> None:
        self._state = state
        self._code = code
        self._device = device
        self._first_renamings = self._renamings()
        self._first_orders = self._orders()
        self._first_buffers = {name: weakref.ref(buffer) for name, buffer in self._buffers().items()}

    def changes(self) -> dict[str, Any]:
        changes: dict[str, Any] = {}
        present = self._buffers()
        replaced = [name for name, first in self._first_buffers.items() if present.get(name, first()) is not first()]
        if replaced:
            changes["replaced_buffers"] = replaced
        renamings = self._renamings()
        orders = {path: order for path, order in self._orders().items() if order != self._first_orders.get(path, order)}
        if (renamings.keys() == self._first_renamings.keys() and not orders) or self._state.shards:
            return changes

        packer = ChangePacker({}, self._code, next_hook())
        added = []
        for place, parametrizations in renamings.items():
            packed = ABSENT if place in self._first_renamings else packer.pack_value("", parametrizations)
            if packed is not ABSENT:
                added.append([*place, packed])
        removed = [list(place) for place in self._first_renamings if place not in renamings]
        return changes | {"renamed": {"added": added, "removed": removed, "orders": orders, "tables": packer.packed()}}

    def repeat(self, changes: dict[str, Any]) -> None:
        layers = self._layers()
        for name in changes.get("replaced_buffers", ()):
            # An attribute may still refer to the first buffer, so the saved values must not be written into that.
            path, _, attribute = name.rpartition(".")
            if path in layers and (buffer := layers[path]._buffers.get(attribute)) is not None:
                layers[path]._buffers[attribute] = buffer.clone()
        if "renamed" not in changes or self._state.shards:
            return

        renamed = changes["renamed"]
        present = self._renamings()
        for path, name in renamed["removed"]:
            if (path, name) in present:
                undo = prune.remove if present[path, name] is None else parametrize.remove_parametrizations
                undo(layers[path], name)
        applier = ChangeApplier(renamed["tables"], {}, self._code, self._device)
        for path, name, packed in renamed["added"]:
            if (path, name) in present or not hasattr(layers.get(path), name):
                continue
            parametrizations = applier.unpack_value(path, packed)
            if parametrizations is None:
                prune.identity(layers[path], name)  # The mask is a buffer, and comes with the weights.
            elif parametrizations is not ABSENT:
                for each in parametrizations:
                    parametrize.register_parametrization(layers[path], name, each, unsafe=True)
        for path, order in renamed["orders"].items():
            if path in layers and layers[path]._parameters.keys() == set(order):
                parameters = layers[path]._parameters
                parameters.update({name: parameters.pop(name) for name in order})

    def _orders(self) -> dict[str, list[str]]:
        """The names of each layer's own parameters. One that was renamed and has its first name again comes last."""
        return {path: list(layer._parameters) for path, layer in self._layers().items()}

    def _renamings(self) -> dict[Place, list[nn.Module] | None]:
        """The parametrizations of each tensor that has any, and None for each that is pruned."""
        renamings: dict[Place, list[nn.Module] | None] = {}
        for path, layer in self._layers().items():
            for hook in layer._forward_pre_hooks.values():
                if isinstance(hook, prune.BasePruningMethod):
                    renamings[path, hook._tensor_name] = None
            if isinstance(lists := layer._modules.get("parametrizations"), nn.ModuleDict):
                renamings |= {(path, name): list(each.children()) for name, each in lists.items()}
        return renamings

    def _layers(self) -> dict[str, nn.Module]:
        return {plain_name(path): layer for path, layer in self._state.model.named_modules()}

    def _buffers(self) -> dict[str, torch.Tensor]:
        return {plain_name(name): each for name, each in self._state.model.named_buffers(remove_duplicate=False)}


def _first_names(setting: Any) -> Any:
    """A setting about parameters, with each under the name that it had at first. Renaming also changes their order."""
    if isinstance(setting, dict):
        return {_first_names(name): value for name, value in setting.items()}
    if isinstance(setting, list):
        items = [_first_names(item) for item in setting]
        return sorted(items) if all(isinstance(item, str) for item in items) else items
    return _RENAMED.sub(lambda match: match[1] or match[2], setting) if isinstance(setting, str) else setting
