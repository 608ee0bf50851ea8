"""Which parts of an object, a class or a function in a config are settings.

All of the user's own objects count. Of a library's, only those parts count that are the same on every machine.
"""

import contextlib
import functools
import os
import re
import sys
from argparse import Namespace
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, is_dataclass
from itertools import islice
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import torch
import xxhash

from resumable.distributed.source_code import is_users_file
from resumable.storage.credential_names import names_credential
from resumable.storage.credential_values import contains_random_text
from resumable.storage.plain_values import plain_value

MOST_ITEMS = 100  # Of one object or container.

_MODULE_INTERNALS = set(vars(torch.nn.Module())) - {"_modules"}
_MASK = re.compile(r"\*\*\*|\b(redacted|hidden|masked)\b(?!=)", re.IGNORECASE)
_LARGEST_WRAPPER = 3  # Attributes.


@dataclass(frozen=True)
class Description:
    """Text that was made here and not found in an object, so that it may be stored as it is."""

    text: str


def members(value: Any) -> Mapping[Any, Any] | None:
    """The entries of a value that `plain_value` turns into a dict, or None for any other.

    Args:
        value: Anything.
    """
    if isinstance(value, Namespace):
        return vars(value)
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in fields(value)}
    return value if isinstance(value, Mapping) else None


def kind_of(value: Any) -> str:
    """The name of a function or a class, or that of an object's class.

    Args:
        value: Anything.
    """
    if isinstance(value, functools.partial):
        return f"partial with ({' | '.join(sorted(value.keywords))})"
    with contextlib.suppress(Exception):  # A __getattr__ may raise anything, or answer to any name.
        if callable(value) and isinstance(name := value.__qualname__, str):
            return name
    return type(value).__qualname__


def attributes(value: Any) -> Mapping[str, Any]:
    """What tells an object from another of its kind, by name.

    Args:
        value: An object, a class or a function, for which `members` gives None.
    """
    if isinstance(value, functools.partial):
        return {"function": value.func, "args": value.args, **value.keywords}
    if isinstance(value, MethodType):
        return {"self": value.__self__, "function": value.__func__}
    if isinstance(value, FunctionType):
        return _of_function(value)
    if isinstance(value, type):
        return _class_attributes(value) | _own_attributes(value) if _is_users(value) else {}
    if _is_users(type(value)):
        return _of_users_object(value)
    return _of_library_object(value)


def masked_attributes(value: Any, found: Mapping[Any, Any]) -> Collection[Any]:
    """The names that an object keeps out of its repr on purpose, as it would a credential.

    Args:
        value: Anything.
        found: Its `members` or `attributes`.
    """
    kind = type(value)
    if names_credential(kind.__name__) or _prints_as_mask(value, found):
        return found.keys()
    declared = {field.name: field for field in getattr(kind, "__attrs_attrs__", ())}
    declared |= getattr(kind, "__dataclass_fields__", {})
    declared |= getattr(kind, "model_fields", {})  # Pydantic's.
    return {name for name, field in declared.items() if getattr(field, "repr", True) is False}


def long_hash(value: Any) -> str:
    """A hash that stands for a value which is too large to store.

    Args:
        value: Plain values, or lists of them.
    """
    return xxhash.xxh3_64_hexdigest(ascii(value).encode())


def _prints_as_mask(value: Any, found: Mapping[Any, Any]) -> bool:
    # Only a small wrapper is asked, as the repr of a large object may take long.
    if not _is_users(type(value)) or len(found) > _LARGEST_WRAPPER:
        return False
    if not all(isinstance(item, str | int | None) for item in found.values()):
        return False
    try:
        return bool(_MASK.search(repr(value)))
    except Exception:
        return False


def _of_users_object(value: Any) -> dict[str, Any]:
    found = _slots(value) | _own_attributes(value)
    for name, item in _class_attributes(type(value)).items():
        found.setdefault(name, item)
    return found


def _of_library_object(value: Any) -> Mapping[str, Any]:
    kind = type(value)
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if isinstance(value, re.Pattern):
        return {"pattern": value.pattern, "flags": value.flags}
    if kind.__module__.startswith("scipy.stats") and hasattr(value, "dist"):  # Such as scipy.stats.beta(a, b).
        return {"name": value.dist.name, "args": value.args, "kwds": value.kwds}
    if isinstance(value, torch.distributions.Distribution):
        return {name: getattr(value, name) for name in value.arg_constraints}
    if callable(getattr(kind, "items", None)) and not isinstance(value, torch.nn.Module):  # A config library's.
        return dict(islice(value.items(), MOST_ITEMS))
    # It is a transform or a loss if it can be called. Others, such as a log writer, are no settings.
    if not callable(value) and not kind.__module__.startswith("scipy.stats"):
        return {}
    return {name: item for name, item in _own_attributes(value).items() if _is_argument(name, item)}


def _own_attributes(value: Any) -> dict[str, Any]:
    try:
        found = {name: item for name, item in vars(value).items() if not name.startswith("__")}
    except TypeError:  # It has only slots.
        return {}
    if isinstance(value, torch.nn.Module):
        # Pruning and spectral_norm keep a weight as a plain attribute, beside the parameter that it is made from.
        weights = {name.removesuffix("_orig") for name, _ in value.named_parameters(recurse=False)}
        found = {name: item for name, item in found.items() if name not in _MODULE_INTERNALS and name not in weights}
        found |= _class_weights(value)
    return found


def _class_weights(module: torch.nn.Module) -> dict[str, Any]:
    """The buffers of a loss that weigh its classes. Other buffers may start at random, as a queue of negatives does."""
    buffers = vars(module)["_buffers"]  # Unlike named_buffers(), it has those that are None too.
    if type(module).__module__ == torch.nn.CrossEntropyLoss.__module__:
        return dict(buffers)
    if not any(re.search("Loss|Criterion", base.__name__) for base in type(module).__mro__):
        return {}
    return {name: buffer for name, buffer in buffers.items() if buffer is None or buffer.ndim <= 1}


def _slots(value: Any) -> dict[str, Any]:
    found = {}
    for base in _users_bases(type(value)):
        for name, slot in vars(base).items():
            if isinstance(slot, MemberDescriptorType):
                found[name] = getattr(value, name, None)
    return found


def _class_attributes(kind: type) -> dict[str, Any]:
    """The public values of a class and its bases. Methods and properties are code, which may be edited."""
    found = {}
    for base in _users_bases(kind):
        for name, item in vars(base).items():
            if not name.startswith("_") and not hasattr(type(item), "__get__"):
                found[name] = item
    return found


def _users_bases(kind: type) -> list[type]:
    """The class comes last, so that what it defines replaces what it inherits."""
    return [base for base in reversed(kind.__mro__) if _is_users(base)]


def _of_function(function: FunctionType) -> dict[str, Any]:
    code = function.__code__
    if not is_users_file(code.co_filename):
        return {}
    # Each Python compiles otherwise, so the code is compared only under the same one.
    python = f"python_{sys.version_info.major}_{sys.version_info.minor}"
    found: dict[str, Any] = {f"code_in_{python}": Description(long_hash(_essence(code, function.__doc__)))}
    defaults = function.__defaults__ or ()
    with_default = code.co_varnames[code.co_argcount - len(defaults) :]
    found |= dict(zip(with_default, defaults, strict=False))
    found |= function.__kwdefaults__ or {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The script gives it a value later.
            found[name] = cell.cell_contents
    return found


def _essence(code: CodeType, docstring: str | None) -> list[Any]:
    """What a function does, without its comments, its place in the file, or a credential that is written in it."""
    constants = []
    for constant in code.co_consts:
        if constant is docstring or (isinstance(constant, str) and contains_random_text(constant)):
            continue
        constants.append(_essence(constant, None) if isinstance(constant, CodeType) else plain_value(constant))
    return [code.co_code, code.co_names, constants]


def _is_users(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return is_users_file(file) if file else kind.__module__ == "__main__"


def _is_argument(name: str, value: Any) -> bool:
    """Of a library's object. Private attributes and paths, such as a cache's, differ between machines."""
    is_path = isinstance(value, os.PathLike) or (isinstance(value, str) and os.sep in value)
    return name == "_modules" or not (name.startswith("_") or is_path or isinstance(value, Mapping))
