"""A hash of all that a function's results depend on, so that what it has computed can be kept on disk."""

import pickle
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import xxhash

from resumable.objects.ownership import is_users, package_of


def function_key(function: Callable[..., Any]) -> str | None:
    """Hash a function's code, defaults, closure and globals, and those of all the user's code that it refers to.

    A library's code counts by its name and version, and any other object by what pickle makes of it.

    Args:
        function: Anything that can be called.

    Returns:
        None if the function holds something that cannot be looked into, such as an open connection.
    """
    checksum = xxhash.xxh3_128()
    try:
        _Describer(types.SimpleNamespace(write=checksum.update)).dump(function)
    except Exception:
        return None
    return checksum.hexdigest()


class _Describer(pickle.Pickler):
    """Nothing loads what this writes. So code is written out, where pickle would only name it."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, protocol=4)
        self._described: dict[int, Any] = {}

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, set | frozenset):  # Their order differs between processes.
            return sorted(value, key=repr)
        if isinstance(value, torch.Tensor):  # Its pickle has an address in it.
            return [str(value.dtype), list(value.shape), value.detach().cpu().flatten().view(torch.uint8).numpy()]
        if isinstance(value, types.CodeType):
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, property):
            return [value.fget]
        is_cached_function = hasattr(type(value), "cache_info") and hasattr(value, "__wrapped__")
        if is_cached_function:
            return [value.__wrapped__]
        if isinstance(value, types.FunctionType | type | types.ModuleType):
            return self._describe_code(value)
        return None

    def _describe_code(self, code: Any) -> list[Any]:
        name = getattr(code, "__qualname__", code.__name__)
        if id(code) in self._described:
            return [name]
        self._described[id(code)] = code
        if isinstance(code, types.ModuleType):
            return [name, Path(str(code.__file__)).read_bytes() if _is_users_module(code) else _version_of(code)]
        if isinstance(code, type):
            return [name, code.__bases__, _members(code)] if is_users(code) else [name, _version_of(code)]
        closure = [cell.cell_contents for cell in code.__closure__ or ()]
        if not is_users(code):
            return [name, _version_of(code), closure]
        return [code.__code__, code.__defaults__, code.__kwdefaults__, closure, _globals_used(code, closure)]


def _globals_used(function: types.FunctionType, closure: list[Any]) -> list[Any]:
    """With what it may take from the user's modules, as in `config.HOP`."""
    names = sorted(_names_in(function.__code__))
    used = [function.__globals__[name] for name in names if name in function.__globals__]
    modules = [value for value in used + closure if _is_users_module(value)]
    return used + [vars(module)[name] for module in modules for name in names if name in vars(module)]


def _names_in(code: types.CodeType) -> set[str]:
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return set(code.co_names).union(*inner)


def _members(cls: type) -> dict[str, Any]:
    descriptors = types.GetSetDescriptorType | types.MemberDescriptorType
    return {
        name: member
        for name, member in vars(cls).items()
        if not isinstance(member, descriptors) and (callable(member) or not name.startswith(("__", "_abc_")))
    }


def _is_users_module(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and is_users(value) and bool(getattr(value, "__file__", None))


def _version_of(code: Any) -> str:
    package = package_of(code)
    return f"{package} {getattr(sys.modules.get(package), '__version__', '')}"
