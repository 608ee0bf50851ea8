"""What has changed in some objects, as plain data; and making the same changes to those that a later start has built.

Each change is a dict under the path of its thing:

    {"set": {name: value}, "deleted": [name]}     attributes or variables
    {"items": [value]}                            all that a container holds
    {"unchanged": [key], "dropped": [key]}        beside a dict's items, so that the script's other entries stay
    {"order": array}                              a long list that was only shuffled: where each item was at first
    {"values": tensor}                            a tensor or an array that was written in place
    {"table": parts}                              a table of pandas
    {"bytes": array}                              a bytearray, or an array of Python's
    {"contents": contents}                        an array of objects or records, or one that is mapped from a file
    {"state": state}                              a generator
"""

import contextlib
from collections.abc import Container, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Any

import torch

from resumable.objects import byte_buffers, generators, odd_arrays, tables
from resumable.objects.blanks import Classes
from resumable.objects.copies import ABSENT, ItemsCopy, SlotsCopy, Trace, assign, flat_items, has_new_hooks, refill
from resumable.objects.kinds import TORCH_OBJECTS, Kind, kind_of
from resumable.objects.known_code import KnownCode, Use
from resumable.objects.packing import Gone, Packer, Unpackable, Unpacker
from resumable.objects.tensor_packing import plain_tensor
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
        aliased: The ids of the things that have several names, so that one name does not tell whether they are read.
    """

    def __init__(
        self, known: Mapping[str, Any], code: KnownCode, first_hook: int, aliased: Container[int] = ()
    ) -> None:
        self.findings = Findings()
        self.changes: dict[str, dict[str, Any]] = {}
        self.late: dict[str, Any] | None = None  # For `Baseline`: the same again, for objects that were added later.
        self._packer = Packer(known, Classes(code))
        self._code = code
        self._first_hook = first_hook
        self._aliased = aliased
        # Of the last `_attempt`.
        self._has_failed = False
        self._bytes_before = 0

    def add(self, copy: Trace, is_whole: bool = False) -> None:
        """Pack the present state of the thing in `copy`. Of attributes only the changed ones, unless it `is_whole`."""
        node = copy.node
        change: dict[str, Any] = {}
        if isinstance(copy, SlotsCopy):
            change = self._slot_changes(copy, is_whole)
        elif isinstance(copy, ItemsCopy) and not is_whole and (order := copy.new_order()) is not None:
            with self._attempt(node.path, node.name):
                change = {"order": order}
        elif node.kind is Kind.CONTAINER:
            with self._attempt(node.path, node.name):
                change = {"items": [self._packer.pack(item) for item in flat_items(node.value)]}
                if id(node.value) not in self._aliased:
                    self._check_size(node.name)
            if isinstance(copy, ItemsCopy) and isinstance(node.value, dict) and not is_whole:
                change["unchanged"], change["dropped"] = copy.unchanged_and_deleted()
        elif isinstance(copy, tables.TableHash):
            with self._attempt(node.path, node.name, is_needed=True):
                if not (parts := tables.take_apart(node.value)):
                    raise Unpackable(node.value)
                change = {"table": parts}
        elif isinstance(copy, byte_buffers.BufferHash):
            with self._attempt(node.path, node.name, is_needed=True):
                change = {"bytes": byte_buffers.bytes_in(node.value)}
        elif isinstance(copy, odd_arrays.OddArrayTrace):
            with self._attempt(node.path, node.name, is_needed=True):
                change = {"contents": odd_arrays.contents_of(node.value, self._packer.pack)}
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

    @property
    def is_empty(self) -> bool:
        """Whether nothing has changed."""
        return not (self.changes or self.late)

    def packed(self) -> dict[str, Any]:
        """All that `ChangeApplier` needs."""
        return {"changes": self.changes, "late": self.late, **self._packer.tables()}

    def _slot_changes(self, copy: SlotsCopy, is_whole: bool) -> dict[str, Any]:
        changed = copy.changed()
        entries = copy.slots.entries() | changed if is_whole else changed
        deleted = []
        packed = {}
        tools: set[str] = set()
        flags: set[str] = set()
        # The flags come last, when it is known what else had to be left out.
        for name in sorted(entries, key=lambda name: entries[name] is True):
            value = entries[name]
            before = copy.entries.get(name)
            if value is ABSENT:
                if kind_of(before) is not Kind.OPAQUE:  # Such as a hook's handle, which its owner will look for.
                    deleted.append(name)
            elif value is True and self._marks_setup(copy.node, name, tools):
                flags.add(name)
            else:
                is_needed = callable(before) or (self._code.may_pack_tools and isinstance(value, TORCH_OBJECTS))
                with self._attempt(f"{copy.node.path}.{name}", name, is_needed):
                    candidate = self._packer.pack(value)
                    self._check_size(name)
                    packed[name] = candidate
                if self._has_failed and is_tool(value):
                    tools.add(name)
        self._has_failed = False
        self._check_tools(copy.node, tools, saved=packed.keys(), flags=flags)
        in_order = {name: packed[name] for name in entries if name in packed}
        return {"set": in_order, "deleted": deleted} if packed or deleted else {}

    def _marks_setup(self, node: Node, flag: str, tools: set[str]) -> bool:
        """Whether a flag says that something was set up which no checkpoint holds, and so must be set up again."""
        if tools and not tools.isdisjoint(self._code.names_beside(flag)):
            return True
        if not has_new_hooks(node.value, self._first_hook):
            return False
        return any("hook" in name.lower() for name in (flag, *self._code.names_beside(flag)))

    def _check_tools(self, node: Node, tools: set[str], saved: Set[str], flags: set[str]) -> None:
        """A tool that is made when a counter is 0 would be missing at a resume, as the counter is restored."""
        for name in sorted(tools):
            uses = self._code.uses(name)
            beside = self._code.names_beside(name)
            is_made_again = Use.TEST in uses or not flags.isdisjoint(beside) or saved.isdisjoint(beside)
            is_used = not uses <= {Use.ASSIGN, Use.ASSIGN_IF}
            if is_used and Use.ASSIGN_IF in uses and not is_made_again:
                self.findings.unstorable[f"{node.path}.{name}"] = (
                    f"tool that a resume would not make again (make it under `if {name} is None`)"
                )

    @contextlib.contextmanager
    def _attempt(self, path: str, name: str, is_needed: bool = False) -> Iterator[None]:
        """A value that holds a tool is taken to be made again, unless it `is_needed`."""
        self._has_failed = True
        self._bytes_before = self._packer.tensor_bytes
        try:
            with self._packer.all_or_nothing():
                yield
        except _Unread:
            pass
        except (Unpackable, RecursionError) as error:
            is_made_again = isinstance(error, Unpackable) and is_tool(error.value) and not is_needed
            if not (is_made_again or self._code.is_only_written(name)):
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
        made: As for `Unpacker`.

    Attributes:
        lost: The paths of the changes that could not be made, as the script has changed.
    """

    def __init__(
        self,
        packed: Mapping[str, Any],
        known: Mapping[str, Any],
        code: KnownCode,
        accelerator: torch.device,
        made: dict[int, Any] | None = None,
    ) -> None:
        self.lost: list[str] = []
        self._unpacker = Unpacker(packed, known, Classes(code), accelerator, made)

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
            items = [self._unpacker.unpack(item) for item in change["items"]]
            refill(node.value, _with_scripts_entries(node.value, items, change) if "unchanged" in change else items)
        if "contents" in change:
            odd_arrays.fill(node.value, change["contents"], self._unpacker.unpack)
        if "table" in change:
            tables.fill(node.value, change["table"])
        if "bytes" in change:
            byte_buffers.fill(node.value, change["bytes"])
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
        values = plain_tensor(values)
    if not is_storable(values):
        raise Unpackable(node.value)
    return values


def _with_scripts_entries(present: dict[Any, Any], items: list[Any], change: Mapping[str, Any]) -> list[Any]:
    """A dict may hold options beside its counters. Those that training has not changed are as the script gives them."""
    entries = dict(zip(items[::2], items[1::2], strict=True))
    unchanged = set(change["unchanged"])
    changed = (entries.keys() - unchanged) | set(change["dropped"])
    entries |= {key: value for key, value in dict.items(present) if type(key) is str and key not in changed}
    return flat_items(entries)


def _fits(node: Node, change: Mapping[str, Any]) -> bool:
    if "values" in change:
        if isinstance(change["values"], torch.Tensor):
            return node.kind is Kind.TENSOR
        return node.kind is Kind.ARRAY and node.value.shape == change["values"].shape
    if "contents" in change:
        return odd_arrays.is_odd_array(node.value) and node.value.size == change["contents"]["size"]
    if "table" in change:
        return tables.is_table(node.value)
    if "bytes" in change:
        return byte_buffers.is_byte_buffer(node.value)
    if "state" in change:
        return node.kind is Kind.GENERATOR
    if "unchanged" in change:
        return isinstance(node.value, dict)
    return node.kind is Kind.CONTAINER if "items" in change or "order" in change else node.slots is not None


def is_tool(value: Any) -> bool:
    """Whether `value` is code, a file, a stream or a client, which code that makes it on first use will make again."""
    return kind_of(value) in (*_CODE, Kind.OPAQUE) or (callable(value) and hasattr(value, "_orig_mod"))


def _obstacle(error: Exception) -> str:
    return str(error) if isinstance(error, Unpackable) else "chain of objects that is too long"
