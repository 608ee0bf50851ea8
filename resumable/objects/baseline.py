"""Objects as the script has built them. A checkpoint holds only how they differ from that.

What has not changed needs no saving, as the script builds it again at a resume. And a value that the user edits between
two starts, such as a dropout rate, is not overwritten by the old one.
"""

import dataclasses
import math
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from resumable.objects.changes import ChangeApplier, ChangePacker, is_tool, values_of
from resumable.objects.copies import (
    ABSENT,
    LARGEST_HASHED,
    ItemsCopy,
    LengthCopy,
    SlotsCopy,
    Trace,
    ValuesHash,
    assign,
    flat_items,
    next_hook,
    opaque_traces,
    shallow_copies,
)
from resumable.objects.kinds import Kind, kind_of
from resumable.objects.known_code import KnownCode, Use
from resumable.objects.odd_arrays import OddArrayTrace, is_odd_array
from resumable.objects.packing import Unpackable
from resumable.objects.walk import Node, Scope, walk

# A model's constant tensor of up to this size is stored too, as the script may have drawn it at random.
LARGEST_CONSTANT = 1 << 20
# Beyond this many items or values, something that the code does not write to is taken for data.
_LARGEST_SEARCHED = {Kind.CONTAINER: 20_000, Kind.TENSOR: LARGEST_HASHED, Kind.ARRAY: LARGEST_HASHED}


class Baseline:
    """Some objects, and all that can be reached from them, as they were when they were added.

    Args:
        code: Some that is known already.
        seen: The ids of things that another baseline has.

    Attributes:
        nodes: All that was found.
        code: That of their classes and functions.
    """

    def __init__(self, code: KnownCode | None = None, seen: Iterable[int] = ()) -> None:
        self.nodes: list[Node] = []
        self.code = code or KnownCode()
        self.first_hook = next_hook()
        self._seen = set(seen)
        self._owned: set[int] = set()  # What the objects hold themselves, and not through their code.
        self._paths: set[str] = set()
        self._aliased: set[int] = set()
        self._traces: list[Trace] = []
        self._always_changed: set[Trace] = set()
        self._constants: list[ValuesHash] = []
        self._set_before_steps: dict[tuple[str, str], Any] = {}
        self._late: Baseline | None = None  # Of the values of those.

    def add(
        self,
        path: str,
        root: Any,
        scope: Scope,
        keeps_constants: bool = False,
        may_hold_data: bool = False,
        trace: Callable[[Node, Scope], list[Trace]] | None = None,
    ) -> None:
        """Take in another object.

        Args:
            path: Its name.
            root: The object.
            scope: Where not to go from it.
            keeps_constants: Whether to store its small tensors and arrays also while they are unchanged.
            may_hold_data: Whether to look only briefly at what is large, so that a save does not grow with the data.
            trace: Chooses what to note of each thing, in place of the two arguments above.
        """
        found = list(walk([(path, root)], scope, self._seen, met_again=self._aliased))
        if found:
            own = walk([(path, root)], dataclasses.replace(scope, follows_code=False))
            self._owned |= {id(node.value) for node in own}
            self.nodes += found
            self.code.add(node.value if _is_code(node) else type(node.value) for node in found)
        for node in found:
            while node.path in self._paths:  # A wrapper shares its layer's path, and two keys may read the same.
                node.path += "'"
            self._paths.add(node.path)
            if trace:
                self._traces += trace(node, scope)
                continue
            is_data = may_hold_data and self._is_data(node)
            if node.kind is Kind.ARRAY and is_odd_array(node.value):
                self._traces.append(OddArrayTrace(node, may_be_data=True))
            elif node.kind in (Kind.TENSOR, Kind.ARRAY):
                self._traces.append(hashed := ValuesHash(node, is_sampled=is_data))
                if keeps_constants:
                    self._constants.append(hashed)
            elif traces := opaque_traces(node):
                self._traces += traces
                self._owned.discard(id(node.value))  # It is probably data, so it is packed only if it has changed.
            else:
                self._traces += [LengthCopy(node)] if is_data else shallow_copies(node, scope)

    def count_as_read(self, value: Any) -> None:
        """Save the changes in `value` even if no known code reads it."""
        self._aliased.add(id(value))

    def leave_as_built(self, is_wanted: Callable[[Node], bool]) -> None:
        """Pack the things for which `is_wanted` holds only if they have changed, even where all else is packed."""
        self._owned -= {id(node.value) for node in self.nodes if is_wanted(node)}

    def put_back(self) -> None:
        """Undo the changes to attributes and containers, as a checkpoint says nothing of what was still as built.

        A tool that has been set up meanwhile, such as an open file, stays.
        """
        for copy in self._traces:
            if isinstance(copy, SlotsCopy):
                for name, value in copy.changed().items():
                    if name in copy.entries and kind_of(value) is Kind.ATOM:
                        copy.slots.put(name, copy.entries[name])
            elif isinstance(copy, ItemsCopy) and copy.differs() and not any(map(is_tool, flat_items(copy.node.value))):
                copy.put_back()

    def begin_steps(self, scope: Scope) -> None:
        """Note the attributes that the script has set since, as it may do so at every start, or only at the first.

        Args:
            scope: Where not to go from their values.
        """
        self.first_hook = next_hook()
        self._set_before_steps = {
            (copy.node.path, name): value
            for copy in self._traces
            if isinstance(copy, SlotsCopy)
            for name, value in copy.changed().items()
        }
        for copy in self._traces:
            if isinstance(copy, SlotsCopy | ItemsCopy) and copy.differs():
                self._keep_as_changed(copy)
        if self._set_before_steps:
            self._late = Baseline(self.code, self._seen)
            for (path, name), value in self._set_before_steps.items():
                self._late.add(f"{path}.{name}", value, scope, may_hold_data=True)

    def packer(self, elsewhere: Mapping[str, Any], is_whole: bool = False) -> ChangePacker:
        """Pack all that has changed.

        Args:
            elsewhere: By their names, the things that the run keeps in another way.
            is_whole: Whether to pack also what has not changed.
        """
        ids_elsewhere = set(map(id, elsewhere.values()))
        packer = ChangePacker(self._known(elsewhere), self.code, self.first_hook, self._aliased)
        for copy in self._traces:
            takes_all = is_whole and id(copy.node.value) in self._owned and not _is_code(copy.node)
            if id(copy.node.value) not in ids_elsewhere and (
                takes_all or copy in self._always_changed or copy.differs()
            ):
                packer.add(copy, takes_all)
        for path, name, value in self._unchanged_since_steps():
            if name in packer.changes.get(path, {}).get("set", ()) and value is not ABSENT:
                packer.changes[path].setdefault("before_steps", []).append(name)
                packer.findings.saved.remove(f"{path}.{name}")
            packer.findings.unstorable.pop(f"{path}.{name}", None)
        if self._late:
            # A start that sets such an object again needs the changes in it, and any other start needs all of it.
            late = self._late.packer(self._known(elsewhere))
            packer.findings.saved += late.findings.saved
            packer.findings.unstorable |= late.findings.unstorable
            packer.late = late.packed() if late.changes else None
        return packer

    def constants(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """The values of each small constant that is not among the `changes`, and the hash of each large one."""
        constants = {}
        for hashed in self._constants:
            try:
                values = values_of(hashed.node)
            except Unpackable:
                continue
            if hashed.node.path not in changes:
                is_small = not getattr(values, "is_sparse", False) and values.nbytes <= LARGEST_CONSTANT
                constants[hashed.node.path] = {"hash": hashed.hash, "values": values if is_small else None}
        return constants

    def restore(
        self,
        packed: Mapping[str, Any],
        elsewhere: Mapping[str, Any],
        accelerator: Any,
        made: dict[int, Any] | None = None,
    ) -> ChangeApplier:
        """Make the changes that a checkpoint holds.

        Args:
            packed: From the `packer`.
            elsewhere: By their names, the things that the run keeps in another way.
            accelerator: Where to make what was on one.
            made: For a checkpoint that is restored twice, gets the new objects, so that each is made only once.
        """
        changes = {}
        before_steps = []
        for path, change in packed["changes"].items():
            names = change.get("before_steps", ())
            set_again = [name for name in names if (path, name) in self._set_before_steps]
            before_steps += [(path, name) for name in names if name not in set_again]
            if set_again:
                change = {
                    **change,
                    "set": {name: each for name, each in change["set"].items() if name not in set_again},
                }
            changes[path] = change
        applier = ChangeApplier(packed, self._known(elsewhere), self.code, accelerator, made)
        applier.apply(changes, self.nodes)
        for copy in self._traces:
            if (change := changes.get(copy.node.path)) is None:
                continue
            if "order" in change and isinstance(copy, ItemsCopy) and not copy.rearrange(change["order"]):
                applier.lost.append(copy.node.path)
            self._keep_as_changed(copy, change)
        if self._late and packed.get("late"):
            self._late.restore(packed["late"], self._known(elsewhere), accelerator)

        slots = {node.path: node.slots for node in self.nodes if node.slots}
        for path, name in before_steps:
            if path in slots:
                self._set_before_steps[path, name] = slots[path].entries().get(name, ABSENT)
        return applier

    def restore_constants(self, constants: Mapping[str, Any]) -> tuple[list[str], list[str]]:
        """Of the saved `constants` that this start has built otherwise, return those restored and those too large."""
        restored = []
        too_large = []
        for hashed in self._constants:
            node = hashed.node
            saved = constants.get(node.path)
            if saved is None or saved["hash"] == hashed.hash:
                continue
            values = saved["values"]
            if values is None:
                too_large.append(node.path)
            elif type(values) is type(values_of(node)) and values.shape == node.value.shape:
                assign(node.value, values)
                restored.append(node.path)
        return restored, too_large

    def _keep_as_changed(self, copy: Trace, restored: Mapping[str, Any] | None = None) -> None:
        """Save what differs now, or was `restored`, in every later checkpoint too.

        It may come to equal this baseline again, and yet differ from what the next start has when it is restored.
        """
        if isinstance(copy, SlotsCopy):
            copy.always_changed.update(
                [*restored.get("set", ()), *restored.get("deleted", ())] if restored else copy.changed()
            )
            return
        if restored and restored.keys() <= {"set", "deleted", "before_steps"}:
            return  # Only the attributes of this container have changed.
        self._always_changed.add(copy)
        if isinstance(copy, ItemsCopy) and isinstance(copy.node.value, dict):
            unchanged, deleted = copy.unchanged_and_deleted()
            if restored:
                unchanged = restored.get("unchanged", ())
                deleted = restored.get("dropped", ())
            keys = {key for key in copy.node.value if type(key) is str}
            copy.always_changed |= keys.difference(unchanged).union(deleted)

    def _is_data(self, node: Node) -> bool:
        if node.kind not in _LARGEST_SEARCHED or getattr(node.value, "is_sparse", False):
            return False
        size = len(node.value) if node.kind is Kind.CONTAINER else math.prod(node.value.shape)
        return size > _LARGEST_SEARCHED[node.kind] and self.code.uses(node.name).isdisjoint({Use.FILL, Use.ACCUMULATE})

    def _known(self, elsewhere: Mapping[str, Any]) -> dict[str, Any]:
        return {node.path: node.value for node in self.nodes if node.kind is not Kind.TUPLE} | dict(elsewhere)

    def _unchanged_since_steps(self) -> list[tuple[str, str, Any]]:
        if not self._set_before_steps:
            return []
        slots = {node.path: node.slots for node in self.nodes if node.slots}
        return [
            (path, name, value)
            for (path, name), value in self._set_before_steps.items()
            if slots[path].entries().get(name, ABSENT) is value
        ]


def _is_code(node: Node) -> bool:
    return isinstance(node.value, type | types.FunctionType)
