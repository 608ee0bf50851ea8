"""One thing as it was at some moment: enough of it to see whether it has changed, and mostly to put it back."""

import itertools
import math
from collections import OrderedDict, deque
from collections.abc import Container, Iterable
from typing import Any, Protocol

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import nn
from torch.utils.hooks import RemovableHandle

from resumable.objects import generators
from resumable.objects.byte_buffers import BufferHash, is_byte_buffer
from resumable.objects.kinds import Kind
from resumable.objects.slots import ModuleAttributes, is_scripts_hook
from resumable.objects.tables import TableHash, is_table
from resumable.objects.tensor_packing import plain_tensor
from resumable.objects.walk import Node, Scope
from resumable.objects.watch import are_identical
from resumable.samplers import derive_key
from resumable.storage.bundle.content_hash import content_hashes
from resumable.storage.bundle.state_tree import digest, is_storable

ABSENT: Any = object()
LARGEST_HASHED = 1 << 22  # With more values, a tensor or an array is probably data, and its hash may be sampled.
_SAMPLED_VALUES = 1 << 14
_LONG_LIST = 1000


class Trace(Protocol):
    """Enough of a thing to see whether it has changed."""

    node: Node

    def differs(self) -> bool:
        """Whether the thing has changed since."""


class Copy(Trace, Protocol):
    """Enough of a thing to put it back."""

    def put_back(self) -> None:
        """Make the thing as it was."""


class SlotsCopy:
    """Which values an object's attributes, or a function's variables, had.

    Args:
        node: The object or the function.
        scope: Has the names that the user has left out.

    Attributes:
        always_changed: The names that count as changed also while they have their old values.
    """

    def __init__(self, node: Node, scope: Scope) -> None:
        assert node.slots
        self.node = node
        self.slots = node.slots
        self.entries = self.slots.entries()
        self.always_changed: set[str] = set()
        self._scope = scope
        self._module = node.value if isinstance(self.slots, ModuleAttributes) and self.slots.is_prepared else None
        if self._module is not None:
            self._structure = _structure_of(self._module)
            self._buffer_names = set(self._module._buffers)

    def changed(self) -> dict[str, Any]:
        """The present value of each name that has another now. That is `ABSENT` for one that was deleted."""
        present = self.slots.entries()
        changed = {}
        for name in self.entries | present | dict.fromkeys(sorted(self.always_changed)):
            before = self.entries.get(name, ABSENT)
            value = present.get(name, ABSENT)
            is_unchanged = value is before and name not in self.always_changed
            if is_unchanged or self._scope.leaves_out(f"{self.node.path}.{name}"):
                continue
            if self._module is None or not (_has_tensors(before) or _has_tensors(value)):
                changed[name] = value
        return changed

    def differs(self) -> bool:
        """Whether any name has another value."""
        return bool(self.changed())

    def has_other_structure(self) -> bool:
        """Whether it is a prepared module that has other parameters now, or other layers with tensors."""
        if self._module is None:
            return False
        present = self.slots.entries()
        replaced = [name for name in self.entries | present if self.entries.get(name) is not present.get(name)]
        has_other_layers = any(_has_tensors(each.get(name)) for name in replaced for each in (self.entries, present))
        return has_other_layers or _structure_of(self._module) != self._structure

    def put_back(self, sparing: Container[str] = (), first_hook: int | None = None) -> None:
        """Give each name its old value.

        Args:
            sparing: The names to leave as they are.
            first_hook: From `next_hook`, when the copy was last known to be up to date.
        """
        if self._module is not None:
            if _structure_of(self._module) != self._structure:
                return  # It was pruned, or a lazy layer has got its shape. Its attributes belong to that.
            for name in self._module._buffers.keys() - self._buffer_names:
                del self._module._buffers[name]
        for name, value in self.changed().items():
            # The hooks stay, so a flag that says that they are there must stay too.
            marks_hooks = value is True and first_hook is not None and has_new_hooks(self.node.value, first_hook)
            if name in sparing or marks_hooks:
                continue
            if name in self.entries:
                self.slots.put(name, self.entries[name])
            else:
                self.slots.remove(name)


class ItemsCopy:
    """Which items a dict, list, deque or set had.

    Args:
        node: The container.

    Attributes:
        always_changed: A dict's keys that count as changed also while they have their old values.
    """

    def __init__(self, node: Node) -> None:
        self.node = node
        self.always_changed: set[str] = set()
        self._items = flat_items(node.value)

    def differs(self) -> bool:
        """Whether it has other items, or another order."""
        return not are_identical(flat_items(self.node.value), self._items)

    def unchanged_and_deleted(self) -> tuple[list[Any], list[Any]]:
        """Of a dict's keys that are strings, those that have their old values and those that are gone."""
        present = self.node.value
        if not isinstance(present, dict):
            return [], []
        before = {
            key: value for key, value in zip(self._items[::2], self._items[1::2], strict=True) if type(key) is str
        }
        unchanged = [key for key, value in before.items() if dict.get(present, key, ABSENT) is value]
        deleted = [key for key in [*before, *sorted(self.always_changed)] if key not in present]
        return [key for key in unchanged if key not in self.always_changed], deleted

    def new_order(self) -> NDArray[np.int64] | None:
        """For a long list that has only been shuffled, where each item was. Otherwise None."""
        present = self.node.value
        if type(present) is not list or len(present) != len(self._items) or len(present) < _LONG_LIST:
            return None
        before = np.fromiter(map(id, self._items), np.int64)
        now = np.fromiter(map(id, present), np.int64)
        sorted_before = np.argsort(before, kind="stable")
        sorted_now = np.argsort(now, kind="stable")
        if not np.array_equal(before[sorted_before], now[sorted_now]):
            return None
        order = np.empty_like(sorted_now)
        order[sorted_now] = sorted_before
        return order

    def rearrange(self, order: NDArray[np.int64]) -> bool:
        """Give a list its old items in an `order` from `new_order`. Returns False if it has another length now."""
        if len(order) != len(self._items):
            return False
        refill(self.node.value, map(self._items.__getitem__, order.tolist()))
        return True

    def put_back(self) -> None:
        """Give it its old items."""
        if self.differs():
            refill(self.node.value, self._items)


class GeneratorCopy:
    """The state that a generator had.

    Args:
        node: The generator.
    """

    def __init__(self, node: Node) -> None:
        self.node = node
        self._state = generators.state_of(node.value)

    def differs(self) -> bool:
        """Whether it has been drawn from."""
        return digest(generators.state_of(self.node.value)) != digest(self._state)

    def put_back(self) -> None:
        """Give it its old state."""
        generators.set_state(self.node.value, self._state)

    def branch(self, number: int) -> None:
        """Give it a stream that depends on its old state and on a `number`."""
        generators.seed(self.node.value, derive_key(digest(self._state), number))


class ValuesCopy:
    """The values that a tensor or an array had.

    Args:
        node: The tensor or the array.

    Attributes:
        values: The copy.
    """

    def __init__(self, node: Node) -> None:
        self.node = node
        self._version = version_of(node.value)
        self.values = node.value.detach().clone() if node.kind is Kind.TENSOR else node.value.copy()

    def take_again(self) -> None:
        """Copy a tensor's present values, into the same memory if they fit."""
        assign(self.values, self.node.value.detach())
        self._version = version_of(self.node.value)

    @property
    def is_written_to(self) -> bool:
        """Whether torch has counted a write since. It does not count one through `.data` or NumPy."""
        return version_of(self.node.value) != self._version

    def differs(self) -> bool:
        """Whether it has other values."""
        return self.is_written_to or digest(_plain(self.node.value)) != digest(_plain(self.values))

    def put_back(self) -> None:
        """Give it its old values."""
        is_expanded = self.node.kind is Kind.TENSOR and not self.node.value.is_sparse and 0 in self.node.value.stride()
        if self.is_written_to or not is_expanded:
            assign(self.node.value, self.values)
        self._version = version_of(self.node.value)


class ValuesHash:
    """A hash of the values that a tensor or an array had. It takes no memory, and so cannot put them back.

    Args:
        node: The tensor or the array.
        is_sampled: Whether to hash only some of the values, as it is large and probably data.
    """

    def __init__(self, node: Node, is_sampled: bool = False) -> None:
        self.node = node
        self._is_sampled = is_sampled
        self._version = version_of(node.value)
        self.hash = self._present_hash()

    def differs(self) -> bool:
        """Whether it has other values."""
        return version_of(self.node.value) != self._version or self._present_hash() != self.hash

    def _present_hash(self) -> str:
        values = self.node.value
        if self._is_sampled:
            stride = max(1, math.prod(values.shape) // _SAMPLED_VALUES) | 1  # Odd, or it might stay in one column.
            values = values.flat[::stride] if self.node.kind is Kind.ARRAY else values.reshape(-1)[::stride]
        return _hash(values)


class LengthCopy:
    """The length that a container had, which is very long and probably data.

    Args:
        node: The container.
    """

    def __init__(self, node: Node) -> None:
        self.node = node
        self._length = len(node.value)

    def differs(self) -> bool:
        """Whether it has another length."""
        return len(self.node.value) != self._length


def shallow_copies(node: Node, scope: Scope) -> list[Copy]:
    """Copy all of `node` but the values of a tensor or an array. `scope` has the names that are left out."""
    copies: list[Copy] = []
    if node.slots and node.slots.can_change:
        copies.append(SlotsCopy(node, scope))
    if node.kind is Kind.CONTAINER:
        copies.append(ItemsCopy(node))
    if node.kind is Kind.GENERATOR:
        copies.append(GeneratorCopy(node))
    return copies


def is_opaque_state(value: Any) -> bool:
    """Whether `value` is one of the few things that a walk does not look into, but that a checkpoint holds."""
    return is_table(value) or is_byte_buffer(value)


def opaque_traces(node: Node) -> list[Trace]:
    """A trace of a `node` that is such a thing."""
    if is_table(node.value):
        return [TableHash(node)]
    return [BufferHash(node)] if is_byte_buffer(node.value) else []


def flat_items(container: Any) -> list[Any]:
    """The items of a `container`. For a dict, each key and then its value."""
    if isinstance(container, dict):
        return list(itertools.chain.from_iterable(_base_of(container).items(container)))
    return list(container)


def refill(container: Any, items: Iterable[Any]) -> None:
    """Replace all that `container` holds by `items`, which are as `flat_items` gives them."""
    base = _base_of(container)
    base.clear(container)
    if isinstance(container, dict):
        keys_and_values = iter(items)
        for key in keys_and_values:
            base.__setitem__(container, key, next(keys_and_values))
    elif base is set:
        set.update(container, items)
    else:
        base.extend(container, items)


def assign(target: Any, values: Any) -> None:
    """Give a tensor or an array, the `target`, other `values` in place, so that all who refer to it see them.

    A tensor stays on its device, and may take another shape or dtype.
    """
    if isinstance(target, np.ndarray):
        if target.flags.writeable:
            target[...] = values
        return
    with torch.inference_mode(target.is_inference()):
        has_same_form = target.shape == values.shape and target.dtype == values.dtype
        if has_same_form and target.layout == torch.strided and 0 not in target.stride():  # Not expanded.
            target.data.copy_(values)  # Through `.data`, so that it does not count as a write of the script's.
        else:
            target.data = values.to(target.device, copy=True)


def version_of(value: Any) -> int | None:
    """How many writes to `value` torch has counted, or None if it does not count them."""
    return value._version if isinstance(value, torch.Tensor) and not value.is_inference() else None


def next_hook() -> int:
    """The number that torch will give to the next hook."""
    return RemovableHandle.next_id


def has_new_hooks(owner: Any, first_hook: int) -> bool:
    """Whether `owner` is a module in which the script has registered a hook whose number is `first_hook` or more."""
    return isinstance(owner, nn.Module) and any(number >= first_hook for number in scripts_hooks(owner))


def scripts_hooks(owner: nn.Module) -> list[int]:
    """The numbers of the hooks that the script has registered in a module, the `owner`."""
    tables: list[Any] = [parameter._backward_hooks or {} for parameter in owner.parameters()]
    for module in owner.modules():
        tables += [module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks]
    return [number for table in tables for number, hook in table.items() if is_scripts_hook(hook)]


def _base_of(container: Any) -> Any:
    """The built-in class whose methods run none of a subclass's code."""
    return next(base for base in (OrderedDict, dict, list, deque, set) if isinstance(container, base))


def _structure_of(module: nn.Module) -> tuple[type, list[str]]:
    return type(module), list(module._parameters)


def _has_tensors(value: Any) -> bool:
    """A layer with tensors is part of a model's structure, and no attribute."""
    return isinstance(value, nn.Module) and any(True for _ in itertools.chain(value.parameters(), value.buffers()))


def _plain(value: Any) -> Any:
    plain = plain_tensor(value) if isinstance(value, torch.Tensor) else value
    return plain if is_storable(plain) else None


def _hash(value: Any) -> str:
    plain = _plain(value)
    if isinstance(plain, np.ndarray) and plain.flags.c_contiguous:
        return xxhash.xxh3_128_hexdigest(plain.reshape(-1).view(np.uint8).data)  # Without a copy.
    if isinstance(plain, torch.Tensor) and not plain.is_cpu and not plain.is_sparse:
        return content_hashes([{"": plain}])[0]
    return digest(plain)
