"""The layers that a loop has put into a model or taken out of it, such as a new head. A resume puts them in again."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from resumable.objects.changes import ChangeApplier, ChangePacker
from resumable.objects.copies import ABSENT, assign, next_hook
from resumable.objects.known_code import KnownCode

_OF_PARAMETRIZATIONS = "parametrizations"  # They come back with the model's structure.


class Grafts:
    """Knows which children each layer of some models had when they were built.

    Args:
        models: By name.
        code: The script's, which says which layers it could have made.
    """

    def __init__(self, models: Mapping[str, nn.Module], code: KnownCode) -> None:
        self._code = code
        self._layers = {
            path: layer for name, model in models.items() for path, layer in model.named_modules(prefix=name)
        }
        self._first_children = {path: _children(layer) for path, layer in self._layers.items()}
        self._parameters = {
            f"{path} {name}": parameter
            for path, layer in self._layers.items()
            for name, parameter in layer.named_parameters(recurse=False)
        }

    def outline(self) -> dict[str, list[str]]:
        """By path, the names of the children of each layer that has others than at first."""
        return {path: list(children) for path, children in self._changed().items()}

    def go_back(self, outline: Mapping[str, list[str]]) -> None:
        """Take out the layers that have been added since an `outline`, as the script is about to add them again."""
        for path, children in self._changed().items():
            for name in children.keys() - outline.get(path, self._first_children[path]):
                del self._layers[path]._modules[name]

    def capture(self, unstorable: dict[str, str]) -> dict[str, Any]:
        """The new layers, and the weights of those that were taken out. What cannot be stored goes to `unstorable`."""
        changed = self._changed()
        if not changed:
            return {}
        packer = ChangePacker(self._layers | self._parameters, self._code, next_hook())
        packed = {path: packer.pack_value(path, children) for path, children in changed.items()}
        unstorable |= packer.findings.unstorable
        taken_out = [child for path in changed for child in self._first_children[path].values() if child is not None]
        ids = {id(each) for child in taken_out for each in child.parameters()}
        ids -= {id(each) for path in changed for each in self._layers[path].parameters()}
        return {
            "children": {path: each for path, each in packed.items() if each is not ABSENT},
            "tables": packer.packed(),
            "taken_out": {name: each.detach() for name, each in self._parameters.items() if id(each) in ids},
        }

    def restore(self, stored: Mapping[str, Any], device: torch.device) -> None:
        """Give the models the layers that were `stored`, on a `device`. One that the script has made again stays."""
        if not stored:
            return
        applier = ChangeApplier(stored["tables"], self._layers | self._parameters, self._code, device)
        for path, packed in stored["children"].items():
            children = applier.unpack_value(path, packed)
            if children is ABSENT or path not in self._layers:
                continue
            table = self._layers[path]._modules
            for name, child in children.items():
                is_new = table.get(name) is not self._first_children[path].get(name)
                if is_new and _form_of(table.get(name)) == _form_of(child):
                    children[name] = table[name]
            children |= {name: table[name] for name in table.keys() & {_OF_PARAMETRIZATIONS}}
            table.clear()
            table.update(children)
        for name in stored["taken_out"].keys() & self._parameters.keys():
            assign(self._parameters[name], stored["taken_out"][name])

    def _changed(self) -> dict[str, dict[str, Any]]:
        present = ((path, _children(layer)) for path, layer in self._layers.items())
        return {path: children for path, children in present if children != self._first_children[path]}


def _children(layer: nn.Module) -> dict[str, Any]:
    return {name: child for name, child in layer._modules.items() if name != _OF_PARAMETRIZATIONS}


def _form_of(layer: nn.Module | None) -> Any:
    return layer is not None and (repr(layer), [(name, each.shape) for name, each in layer.named_parameters()])
