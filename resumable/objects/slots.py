"""Named places that hold values: an object's attributes, a class's, or the variables that a function uses.

They are read and written directly, so that none of the owner's own code runs.
"""

import builtins
import contextlib
import functools
import types
from collections.abc import Container, Iterator
from typing import Any

from torch import nn

from resumable.objects.control_flow import names_in
from resumable.objects.known_code import Use, uses_in
from resumable.objects.ownership import is_users, package_of
from resumable.objects.watch import Watch

# What torch keeps in every module and optimizer for itself, such as hooks.
_TORCHS_OWN = frozenset(vars(nn.Module())) - {"training"} | {
    "_opt_called",
    "_zero_grad_profile_name",
    "_dynamo_static_input_type",
}
# What ZeRO stage 3 keeps in each module, and changes during a pass.
_DEEPSPEEDS_OWN = {
    "_external_params",
    "_original_parameters",
    "applied_pre_backward_ref_cnt",
    "pre_bwd_fn",
    "post_bwd_fn",
}
_DEEPSPEEDS_OWN |= {"ds_grads_remaining", "ds_recompute_parameters"}
_LEFT_OUT = _TORCHS_OWN | _DEEPSPEEDS_OWN
_CODE = (types.ModuleType, type, types.FunctionType, types.BuiltinFunctionType)


class Attributes:
    """The attributes of an object, whether it has a `__dict__` or `__slots__`.

    Args:
        owner: The object.
    """

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self._dict = getattr(owner, "__dict__", {})
        self._apart_from: Container[str] = ()
        cls: type = type(owner)
        self._descriptors = _slot_descriptors(cls)

    def entries(self) -> dict[str, Any]:
        """The values by name."""
        entries = {name: value for name, value in self._dict.items() if name not in _LEFT_OUT}
        for name, descriptor in self._descriptors.items():
            with contextlib.suppress(AttributeError):  # It is empty.
                entries[name] = descriptor.__get__(self.owner)
        return entries

    def followed(self) -> dict[str, Any]:
        """All that a walk goes on to."""
        return self.entries()

    @property
    def can_change(self) -> bool:
        """Whether the entries are worth looking at again."""
        return True

    def add_to(self, watch: Watch, apart_from: Container[str] = ()) -> None:
        """Let a `watch` notice a new entry, and a change to any `apart_from` some names."""
        self._apart_from = apart_from
        if self._descriptors:
            watch.add_items(self)
            return
        watch.add_entries(
            self._dict, [name for name in self.entries() if name in self._dict and name not in apart_from]
        )
        watch.add_length(self._dict)

    def __iter__(self) -> Iterator[Any]:
        return iter([value for name, value in self.entries().items() if name not in self._apart_from])

    def put(self, name: str, value: Any) -> None:
        """Set the entry `name` to `value`."""
        if name in self._descriptors:
            self._descriptors[name].__set__(self.owner, value)
        else:
            self._dict[name] = value

    def remove(self, name: str) -> None:
        """Delete the entry `name`, if there is one."""
        if name in self._descriptors:
            with contextlib.suppress(AttributeError):
                self._descriptors[name].__delete__(self.owner)
        else:
            self._dict.pop(name, None)


class ModuleAttributes(Attributes):
    """The attributes of a module, with its submodules.

    Args:
        owner: The module.
        is_prepared: Whether the run keeps its parameters, buffers and mode already. Otherwise they are entries too.
    """

    def __init__(self, owner: nn.Module, is_prepared: bool) -> None:
        super().__init__(owner)
        self.is_prepared = is_prepared
        self._tables: list[Any] = [owner._modules]
        if not is_prepared:
            self._tables += [owner._parameters, owner._buffers]

    def entries(self) -> dict[str, Any]:
        """The values by name."""
        entries = super().entries()
        for table in self._tables:
            entries.update(table)
        if self.is_prepared:
            entries.pop("training", None)
        return entries

    def followed(self) -> dict[str, Any]:
        """The entries, and the script's hooks, which may be objects with state."""
        return self.entries() | forward_hooks(self.owner)

    def add_to(self, watch: Watch, apart_from: Container[str] = ()) -> None:
        """Let a `watch` notice a new entry or tensor, and a change to any entry `apart_from` some names."""
        super().add_to(watch, apart_from)
        for table in self._tables:
            watch.add_entries(table, [name for name in table if name not in apart_from])
        for table in self.owner._modules, self.owner._parameters, self.owner._buffers:
            watch.add_length(table)

    def put(self, name: str, value: Any) -> None:
        """Set the entry `name` to `value`, in the table where torch looks for it."""
        module = self.owner
        table = next((table for table in self._tables if name in table), None)
        if isinstance(value, nn.Module) and (table is not None or self._dict.get(name) is None):
            table = module._modules
        elif isinstance(value, nn.Parameter) and not self.is_prepared and self._dict.get(name) is None:
            table = module._parameters
        if table is not None:
            self._dict.pop(name, None)
            table[name] = value
        elif name not in module._parameters and name not in module._buffers:
            super().put(name, value)

    def remove(self, name: str) -> None:
        """Delete the entry `name`, if there is one."""
        super().remove(name)
        for table in self._tables:
            table.pop(name, None)


class ClassAttributes(Attributes):
    """The data in a class, such as a counter that its objects share.

    Args:
        owner: The class.
    """

    def entries(self) -> dict[str, Any]:
        """The values by name."""
        return {name: value for name, value in self._dict.items() if _is_class_data(name, value)}

    def followed(self) -> dict[str, Any]:
        """The entries and the base classes, and the methods of a class of the user's."""
        members = self._dict.items() if is_users(self.owner) else ()
        methods = {name: function_in(value) for name, value in members}
        bases = {base.__name__: base for base in self.owner.__bases__}
        return bases | {name: method for name, method in methods.items() if method} | self.entries()

    @property
    def can_change(self) -> bool:
        """Whether the class has any data."""
        return bool(self.entries())

    def put(self, name: str, value: Any) -> None:
        """Set the entry `name` to `value`."""
        type.__setattr__(self.owner, name, value)

    def remove(self, name: str) -> None:
        """Delete the entry `name`, if there is one."""
        if name in self._dict:
            type.__delattr__(self.owner, name)


class Variables(Attributes):
    """A function's closure and its own attributes. For the user's functions, also the globals that it uses.

    Args:
        owner: The function.
    """

    def __init__(self, owner: types.FunctionType) -> None:
        super().__init__(owner)
        code = owner.__code__
        self._cells = dict(zip(code.co_freevars, owner.__closure__ or (), strict=True))
        self._globals = _globals_used_by(owner) if is_users(owner) else {}
        self._globals |= {f"function.{name}": vars(owner) for name in vars(owner) if not name.startswith("__")}
        if owner.__name__ in self._globals:  # It may give itself an attribute at its first call.
            assigned = (
                name for name in code.co_names if Use.ASSIGN in uses_in(code, name) and name not in self._globals
            )
            self._globals |= {f"function.{name}": vars(owner) for name in assigned}
        # A name that stands for code stays what it is, unless this function assigns it.
        present = self._read([*self._cells, *self._globals])
        self._names = [
            name
            for name in [*self._cells, *self._globals]
            if not isinstance(present.get(name), _CODE) or Use.ASSIGN in uses_in(code, name)
        ]

    def entries(self) -> dict[str, Any]:
        """The values by name."""
        return self._read(self._names)

    def followed(self) -> dict[str, Any]:
        """The entries, the code that the function names, and its defaults."""
        function = self.owner
        defaults = {f"default{number}": value for number, value in enumerate(function.__defaults__ or ())}
        return defaults | (function.__kwdefaults__ or {}) | self._read([*self._cells, *self._globals])

    @property
    def can_change(self) -> bool:
        """Whether the function has any variables."""
        return bool(self._names)

    def add_to(self, watch: Watch, apart_from: Container[str] = ()) -> None:
        """Let a `watch` notice a change to any variable `apart_from` some names."""
        self._apart_from = apart_from
        names = [name for name in self._names if name not in apart_from]
        # A watch reads a table quickest by itself. A closure has none, and a variable without a value is in none yet.
        if self._cells.keys().isdisjoint(names) and len(self._read(names)) == len(names):
            for name in names:
                watch.add_entries(self._globals[name], [name.rpartition(".")[2]])
        else:
            watch.add_items(self)

    def is_output(self, name: str) -> bool:
        """Whether the function only adds to the variable `name`, as to a list of losses, and never looks at it."""
        return _is_output(self.owner.__code__, name.rpartition(".")[2])

    def put(self, name: str, value: Any) -> None:
        """Set the variable `name` to `value`."""
        if name in self._cells:
            self._cells[name].cell_contents = value
        elif name in self._globals:
            self._globals[name][name.rpartition(".")[2]] = value

    def remove(self, name: str) -> None:
        """Delete the variable `name`, if it has a value."""
        if name in self._cells:
            del self._cells[name].cell_contents
        elif name in self._globals:
            self._globals[name].pop(name.rpartition(".")[2], None)

    def _read(self, names: list[str]) -> dict[str, Any]:
        values = {}
        for name in names:
            try:
                cell = self._cells.get(name)
                values[name] = cell.cell_contents if cell else self._globals[name][name.rpartition(".")[2]]
            except (KeyError, ValueError):  # It has no value yet.
                continue
        return values


def forward_hooks(module: nn.Module) -> dict[str, Any]:
    """The forward hooks that the script has given to a `module`, as "hook0", "hook1" and so on."""
    hooks = filter(is_scripts_hook, [*module._forward_pre_hooks.values(), *module._forward_hooks.values()])
    return {f"hook{number}": hook for number, hook in enumerate(hooks)}


def is_scripts_hook(hook: Any) -> bool:
    """Whether a `hook` is neither torch's own nor an engine's."""
    function = getattr(hook, "func", getattr(hook, "hook", hook))  # torch wraps some hooks in a class of its own.
    return package_of(function) not in ("torch", "deepspeed", "resumable")


def function_in(member: Any) -> types.FunctionType | None:
    """The function behind a class's `member`, which may be a property or a static method. None if it is no code."""
    if isinstance(member, staticmethod | classmethod):
        member = member.__func__
    elif isinstance(member, property):
        member = member.fget
    return member if isinstance(member, types.FunctionType) else None


@functools.lru_cache(4096)
def _is_output(code: types.CodeType, name: str) -> bool:
    uses = uses_in(code, name)
    return bool(uses) and Use.READ not in uses


def _is_class_data(name: str, value: Any) -> bool:
    return not (name.startswith(("__", "_abc_")) or hasattr(type(value), "__get__") or isinstance(value, type))


def _globals_used_by(function: types.FunctionType) -> dict[str, dict[str, Any]]:
    """For each global, the namespace that holds it. One in another of the user's modules is named `module.name`."""
    namespace = function.__globals__
    global_names, attribute_names = names_in(function.__code__)
    used: dict[str, dict[str, Any]] = {}
    for name in global_names:
        value = namespace.get(name)
        if isinstance(value, types.ModuleType) and is_users(value):
            used |= {f"{name}.{inner}": vars(value) for inner in attribute_names if inner in vars(value)}
        elif name in namespace or not hasattr(builtins, name):
            used[name] = namespace
    return used


@functools.lru_cache(1024)
def _slot_descriptors(cls: type) -> dict[str, Any]:
    descriptors: dict[str, Any] = {}
    for base in cls.__mro__:
        if "__slots__" in vars(base):
            members = vars(base).items()
            descriptors |= {name: each for name, each in members if isinstance(each, types.MemberDescriptorType)}
    return descriptors
