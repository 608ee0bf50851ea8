"""Undoing what some code has done to attributes, containers, tensors and generators.

`Snapshot.take` runs before every step. So it remembers which objects have never changed, and for all of those together
only compares one list of pointers.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from resumable.objects.copies import (
    Copy,
    SlotsCopy,
    ValuesCopy,
    are_identical,
    next_hook,
    shallow_copies,
    version_of,
)
from resumable.objects.generators import is_counter
from resumable.objects.kinds import Kind, is_metric
from resumable.objects.slots import Variables
from resumable.objects.walk import Node, Scope, walk

# Up to this size, values are copied each time. Beyond it, only a tensor is, and only after torch has counted a write.
_SMALL_BYTES = 64 << 10
# A larger tensor is probably data, of which a copy might not fit in memory.
LARGEST_BYTES = 64 << 20

Roots = list[tuple[str, Any]]


class Snapshot:
    """All that can be reached from some objects, as it was at the last `take`.

    Args:
        survey: Returns the objects with their paths, and where not to go. It is called again after a change.
        is_thorough: Whether to copy tensors of any size.

    Attributes:
        copies: From the last `take`.
        nodes: All that it has found.
    """

    def __init__(self, survey: Callable[[], tuple[Roots, Scope]], is_thorough: bool = False) -> None:
        self.copies: list[Copy] = []
        self.nodes: list[Node] = []
        self._survey = survey
        self._is_thorough = is_thorough
        self._restless: dict[int, Any] = {}  # What has changed before, by id. It is looked into anew each time.
        self._views: list[Iterable[Any]] = []
        self._viewed: list[Any] | None = None
        self._large: dict[int, ValuesCopy] = {}
        self._spared: dict[int, set[str] | None] = {}

    def take(self) -> None:
        """Copy everything as it is now, in place of the last copy."""
        if self._viewed is None or not are_identical(self._look(), self._viewed):
            self._plan()
        self._first_hook = next_hook()
        self._spared = {}
        if not (self._restless_roots or self._with_values):
            return
        found = list(walk(self._restless_roots, self._scope, self._steady_ids.copy(), skips_outputs=True))
        earlier_large = self._large
        self._large = {}
        self.nodes = self._steady_nodes + found
        self.copies = self._steady_copies.copy()
        for node in self._with_values + found:
            self.copies += self._copies_of(node, earlier_large)

    def put_back(self) -> None:
        """Make everything as it was at the last `take`."""
        for copy in self.copies:
            spared = self._spared.get(id(copy.node.value), set())
            if isinstance(copy, SlotsCopy):
                copy.put_back(_outputs(copy) | (spared or set()), self._first_hook)
            elif spared is not None and self._may_be_put_back(copy):
                copy.put_back()

    def changed_copies(self) -> list[Copy]:
        """Those of `copies` whose things have changed since the last `take`."""
        candidates = self.copies
        if are_identical(self._look(), self._viewed or []):
            candidates = self.copies[len(self._steady_copies) :]
        changed: list[Copy] = []
        for copy in candidates:
            if isinstance(copy, SlotsCopy):
                differs = bool(copy.changed().keys() - _outputs(copy))
            elif isinstance(copy, ValuesCopy) and not (self._is_small(copy.node) and _is_on_host(copy.node)):
                differs = copy.is_written_to
            else:
                differs = copy.differs()
            if differs:
                changed.append(copy)
        return changed

    @property
    def has_collectors(self) -> bool:
        """Whether there is a metric or a counter, which `put_back` leaves as it is."""
        return any(is_metric(node.value) or is_counter(node.value) for node in self.nodes)

    @contextlib.contextmanager
    def sparing(self) -> Iterator[None]:
        """Let the changes inside the `with` block outlast the next `put_back`."""
        later = Snapshot(self._survey)
        later.take()
        modules = [node.value for node in later.nodes if isinstance(node.value, nn.Module)]
        buffers = {id(module): list(module._buffers.values()) for module in modules}
        yield
        # A layer that has made itself a new buffer gets the old one back, and needs the attributes that go with that.
        regrown = {id(each) for each in modules if not are_identical(list(each._buffers.values()), buffers[id(each)])}
        for copy in later.changed_copies():
            if id(copy.node.value) not in regrown:
                self._spared[id(copy.node.value)] = set(copy.changed()) if isinstance(copy, SlotsCopy) else None

    def _look(self) -> list[Any]:
        return list(itertools.chain.from_iterable(self._views))

    def _plan(self) -> None:
        """Divide all that there is into the steady part, which is copied here once, and the rest."""
        for copy in self._steady_copies if self._viewed is not None else ():
            if copy.differs():
                self._restless[id(copy.node.value)] = copy.node.value
        roots, self._scope = self._survey()
        everything = list(walk(roots, self._scope, skips_outputs=True))
        restless = [node for node in everything if id(node.value) in self._restless or self._is_long(node)]
        self._restless = {id(node.value): node.value for node in restless}
        self._restless_roots = [(node.path, node.value) for node in restless]

        # Layers and code stay where they are, also below something that changes.
        fixtures = [(node.path, node.value) for node in everything if _is_fixture(node)]
        is_elsewhere = _Either(self._scope.elsewhere, self._restless)
        steady_scope = dataclasses.replace(self._scope, elsewhere=is_elsewhere)
        self._steady_ids: set[int] = set()
        self._steady_nodes = list(walk(fixtures + roots, steady_scope, self._steady_ids, skips_outputs=True))
        with_values = (Kind.TENSOR, Kind.ARRAY, Kind.GENERATOR)
        self._with_values = [node for node in self._steady_nodes if node.kind in with_values]
        holders = [node for node in self._steady_nodes if node.kind not in with_values]
        self._steady_copies: list[Copy] = [copy for node in holders for copy in shallow_copies(node, self._scope)]
        self._views = [view for node in holders for view in _views_of(node)]
        self._viewed = self._look()
        self.nodes = self._steady_nodes
        self.copies = self._steady_copies

    def _copies_of(self, node: Node, earlier_large: dict[int, ValuesCopy]) -> list[Copy]:
        value = node.value
        if node.kind not in (Kind.TENSOR, Kind.ARRAY):
            return [] if self._is_long(node) or is_counter(value) else shallow_copies(node, self._scope)
        if node.kind is Kind.TENSOR and (isinstance(value, nn.Parameter) or value.grad_fn or value.is_meta):
            return []  # No forward pass writes to these in place.
        if self._is_small(node):
            return [ValuesCopy(node)]
        if version_of(value) is None or value.numel() * value.element_size() > LARGEST_BYTES:
            return []
        copy = earlier_large.get(id(value))
        self._large[id(value)] = ValuesCopy(node) if copy is None or copy.is_written_to else copy
        return [self._large[id(value)]]

    def _may_be_put_back(self, copy: Copy) -> bool:
        """A large tensor's copy lacks the writes that torch has not counted, so it is not used without need."""
        return not isinstance(copy, ValuesCopy) or copy.is_written_to or (id(copy.node.value) not in self._large)

    def _is_small(self, node: Node) -> bool:
        count = node.value.numel() if node.kind is Kind.TENSOR else node.value.size
        return self._is_thorough or count * node.value.itemsize <= _SMALL_BYTES

    def _is_long(self, node: Node) -> bool:
        return node.kind is Kind.CONTAINER and self._scope.is_long(node.value)


class _Either:
    """Contains what either of two containers does."""

    def __init__(self, one: Any, other: Any) -> None:
        self._both = (one, other)

    def __contains__(self, item: object) -> bool:
        return any(item in container for container in self._both)


def _is_fixture(node: Node) -> bool:
    return node.kind in (Kind.CLASS, Kind.FUNCTION) or isinstance(node.value, nn.Module)


def _is_on_host(node: Node) -> bool:
    return node.kind is Kind.ARRAY or node.value.is_cpu


def _views_of(node: Node) -> list[Iterable[Any]]:
    views = node.slots.views() if node.slots else []
    if node.kind is Kind.CONTAINER:
        views += [dict.keys(node.value), dict.values(node.value)] if isinstance(node.value, dict) else [node.value]
    return views


def _outputs(copy: SlotsCopy) -> set[str]:
    slots = copy.slots
    return set(filter(slots.is_output, copy.changed())) if isinstance(slots, Variables) else set()
