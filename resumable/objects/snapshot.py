"""Undoing what some code has done to attributes, containers, tensors and generators.

`Snapshot.take` runs before every step. So it divides what it finds into a steady part, which it copies once and then
only watches, and a restless part, which has changed before and is looked into anew each time.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from resumable.objects.copies import (
    Copy,
    GeneratorCopy,
    ItemsCopy,
    SlotsCopy,
    ValuesCopy,
    next_hook,
    shallow_copies,
    version_of,
)
from resumable.objects.generators import is_counter
from resumable.objects.kinds import Kind, is_metric
from resumable.objects.slots import Attributes, Variables
from resumable.objects.walk import Node, Scope, path_to, walk
from resumable.objects.watch import Watch, are_identical

# Up to this size, values are copied each time. Beyond it, only a tensor is, and only after torch has counted a write.
_SMALL_BYTES = 64 << 10
# A larger tensor is probably data, of which a copy might not fit in memory.
LARGEST_BYTES = 64 << 20

# A container with more items, counting those inside them, would take too long to copy before every step.
LONGEST_COPIED = 1000
_WITH_VALUES = (Kind.TENSOR, Kind.ARRAY, Kind.GENERATOR)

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

    skips_outputs = True  # Whether to leave alone what only collects results, such as metrics.

    def __init__(self, survey: Callable[[], tuple[Roots, Scope]], is_thorough: bool = False) -> None:
        self.copies: list[Copy] = []
        self.nodes: list[Node] = []
        self._survey = survey
        self._is_thorough = is_thorough
        self._watch = Watch()
        self._watched: list[Copy] = []
        # By a restless thing's id, the names in it that have changed. Each is kept, so that no other can take its id.
        self._changed_names: dict[int, set[str]] = {}
        self._kept: list[Any] = []
        self._reusable: dict[int, ValuesCopy] = {}  # By id, the copies that are taken again only after a write.
        self._spared: dict[int, set[str] | None] = {}

    def take(self) -> None:
        """Copy everything as it is now, in place of the last copy."""
        if self._watch.has_changed():
            self._plan()
        self._first_hook = next_hook()
        self._spared = {}
        if not (self._restless_roots or self._with_values):
            return
        found = list(walk(self._restless_roots, self._scope, self._steady_ids.copy(), skips_outputs=self.skips_outputs))
        earlier = self._reusable
        self._reusable = {}
        self.nodes = self._steady_nodes + found
        self.copies = self._steady_copies.copy()
        for node in self._with_values + found:
            self.copies += self._copies_of(node, earlier)

    def put_back(self, keeps_generators: bool = False) -> None:
        """Make everything as it was at the last `take`, but for the generators if it `keeps_generators`."""
        for copy in self.copies:
            if keeps_generators and isinstance(copy, GeneratorCopy):
                continue
            spared = self._spared.get(id(copy.node.value), set())
            if isinstance(copy, SlotsCopy):
                copy.put_back(_outputs(copy) | (spared or set()), self._first_hook)
            elif spared is not None and self._may_be_put_back(copy):
                copy.put_back()

    def branch_generators(self, number: int) -> None:
        """Give each generator a stream of its own for this `number`, so that code which starts over draws anew."""
        for copy in self.copies[len(self._steady_copies) :]:
            if isinstance(copy, GeneratorCopy):
                copy.branch(number)

    def changed_copies(self) -> list[Copy]:
        """Those of `copies` whose things have changed since the last `take`."""
        candidates = self.copies
        if not self._watch.has_changed():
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
            key = id(copy.node.value)
            if key not in regrown:
                earlier = self._spared.get(key) or set()
                self._spared[key] = earlier | copy.changed().keys() if isinstance(copy, SlotsCopy) else None

    def _plan(self) -> None:
        """Divide all that there is into the steady part and the restless one."""
        self._note_changes()
        roots, self._scope = self._survey()
        everything = list(walk(roots, self._scope, skips_outputs=self.skips_outputs))
        restless = [node for node in everything if id(node.value) in self._changed_names or self._is_long(node)]
        self._changed_names = {id(node.value): self._changed_names.get(id(node.value), set()) for node in restless}
        self._kept = [node.value for node in restless]
        self._restless_roots = [(node.path, node.value) for node in restless]

        # What a restless object holds is steady too, as far as it has never been replaced.
        holders = [node for node in restless if node.slots]
        roots = roots + [root for node in holders for root in self._unreplaced_in(node)]
        self._steady_ids = set(self._changed_names)
        self._steady_nodes = list(walk(roots, self._scope, self._steady_ids, skips_outputs=self.skips_outputs))
        self._steady_ids -= self._changed_names.keys()

        self._with_values = [node for node in self._steady_nodes if self._has_values(node)]
        others = [node for node in self._steady_nodes if not self._has_values(node)]
        self._steady_copies: list[Copy] = [copy for node in others for copy in shallow_copies(node, self._scope)]
        holder_copies = [SlotsCopy(node, self._scope) for node in holders]
        self._begin_watching([*self._steady_copies, *holder_copies])
        self.nodes = self._steady_nodes
        self.copies = self._steady_copies

    def _note_changes(self) -> None:
        for copy in self._watched:
            if copy.differs():
                names = self._changed_names.setdefault(id(copy.node.value), set())
                names.update(copy.changed() if isinstance(copy, SlotsCopy) else ())

    def _unreplaced_in(self, node: Node) -> Roots:
        assert node.slots
        outputs = _output_names(node.slots, node.slots.entries()) if self.skips_outputs else set()
        passed_over = self._changed_names[id(node.value)] | outputs
        return [
            (path_to(node.path, name), value)
            for name, value in node.slots.followed().items()
            if name not in passed_over
        ]

    def _begin_watching(self, copies: list[Copy]) -> None:
        self._watched = copies
        self._watch = Watch()
        for copy in copies:
            value = copy.node.value
            if isinstance(copy, SlotsCopy):
                left_out = {name for name in copy.entries if self._scope.leaves_out(f"{copy.node.path}.{name}")}
                copy.slots.add_to(self._watch, apart_from=self._changed_names.get(id(value), set()) | left_out)
            elif isinstance(value, dict):
                self._watch.add_items(OrderedDict.keys(value) if isinstance(value, OrderedDict) else dict.keys(value))
                self._watch.add_items(dict.values(value))
            else:
                self._watch.add_items(value)
            if isinstance(copy, ItemsCopy):  # Or an item could move from one container to the next unseen.
                self._watch.add_length(value)
        self._watch.begin()

    def _copies_of(self, node: Node, earlier: dict[int, ValuesCopy]) -> list[Copy]:
        value = node.value
        if node.kind not in (Kind.TENSOR, Kind.ARRAY):
            return [] if self._is_long(node) or is_counter(value) else shallow_copies(node, self._scope)
        if node.kind is Kind.TENSOR and (isinstance(value, nn.Parameter) or value.grad_fn or value.is_meta):
            return []  # No forward pass writes to these in place.
        if self._is_small(node):
            return [ValuesCopy(node)]
        if version_of(value) is None or value.numel() * value.element_size() > LARGEST_BYTES:
            return []
        copy = self._reusable[id(value)] = earlier.get(id(value)) or ValuesCopy(node)
        if copy.is_written_to:
            copy.take_again()
        return [copy]

    def _may_be_put_back(self, copy: Copy) -> bool:
        """A large tensor's copy lacks the writes that torch has not counted, so it is not used without need."""
        return not isinstance(copy, ValuesCopy) or copy.is_written_to or (id(copy.node.value) not in self._reusable)

    def _is_small(self, node: Node) -> bool:
        count = node.value.numel() if node.kind is Kind.TENSOR else node.value.size
        return self._is_thorough or count * node.value.itemsize <= _SMALL_BYTES

    def _has_values(self, node: Node) -> bool:
        return node.kind in _WITH_VALUES

    def _is_long(self, node: Node) -> bool:
        return node.kind is Kind.CONTAINER and self._scope.is_long(node.value)


def _is_on_host(node: Node) -> bool:
    return node.kind is Kind.ARRAY or node.value.is_cpu


def _outputs(copy: SlotsCopy) -> set[str]:
    return _output_names(copy.slots, copy.changed()) if isinstance(copy.slots, Variables) else set()


def _output_names(slots: Attributes, names: Iterable[str]) -> set[str]:
    return set(filter(slots.is_output, names)) if isinstance(slots, Variables) else set()
