"""What has changed in some objects, as plain data; and making the same changes to those that a later start has built.

Each change is a dict under the path of its thing:

    {"set": {name: value}, "deleted": [name]}     attributes or variables
    {"items": [value]}                            all that a container holds
    {"values": tensor}                            a tensor or an array that was written in place
    {"state": state}                              a generator
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from resumable.objects import generators
from resumable.objects.blanks import Classes
from resumable.objects.copies import ABSENT, Copy, ItemsCopy, SlotsCopy, assign, flat_items, has_new_hooks, refill
from resumable.objects.kinds import Kind, kind_of
from resumable.objects.known_code import KnownCode
from resumable.objects.packing import Gone, Packer, Unpackable, Unpacker
from resumable.objects.walk import Node
from resumable.storage.bundle.state_tree import is_storable

# New tensors of this size are left out if no code reads them. Smaller ones cost too little to take any risk for.
UNREAD_BYTES = 16 << 10
_CODE = (Kind.FUNCTION, Kind.BOUND, Kind.CLASS)


@dataclass
class Findings:
    """What `ChangePacker` has met, by path.

    Args:
        saved: What it has packed.
        unstorable: What looks like state and cannot be stored, with the name of the class that stands in the way.
    """

    saved: list[str] = field(default_factory=list)
    unstorable: dict[str, str] = field(default_factory=dict)


class _Unread(Exception):
    """A large value that nothing depends on."""


class ChangePacker:
    """Packs the changes in things of which there are copies.

    Args:
        known: By their names, the things that the script builds at every start.
        code: That which may use the things.
        first_hook: From `next_hook`, before training could register any.
    """

    def __init__(self, known: Mapping[str, Any], code: KnownCode, first_hook: int) -> None:
        self.findings = Findings()
        self.changes: dict[str, dict[str, Any]] = {}
        self._packer = Packer(known, Classes(code.packages))
        self._code = code
        self._first_hook = first_hook
        # Of the last `_attempt`.
        self._has_failed = False
        self._bytes_before = 0

    def add(self, copy: Copy, is_whole: bool = False) -> None:
        """Pack the present state of the thing in `copy`. Of attributes only the changed ones, unless it `is_whole`."""
        node = copy.node
        change: dict[str, Any] = {}
        if isinstance(copy, SlotsCopy):
            change = self._slot_changes(copy, is_whole)
        elif isinstance(copy, ItemsCopy):
            with self._attempt(node.path, node.name):
                change = {"items": [self._packer.pack(item) for item in flat_items(node.value)]}
                self._check_size(node.name)
        elif node.kind is Kind.GENERATOR:
            with self._attempt(node.path, node.name):
                change = {"state": generators.state_of(node.value)}
        else:
            with self._attempt(node.path, node.name):
                change = {"values": values_of(node)}
        if change and not self._has_failed:
            self.changes.setdefault(node.path, {}).update(change)

    def pack_value(self, path: str, value: Any) -> Any:
        """Pack a `value` that is state for sure, and give ABSENT if it cannot be. `path` names it for the user."""
        try:
            with self._packer.all_or_nothing():
                return self._packer.pack(value)
        except (Unpackable, RecursionError) as error:
            self.findings.unstorable[path] = _obstacle(error)
            return ABSENT

    def packed(self) -> dict[str, Any]:
        """All that `ChangeApplier` needs."""
        return {"changes": self.changes, **self._packer.tables()}

    def _slot_changes(self, copy: SlotsCopy, is_whole: bool) -> dict[str, Any]:
        changed = copy.changed()
        entries = copy.slots.entries() | changed if is_whole else changed
        deleted = []
        packed = {}
        made_by_script: set[str] = set()
        # The flags come last, when it is known what else had to be left out.
        for name in sorted(entries, key=lambda name: entries[name] is True):
            value = entries[name]
            before = copy.entries.get(name)
            if value is ABSENT:
                if kind_of(before) is not Kind.OPAQUE:  # Such as a hook's handle, which its owner will look for.
                    deleted.append(name)
            elif not (value is True and self._marks_setup(copy.node, name, made_by_script)):
                with self._attempt(f"{copy.node.path}.{name}", name, replaces_code=callable(before)):
                    candidate = self._packer.pack(value)
                    self._check_size(name)
                    packed[name] = candidate
                if self._has_failed:
                    made_by_script.add(name)
        self._has_failed = False
        in_order = {name: packed[name] for name in entries if name in packed}
        return {"set": in_order, "deleted": deleted} if packed or deleted else {}

    def _marks_setup(self, node: Node, flag: str, made_by_script: set[str]) -> bool:
        """Whether a flag says that something was set up which no checkpoint holds, and so must be set up again."""
        if made_by_script and not made_by_script.isdisjoint(self._code.names_beside(flag)):
            return True
        if not has_new_hooks(node.value, self._first_hook):
            return False
        return any("hook" in name.lower() for name in (flag, *self._code.names_beside(flag)))

    @contextlib.contextmanager
    def _attempt(self, path: str, name: str, replaces_code: bool = False) -> Iterator[None]:
        self._has_failed = True
        self._bytes_before = self._packer.tensor_bytes
        try:
            with self._packer.all_or_nothing():
                yield
        except _Unread:
            pass
        except (Unpackable, RecursionError) as error:
            is_tool = isinstance(error, Unpackable) and _is_tool(error.value) and not replaces_code
            if not (is_tool or self._code.is_only_written(name)):
                self.findings.unstorable[path] = _obstacle(error)
        else:
            self._has_failed = False
            self.findings.saved.append(path)

    def _check_size(self, name: str) -> None:
        if self._packer.tensor_bytes - self._bytes_before > UNREAD_BYTES and self._code.is_only_written(name):
            raise _Unread


class ChangeApplier:
    """Makes packed changes, in place.

    Args:
        packed: From `ChangePacker.packed`, in memory of its own.
        known: By their names, the things that this start's script has built.
        code: That which may use the things.
        accelerator: Where to make what was on one.

    Attributes:
        lost: The paths of the changes that could not be made, as the script has changed.
    """

    def __init__(
        self, packed: Mapping[str, Any], known: Mapping[str, Any], code: KnownCode, accelerator: torch.device
    ) -> None:
        self.lost: list[str] = []
        self._unpacker = Unpacker(packed, known, Classes(code.packages), accelerator)

    def apply(self, changes: Mapping[str, Mapping[str, Any]], nodes: Iterable[Node]) -> None:
        """Make the `changes`, each to the one of the `nodes` that has its path."""
        by_path = {node.path: node for node in nodes}
        for path, change in changes.items():
            try:
                self._apply_to(by_path.get(path), change)
            except Gone:
                self.lost.append(path)

    def unpack_value(self, path: str, packed: Any) -> Any:
        """Make a value that was `packed`, and give ABSENT if it cannot be. `path` names it for the user."""
        try:
            return self._unpacker.unpack(packed)
        except Gone:
            self.lost.append(path)
            return ABSENT

    def _apply_to(self, node: Node | None, change: Mapping[str, Any]) -> None:
        if node is None or not _fits(node, change):
            raise Gone
        if node.slots and "set" in change:
            for name in change["deleted"]:
                node.slots.remove(name)
            for name, packed in change["set"].items():
                if (value := self.unpack_value(f"{node.path}.{name}", packed)) is not ABSENT:
                    node.slots.put(name, value)
        if "items" in change:
            refill(node.value, [self._unpacker.unpack(item) for item in change["items"]])
        if "state" in change:
            generators.set_state(node.value, change["state"])
        if "values" in change:
            assign(node.value, change["values"])


def values_of(node: Node) -> Any:
    """The tensor or the array of `node`, as a checkpoint takes it.

    Raises:
        Unpackable: None can hold it.
    """
    values = node.value
    if isinstance(values, torch.Tensor):
        values = values.detach().as_subclass(torch.Tensor) if values.layout == torch.strided else values.detach()
    if not is_storable(values):
        raise Unpackable(node.value)
    return values


def _fits(node: Node, change: Mapping[str, Any]) -> bool:
    if "values" in change:
        if isinstance(change["values"], torch.Tensor):
            return node.kind is Kind.TENSOR
        return node.kind is Kind.ARRAY and node.value.shape == change["values"].shape
    if "state" in change:
        return node.kind is Kind.GENERATOR
    return node.kind is Kind.CONTAINER if "items" in change else node.slots is not None


def _is_tool(value: Any) -> bool:
    """Code, a file, a stream or a client, which code that makes it on first use will make again."""
    return kind_of(value) in (*_CODE, Kind.OPAQUE) or (callable(value) and hasattr(value, "_orig_mod"))


def _obstacle(error: Exception) -> str:
    return str(error) if isinstance(error, Unpackable) else "chain of objects that is too long"
