"""The state that a sampler or another iterable had when a pass over it began. A resume runs it again from there."""

import argparse
import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from resumable.objects import generators
from resumable.objects.copies import ABSENT, assign, flat_items, refill
from resumable.objects.kinds import Kind, kind_of
from resumable.objects.walk import Node, Scope, walk
from resumable.objects.watch import are_identical
from resumable.storage.bundle.state_tree import digest, is_storable

# A larger tensor or array is data, and too costly to copy for each pass.
_LARGEST_COPIED = 1 << 22
_SCOPE = Scope(enters_data=True, follows_code=False, longest=1000)
_INNER_SAMPLERS = ("batch_sampler", "sampler")


def parts_of(loader: Any) -> dict[str, Any]:
    """By name, a `DataLoader`'s data set, and the attributes of each of its samplers."""
    parts = {"dataset": loader.dataset}
    name = "sampler"
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while sampler is not None and len(name) < 100:
        parts[name] = attributes_of(sampler)
        inner = (getattr(sampler, "__dict__", {}).get(each) for each in _INNER_SAMPLERS)
        sampler = next((each for each in inner if each is not None), None)
        name += ".sampler"
    return parts


def attributes_of(owner: Any) -> Any:
    """An object that has the very attributes of `owner`, and that a walk looks into whatever library that is from."""
    if kind_of(owner) is not Kind.OPAQUE or not hasattr(owner, "__dict__"):
        return owner
    view = argparse.Namespace()
    view.__dict__ = vars(owner)
    return view


class PassStart:
    """A copy of some objects' plain state.

    Args:
        objects: By name. Of one named "dataset", only the attributes count, and not what is in its lists and tensors.
    """

    def __init__(self, objects: Mapping[str, Any]) -> None:
        datasets = [(name, each) for name, each in objects.items() if name.endswith("dataset")]
        others = [(name, each) for name, each in objects.items() if not name.endswith("dataset")]
        seen: set[int] = set()
        nodes = [node for node in walk(datasets, _SCOPE, seen) if node.slots]
        nodes += [node for node in walk(others, _SCOPE, seen) if node.slots or not _is_data(node)]
        self._nodes = {node.path: node for node in nodes}
        self._copies = {path: _copy_of(node) for path, node in self._nodes.items()}

    def has_changed(self) -> bool:
        """Whether any object has another state now."""
        return any(self._old_state(path) is not ABSENT for path in self._nodes)

    def capture(self) -> dict[str, Any]:
        """By path, the old state of all that has changed since, as far as a checkpoint can hold it."""
        stored = {}
        for path, node in self._nodes.items():
            if (old := self._old_state(path)) is ABSENT:
                continue
            if node.slots:
                stored[path] = {name: value for name, value in old.items() if is_storable(value)}
            elif is_storable(old):
                stored[path] = old
        return stored

    def go_back(self, stored: Mapping[str, Any]) -> None:
        """Give the objects the state that `capture` has `stored`."""
        for path in stored.keys() & self._nodes.keys():
            _put(self._nodes[path], stored[path])

    @contextlib.contextmanager
    def for_a_moment(self, stored: Mapping[str, Any]) -> Iterator[None]:
        """Give the objects the `stored` state until the `with` block ends, and then the state that they have now."""
        self.go_back(stored)
        try:
            yield
        finally:
            for path in stored.keys() & self._nodes.keys():
                _put(self._nodes[path], self._copies[path])

    def _old_state(self, path: str) -> Any:
        """ABSENT if it is the present one."""
        node = self._nodes[path]
        old = self._copies[path]
        if node.slots:
            present = node.slots.entries()
            return {name: value for name, value in old.items() if present.get(name, ABSENT) is not value} or ABSENT
        if node.kind is Kind.CONTAINER:
            return ABSENT if are_identical(flat_items(node.value), old) else old
        present = _copy_of(node)
        return ABSENT if not is_storable(old) or digest(present) == digest(old) else old


def _is_data(node: Node) -> bool:
    if node.kind in (Kind.TENSOR, Kind.ARRAY):
        return math.prod(node.value.shape) > _LARGEST_COPIED
    if node.kind is Kind.CONTAINER:
        return len(node.value) > _LARGEST_COPIED
    return node.kind is not Kind.GENERATOR or generators.is_counter(node.value)


def _copy_of(node: Node) -> Any:
    if node.slots:
        return node.slots.entries()
    if node.kind is Kind.CONTAINER:
        return flat_items(node.value)
    if node.kind is Kind.GENERATOR:
        return generators.state_of(node.value)
    return node.value.detach().clone() if isinstance(node.value, torch.Tensor) else node.value.copy()


def _put(node: Node, state: Any) -> None:
    if node.slots:
        for name, value in state.items():
            node.slots.put(name, value)
    elif node.kind is Kind.CONTAINER:
        refill(node.value, state)
    elif node.kind is Kind.GENERATOR:
        generators.set_state(node.value, state)
    else:
        assign(node.value, state)
