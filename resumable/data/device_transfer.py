"""Moving a batch to the device, whatever it is made of."""

import argparse
import copy
import dataclasses
import functools
import inspect
import types
from collections.abc import Collection, Mapping
from typing import Any

import torch

from resumable.devices.traits import has_streams
from resumable.devices.upload import Uploader

_KEEP_THEM_IN_ATTRIBUTES = (types.SimpleNamespace, argparse.Namespace, Mapping)
_PLAIN = (str, bytes, int, float, type(None), type)


class BatchMover:
    """Gives a batch with its tensors on a device. Containers are copied, and keep their types.

    It finds the tensors in lists, tuples, mappings, dataclasses and namespaces, and in the attributes of a batch of any
    other class. An object that has a `.to` moves itself.

    Args:
        device: Where the model is.
        keep_on_host: The keys, attribute names and places in a tuple whose values stay where they are.
        is_from_workers: Whether the batches come from other processes, so that no later one uses the same memory.
    """

    def __init__(self, device: torch.device, keep_on_host: Collection[str | int], is_from_workers: bool) -> None:
        self._device = device
        self._keep_on_host = keep_on_host
        self._uploader = Uploader(device, may_be_reused=not is_from_workers)
        self._ahead: tuple[Any, Any] | None = None  # A host's batch, and its copy.

    def start(self, batch: Any) -> None:
        """Begin to copy the `batch` that the next call of `move` will ask for."""
        if not (self._ahead and self._ahead[0] is batch):
            self._ahead = batch, self._moved(batch, is_whole_batch=True)

    def move(self, batch: Any) -> Any:
        """Return `batch` on the device, ready for use."""
        if self._device.type == "cpu":
            return batch
        self.start(batch)
        assert self._ahead
        _, moved = self._ahead
        self._ahead = None
        self._uploader.finish()
        return moved

    def _moved(self, value: Any, is_whole_batch: bool = False) -> Any:
        if isinstance(value, torch.Tensor):
            return self._uploader.start(value)
        if isinstance(value, _PLAIN):
            return value
        if hasattr(type(value), "to") and not (self._keep_on_host and isinstance(value, Mapping)):
            return self._moved_by_itself(value)
        if isinstance(value, dict):
            return _with_items(value, self._moved_items(value))
        if isinstance(value, types.MappingProxyType):
            return types.MappingProxyType(self._moved(dict(value)))
        if isinstance(value, list | tuple):
            return self._moved_sequence(value, is_whole_batch)
        # Deeper inside, an object of any class may be a whole data set or a tokenizer.
        if is_whole_batch or dataclasses.is_dataclass(value) or isinstance(value, _KEEP_THEM_IN_ATTRIBUTES):
            return _with_attributes(value, self._moved_items(_attributes(value)))
        return value

    def _moved_items(self, items: Mapping[Any, Any]) -> dict[Any, Any]:
        """Only those that are not as they were."""
        moved = {key: (item, self._moved(item)) for key, item in items.items() if key not in self._keep_on_host}
        return {key: after for key, (before, after) in moved.items() if after is not before}

    def _moved_sequence(self, sequence: list[Any] | tuple[Any, ...], is_whole_batch: bool) -> Any:
        names = getattr(sequence, "_fields", ())
        items = []
        for place, item in enumerate(sequence):
            labels: list[str | int] = [place, place - len(sequence)] if is_whole_batch else []
            labels += names[place : place + 1]
            items.append(item if any(label in self._keep_on_host for label in labels) else self._moved(item))
        if isinstance(sequence, list):
            moved = copy.copy(sequence)
            moved[:] = items
            return moved
        return type(sequence)(*items) if names else type(sequence)(items)

    def _moved_by_itself(self, value: Any) -> Any:
        names = [name for name in self._keep_on_host if isinstance(name, str) and hasattr(value, name)]
        kept = {name: getattr(value, name) for name in names}
        if has_streams(self._device) and _takes_non_blocking(type(value).to):
            moved = value.to(self._device, non_blocking=True)
        else:
            moved = value.to(self._device)
        if moved is None:  # Some classes move in place.
            moved = value
        for name, item in kept.items():
            if getattr(moved, name) is not item:
                setattr(moved, name, item)
        return moved


@functools.cache
def _takes_non_blocking(method: Any) -> bool:
    if not inspect.isfunction(method):
        return False
    parameters = inspect.signature(method).parameters.values()
    return any(each.name == "non_blocking" or each.kind is each.VAR_KEYWORD for each in parameters)


def _with_items(original: dict[Any, Any], changed: dict[Any, Any]) -> dict[Any, Any]:
    if type(original) is dict:
        return original | changed
    twin = copy.copy(original)
    dict.update(twin, changed)  # Also in one that is frozen.
    # Many such classes let keys serve as attributes, by keeping them twice.
    attributes = _instance_dict(twin)
    attributes.update({key: item for key, item in changed.items() if key in attributes})
    return twin


def _attributes(value: Any) -> dict[str, Any]:
    members = (pair for kind in type(value).__mro__ for pair in vars(kind).items())
    slots = [name for name, member in members if isinstance(member, types.MemberDescriptorType) and name[:2] != "__"]
    return {name: getattr(value, name) for name in slots if hasattr(value, name)} | _instance_dict(value)


def _instance_dict(value: Any) -> dict[str, Any]:
    """Without going through a `__getattr__`, which may look names up among the batch's keys."""
    return vars(value) if type(value).__dictoffset__ else {}


def _with_attributes(value: Any, changed: dict[str, Any]) -> Any:
    if not changed:
        return value
    # Not copy.copy, which sends a `__getattr__` that asks an inner object into endless recursion.
    kind: Any = type(value)
    twin = kind.__new__(kind)
    for name, item in (_attributes(value) | changed).items():
        object.__setattr__(twin, name, item)  # Also in a frozen dataclass.
    return twin
