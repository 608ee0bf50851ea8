"""The variables of running code, to read and to set."""

import ctypes
import inspect
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from resumable.objects.control_flow import names_in
from resumable.objects.ownership import is_users

# From this version on, `f_locals` writes through to a function's variables (PEP 667).
_WRITES_THROUGH = sys.version_info >= (3, 13)


class Variable(NamedTuple):
    """One variable, and the value that it had when it was read.

    Args:
        name: As in the code.
        value: What it held.
        frame: The running code that uses it.
        namespace: For a global, the dict that holds it. None for a function's own variable.
    """

    name: str
    value: Any
    frame: types.FrameType
    namespace: dict[str, Any] | None

    @property
    def is_argument(self) -> bool:
        """Whether a caller has given it."""
        code = self.frame.f_code
        arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        return self.namespace is None and self.name in arguments


def read_variables(frames: Iterable[types.FrameType]) -> dict[str, Variable]:
    """Read the variables that the code in some `frames` names, by keys that are the same in every process."""
    variables = {}
    for frame in frames:
        for name, value in _locals_of(frame).items():
            variables[key_of_local(frame, name)] = Variable(name, value, frame, None)
        for namespace, names in _namespaces_of(frame):
            for name in names:
                if name in namespace and not name.startswith("__"):
                    variables[key_of_global(namespace, name)] = Variable(name, namespace[name], frame, namespace)
    return variables


class VariableReader:
    """Reads the same variables as `read_variables` again and again, several times as quickly.

    Args:
        frames: The running code.
        is_wanted: Chooses among the variables, which it gets without their values.

    Attributes:
        variables: By key, those that are wanted, without their values.
    """

    def __init__(self, frames: Iterable[types.FrameType], is_wanted: Callable[[Variable], bool]) -> None:
        self.variables: dict[str, Variable] = {}
        for frame in frames:
            code = frame.f_code
            for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars) if is_function(frame) else ():
                self.variables[key_of_local(frame, name)] = Variable(name, None, frame, None)
            for namespace, names in _namespaces_of(frame):
                for name in filter(lambda name: not name.startswith("__"), names):
                    self.variables[key_of_global(namespace, name)] = Variable(name, None, frame, namespace)
        self.variables = {key: variable for key, variable in self.variables.items() if is_wanted(variable)}
        self._functions = {each.frame for each in self.variables.values() if each.namespace is None}
        self._places = [(key, each.name, each.frame, each.namespace) for key, each in self.variables.items()]

    def values(self) -> dict[str, Any]:
        """By key, the value of each that has one now."""
        locals_by_frame = {frame: _locals_of(frame) for frame in self._functions}
        values = {}
        for key, name, frame, namespace in self._places:
            table = locals_by_frame[frame] if namespace is None else namespace
            if name in table:
                values[key] = table[name]
        return values


def set_variable(frames: Iterable[types.FrameType], key: str, value: Any) -> None:
    """Give a `value` to the variable with this `key`, if the code in one of the `frames` has it."""
    name = name_in(key)
    for frame in frames:
        if is_function(frame) and key == key_of_local(frame, name):
            set_local(frame, name, value)
            return
        for namespace, _ in _namespaces_of(frame):
            if key == key_of_global(namespace, name):
                namespace[name] = value
                return


def set_local(frame: types.FrameType, name: str, value: Any) -> None:
    """Give a `value` to the variable `name` of the function that runs in `frame`."""
    variables = frame.f_locals
    variables[name] = value
    if not _WRITES_THROUGH:
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        variables.clear()


def raise_in(frame: types.FrameType, error: BaseException) -> None:
    """Make the code in `frame` raise an `error` at its next line. A `__del__` cannot raise one itself."""

    def trace(frame: types.FrameType, event: str, argument: Any) -> None:
        raise error  # This also ends the tracing.

    frame.f_trace = trace
    sys.settrace(lambda frame, event, argument: None)


def key_of_local(frame: types.FrameType, name: str) -> str:
    """The key of the variable `name` of the function in `frame`."""
    return f"{frame.f_code.co_qualname}():{name}"


def key_of_global(namespace: dict[str, Any], name: str) -> str:
    """The key of the global `name` in a module's `namespace`."""
    module = namespace.get("__name__")
    return f"{'__main__' if module == '__mp_main__' else module}:{name}"  # multiprocessing renames the script.


def name_in(key: str) -> str:
    """The name of the variable with this `key`."""
    return key.rpartition(":")[2]


def is_function(frame: types.FrameType) -> bool:
    """Whether `frame` runs a function, and not a module or a notebook's cell."""
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def is_generator(frame: types.FrameType) -> bool:
    """Whether `frame` runs a generator."""
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)


def _locals_of(frame: types.FrameType) -> dict[str, Any]:
    if not is_function(frame):
        return {}
    variables = frame.f_locals
    copy = dict(variables)
    if not _WRITES_THROUGH:
        variables.clear()  # Otherwise the frame would keep these values alive after the function has dropped them.
    return copy


def _namespaces_of(frame: types.FrameType) -> list[tuple[dict[str, Any], list[str]]]:
    """The frame's own module, and the user's modules that it names, each with the names that it may use there."""
    global_names, all_names = names_in(frame.f_code)
    own = global_names if is_function(frame) else all_names
    named = (frame.f_globals.get(name) for name in own)
    modules = [each for each in named if type(each) is types.ModuleType and is_users(each)]
    return [(frame.f_globals, own), *((vars(module), all_names) for module in modules)]
