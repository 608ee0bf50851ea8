"""Any value as plain data, and back, with everything that was one object still being one.

An atom stays as it is. All else becomes a list whose first item says what it is:

    ["known", name]               something that the script builds at every start
    ["id", name]                  the `id()` of such a thing, as a dict's key
    ["new", number]               something that training has made, described once in the table "objects"
    ["tuple", class, items]
    ["enum", class, member]
    ["value", type, arguments]    a date, a range or the like
    ["type", name]                a built-in type, as the factory of a defaultdict
"""

import contextlib
import datetime
import decimal
import enum
import fractions
import uuid
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from resumable.objects import function_packing, generators, tables
from resumable.objects.blanks import LOADING, Classes, make_blank, name_of
from resumable.objects.copies import assign, flat_items, refill
from resumable.objects.kinds import Kind, kind_of
from resumable.objects.ownership import package_of
from resumable.objects.slots import Attributes, ModuleAttributes
from resumable.objects.tensor_packing import pack_tensors, plain_tensor, unpack_tensor
from resumable.storage.bundle.state_tree import is_storable

_BUILT_IN_TYPES = {cls.__name__: cls for cls in (int, float, bool, str, list, dict, set, tuple)}
# By a type's name: the type, how to get a value's arguments, and how to make it from them.
_VALUES: dict[str, tuple[type, Callable[[Any], list[Any]], Callable[..., Any]]] = {
    "datetime": (datetime.datetime, lambda value: [value.isoformat()], datetime.datetime.fromisoformat),
    "date": (datetime.date, lambda value: [value.isoformat()], datetime.date.fromisoformat),
    "timedelta": (datetime.timedelta, lambda span: [span.days, span.seconds, span.microseconds], datetime.timedelta),
    "Decimal": (decimal.Decimal, lambda value: [str(value)], decimal.Decimal),
    "Fraction": (fractions.Fraction, lambda value: [value.numerator, value.denominator], fractions.Fraction),
    "UUID": (uuid.UUID, lambda value: [value.hex], uuid.UUID),
    "range": (range, lambda value: [value.start, value.stop, value.step], range),
    "slice": (slice, lambda value: [value.start, value.stop, value.step], slice),
    "numpy dtype": (np.dtype, lambda value: [value.str], np.dtype),
}


class Unpackable(Exception):
    """Something could only be pickled.

    Args:
        value: That thing.
    """

    def __init__(self, value: Any) -> None:
        super().__init__(type(value).__qualname__)
        self.value = value


class Gone(Exception):
    """A checkpoint names something that the script no longer builds, or a class that it no longer has."""


class Packer:
    """Packs values. Tensors are not copied, so they must be before training goes on.

    Args:
        known: By their names, the things that the script builds at every start.
        classes: Those whose objects can be made again.

    Attributes:
        tensor_bytes: The size of all the tensors and arrays so far.
    """

    def __init__(self, known: Mapping[str, Any], classes: Classes) -> None:
        self.tensor_bytes = 0
        self._known = known
        self._names = {id(value): name for name, value in known.items()}
        self._classes = classes
        self._objects: list[dict[str, Any]] = []
        self._numbers: dict[int, tuple[int, Any]] = {}  # The value is kept, so that no other can take its id.
        self._tensors: list[torch.Tensor] = []

    def pack(self, value: Any) -> Any:
        """Turn a `value` into plain data, which refers to `tables`.

        Raises:
            Unpackable: It is or holds something that cannot be stored.
        """
        kind = kind_of(value)
        if kind is Kind.ATOM:
            return ["id", self._names[value]] if type(value) is int and value in self._names else value
        if kind is Kind.TUPLE:
            return ["tuple", self._class_name(value, tuple.__new__), [self.pack(item) for item in value]]
        if id(value) in self._names:
            return ["known", self._names[id(value)]]
        if isinstance(value, enum.Enum) and value.name in type(value).__members__:
            return ["enum", self._class_name(value), value.name]
        if kind is Kind.CLASS and value in _BUILT_IN_TYPES.values():
            return ["type", value.__name__]
        for name, (cls, arguments_of, _) in _VALUES.items():
            if isinstance(value, cls):
                return ["value", name, [self.pack(argument) for argument in arguments_of(value)]]
        if id(value) not in self._numbers:
            description: dict[str, Any] = {}
            self._numbers[id(value)] = (len(self._objects), value)  # First, as it may contain itself.
            self._objects.append(description)
            description |= self._describe(value, kind)
        number, _ = self._numbers[id(value)]
        return ["new", number]

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Forget all that is packed in the `with` block if it raises an error."""
        objects = len(self._objects)
        tensors = len(self._tensors)
        tensor_bytes = self.tensor_bytes
        try:
            yield
        except Exception:
            while len(self._numbers) > objects:
                self._numbers.popitem()
            del self._objects[objects:]
            del self._tensors[tensors:]
            self.tensor_bytes = tensor_bytes
            raise

    def tables(self) -> dict[str, Any]:
        """All that the packed values refer to."""
        blocks, layouts = pack_tensors(self._tensors, self._known)
        return {"objects": self._objects, "layouts": layouts, "blocks": blocks}

    def _describe(self, value: Any, kind: Kind) -> dict[str, Any]:
        if kind is Kind.TENSOR:
            return self._describe_tensor(value)
        if kind is Kind.ARRAY and is_storable(value):
            self.tensor_bytes += value.nbytes
            return {"array": value, "is_transposed": value.flags.f_contiguous and not value.flags.c_contiguous}
        if kind is Kind.GENERATOR and (recipe := generators.recipe_of(value)):
            return {"generator": recipe, "state": generators.state_of(value)}
        may_pack_tools = self._classes.code.may_pack_tools
        if may_pack_tools and (parts := function_packing.take_apart(value, self._classes.code)):
            return {"function": parts[0], "values": [self.pack(each) for each in parts[1]]}
        if may_pack_tools and tables.is_table(value) and (table := tables.take_apart(value)):
            return {"table": table}
        is_loading = may_pack_tools and isinstance(value, LOADING) and package_of(type(value)) == "torch"
        if kind not in (Kind.OBJECT, Kind.CONTAINER) and not is_loading:
            raise Unpackable(value)

        description: dict[str, Any]
        if isinstance(value, torch.Tensor):
            form = [list(value.shape), list(value.stride()), value.dtype, value.is_cpu]
            description = {"class": self._class_name(value), "wrapper": form}
        else:
            description = {"class": self._class_name(value, make_blank)}
        if kind is Kind.CONTAINER:
            description["items"] = [self.pack(item) for item in flat_items(value)]
        if isinstance(value, deque):
            description["maxlen"] = value.maxlen
        if isinstance(value, defaultdict):
            description["factory"] = self.pack(value.default_factory)
        if isinstance(value, nn.Module):
            if value._forward_hooks or value._forward_pre_hooks:
                raise Unpackable(value)
            description["buffers"] = {name: name not in value._non_persistent_buffers_set for name in value._buffers}
        return description | {"attributes": self._attributes(value)}

    def _describe_tensor(self, tensor: torch.Tensor) -> dict[str, Any]:
        plain = plain_tensor(tensor)
        if not is_storable(plain):
            raise Unpackable(tensor)
        self._tensors.append(plain)
        self.tensor_bytes += plain.numel() * plain.element_size()
        return {
            "tensor": len(self._tensors) - 1,
            "class": self._class_name(tensor),
            "requires_grad": tensor.requires_grad and tensor.is_leaf,
            "attributes": self._attributes(tensor),
        }

    def _attributes(self, value: Any) -> dict[str, Any]:
        entries = _slots_of(value).entries()
        # torch.compile marks the tensors that it has seen, and a scheduler wraps `step` only to warn of mistakes.
        return {
            name: self.pack(each)
            for name, each in entries.items()
            if not name.startswith("_dynamo") and not (name == "step" and hasattr(each, "_wrapped_by_lr_sched"))
        }

    def _class_name(self, value: Any, make: Callable[[Any], Any] | None = None) -> str:
        cls = type(value)
        if not self._classes.allows(cls):
            raise Unpackable(value)
        if make and cls is not frozenset:
            try:
                make(cls)
            except TypeError:
                raise Unpackable(value) from None
        return name_of(cls)


class Unpacker:
    """Makes the values that a `Packer` has packed.

    Args:
        tables: From `Packer.tables`, in memory of their own.
        known: By their names, the things that this start's script has built.
        classes: Those whose objects may be made.
        accelerator: Where to make what was on one.
        made: By number, what an earlier unpacker has made of the same tables. It is filled again, and added to.
    """

    def __init__(
        self,
        tables: Mapping[str, Any],
        known: Mapping[str, Any],
        classes: Classes,
        accelerator: torch.device,
        made: dict[int, Any] | None = None,
    ) -> None:
        self._made_before = {} if made is None else made
        self._tables = tables
        self._known = known
        self._classes = classes
        self._accelerator = accelerator
        self._made: dict[int, Any] = {}

    def unpack(self, packed: Any) -> Any:
        """Make the value that was `packed`.

        Raises:
            Gone: It needs something that this start does not have.
        """
        if type(packed) is not list:
            return packed
        tag, name, *rest = packed
        if tag == "new":
            return self._made[name] if name in self._made else self._make(name)
        if tag in ("known", "id"):
            if name not in self._known:
                raise Gone(name)
            return self._known[name] if tag == "known" else id(self._known[name])
        if tag == "type":
            return _BUILT_IN_TYPES[name]
        if tag == "enum":
            return self._class(name).__members__[rest[0]]
        items = [self.unpack(item) for item in rest[0]]
        if tag == "value":
            _, _, make = _VALUES[name]
            return make(*items)
        cls = self._class(name)
        return frozenset(items) if cls is frozenset else tuple.__new__(cls, items)

    def _make(self, number: int) -> Any:
        description = self._tables["objects"][number]
        value = self._make_empty(description)
        if number in self._made_before:
            value = _refreshed(self._made_before[number], value)
        self._made[number] = self._made_before[number] = value
        try:
            if "items" in description:
                refill(value, [self.unpack(item) for item in description["items"]])
            if "factory" in description:
                value.default_factory = self.unpack(description["factory"])
            for name, is_persistent in description.get("buffers", {}).items():
                nn.Module.register_buffer(value, name, None, persistent=is_persistent)
            for name, packed in description.get("attributes", {}).items():
                _slots_of(value).put(name, self.unpack(packed))
        except Gone:
            del self._made[number]
            raise
        return value

    def _make_empty(self, description: Mapping[str, Any]) -> Any:
        if "array" in description:
            return description["array"].copy(order="F" if description["is_transposed"] else "C")
        if "table" in description:
            return tables.put_together(description["table"])
        if "function" in description:
            values = [self.unpack(each) for each in description["values"]]
            if function := function_packing.put_together(description["function"], values, self._classes.code):
                return function
            raise Gone(description["function"])
        if "generator" in description:
            return generators.make(description["generator"], description["state"], self._accelerator)
        cls = self._class(description["class"])
        if "wrapper" in description:
            shape, strides, dtype, is_on_host = description["wrapper"]
            device = torch.device("cpu") if is_on_host else self._accelerator
            return torch.Tensor._make_wrapper_subclass(cls, shape, strides=strides, dtype=dtype, device=device)
        if "tensor" in description:
            layout = self._tables["layouts"][description["tensor"]]
            if "owner" in layout and layout["owner"] not in self._known:
                raise Gone(layout["owner"])
            tensor = unpack_tensor(layout, self._tables["blocks"], self._known)
            if cls is torch.Tensor:
                return tensor.requires_grad_(description["requires_grad"])
            return torch.Tensor._make_subclass(cls, tensor, description["requires_grad"])
        blank = make_blank(cls)
        if "maxlen" in description:
            deque.__init__(blank, (), description["maxlen"])
        return blank

    def _class(self, name: str) -> Any:
        cls = self._classes.find(name)
        if cls is None:
            raise Gone(f"the class {name.partition(':')[2]}")
        return cls


def _refreshed(old: Any, new: Any) -> Any:
    """The `old` object, which others refer to by now, with the values that the `new` one was made with."""
    kind = kind_of(old)
    if kind in (Kind.TENSOR, Kind.ARRAY):
        assign(old, new)
    elif kind is Kind.GENERATOR:
        generators.set_state(old, generators.state_of(new))
    elif tables.is_table(old):
        old._update_inplace(new)
    return old


def _slots_of(value: Any) -> Attributes:
    return ModuleAttributes(value, is_prepared=False) if isinstance(value, nn.Module) else Attributes(value)
