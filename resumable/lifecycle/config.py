"""A script's config as settings: what each key holds, and which keys are free to change at a resume."""

import enum
import functools
import math
import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from itertools import islice
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash

from resumable.distributed.source_code import is_users_file
from resumable.errors import ResumableError
from resumable.lifecycle.settings import INSIDE
from resumable.storage.plain_values import Settings, flatten, plain_value
from resumable.storage.secrets import HIDDEN, Redactor

# The names of keys that say how the script was launched, or that by the promise change nothing.
_LAUNCHER_KEYS = {"may_change", "local_rank"}
_OPTION_KEYS = {"resume", "engine", "workers", "num_workers", "save_every", "log_every", "time_limit", "timeout"}

_SIMPLE = (type(None), bool, int, float, str, enum.Enum, os.PathLike, np.generic, torch.dtype)
# An object in a config may hold a whole data set, so it is only followed this far.
_DEEPEST = 8
_MOST_ITEMS = 100
_MOST_SETTINGS = 1000
_MODULE_INTERNALS = set(vars(torch.nn.Module())) - {"_modules"}


class Config:
    """The `config=` of a run.

    Args:
        config: A dict, namespace or dataclass, or None.
        run: The run's folder, which is free to move.
        redactor: Hides the secrets.
    """

    def __init__(self, config: Any, run: Path, redactor: Redactor) -> None:
        values = plain_value({} if config is None else config)
        if not isinstance(values, dict):
            raise ResumableError(
                f"config is a dict, such as vars(args), or a dataclass; not a {type(config).__name__}.",
                kind="bad_config",
            )
        self.settings = flatten("config", redactor.value(values))
        self.settings |= redactor.value(inside_objects("config", config))
        self._here = os.path.realpath(str(run))

    def free_keys(self, options: Mapping[str, list[Any]] | None = None) -> set[str]:
        """The keys that may differ at a resume.

        A nested key such as `env.timeout` may mean anything, so it is free only if the run gets its value as the
        option of that name.

        Args:
            options: By an option's name, the values that the run was given for it. None if they are not known yet.
        """
        return {key for key, value in self.settings.items() if self._is_free(key, value, options)}

    def _is_free(self, key: str, value: Any, options: Mapping[str, list[Any]] | None) -> bool:
        owner, _, name = key.rpartition(".")
        if name in _LAUNCHER_KEYS or value == HIDDEN:
            return True
        if key == "config.config":  # The file that the other keys came from.
            return True
        if name in _OPTION_KEYS and (owner == "config" or options is None or value in options[name]):
            return True
        return isinstance(value, str) and "\0" not in value and os.path.realpath(value) == self._here


def inside_objects(key: str, value: Any) -> Settings:
    """Settings for what the objects and functions in a config hold, of which `plain` shows only the names.

    The strength of `config["noise"]` becomes `config.noise().strength`.
    """
    if isinstance(value, _SIMPLE):
        return {}
    if (members := _members(value)) is not None:
        found = (inside_objects(f"{key}.{name}" if key else str(name), item) for name, item in members.items())
        return {name: leaf for settings in found for name, leaf in settings.items()}
    return dict(islice(_look_inside(key + INSIDE, value, depth=0, is_shown=True), _MOST_SETTINGS))


def _look_inside(key: str, value: Any, depth: int, is_shown: bool) -> Iterator[tuple[str, Any]]:
    """`is_shown` says that `plain` has recorded this value as far as it can."""
    if isinstance(value, _SIMPLE):
        if not is_shown:
            yield key, plain_value(value)
        return
    if depth > _DEEPEST or isinstance(value, ModuleType):
        return
    if isinstance(value, torch.Tensor | np.ndarray):
        if not is_shown:
            yield key, _describe_array(value)
        return
    if isinstance(value, list | tuple | set | frozenset) and all(isinstance(item, _SIMPLE) for item in value):
        if not is_shown:
            yield key, plain_value(value) if len(value) <= _MOST_ITEMS else _hash(plain_value(value))
        return
    members = dict(enumerate(value)) if isinstance(value, list | tuple) else _members(value)
    if not is_shown:
        kind = getattr(value, "__qualname__", type(value).__qualname__)
        yield key, kind if members is None else f"{kind} of {len(members)}"
    if members is None:
        members = _attributes(value)
        is_shown = False
    for name, item in islice(members.items(), _MOST_ITEMS):
        yield from _look_inside(f"{key}.{name}", item, depth + 1, is_shown)


def _members(value: Any) -> Mapping[Any, Any] | None:
    """Of what `plain` turns into a dict."""
    if isinstance(value, Namespace):
        return vars(value)
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return value if isinstance(value, Mapping) else None


def _attributes(value: Any) -> Mapping[str, Any]:
    """What tells an object from another of its kind."""
    if isinstance(value, functools.partial):
        return {"function": value.func, "args": value.args, **value.keywords}
    if isinstance(value, MethodType):
        return {"self": value.__self__, "function": value.__func__}
    if isinstance(value, FunctionType):
        return _of_function(value)
    kind = value if isinstance(value, type) else type(value)
    if hasattr(kind, "items") and kind is not value and not isinstance(value, torch.nn.Module):  # A config library's.
        return dict(islice(value.items(), _MOST_ITEMS))
    attributes = {name: item for name, item in getattr(value, "__dict__", {}).items() if not name.startswith("__")}
    if isinstance(value, torch.nn.Module):
        attributes = {name: item for name, item in attributes.items() if name not in _MODULE_INTERNALS}
    if _is_users(kind):
        slots = getattr(kind, "__slots__", ()) if kind is not value else ()
        return {name: getattr(value, name, None) for name in slots} | attributes
    # A library's object is a transform or a loss if it can be called. Others, such as a log writer, are no settings.
    if kind is value or not callable(value):
        return {}
    return {name: item for name, item in attributes.items() if _is_argument(name, item)}


def _of_function(function: FunctionType) -> dict[str, Any]:
    code = function.__code__
    if not is_users_file(code.co_filename):
        return {}
    # Each Python compiles otherwise, so the code is compared only under the same one.
    found: dict[str, Any] = {"code_in_python_{}_{}".format(*sys.version_info): _hash(_essence(code, function.__doc__))}
    defaults = function.__defaults__ or ()
    found |= dict(zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults, strict=False))
    found |= function.__kwdefaults__ or {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # The script gives it a value later.
            continue
    return found


def _essence(code: CodeType, docstring: str | None) -> list[Any]:
    """What a function does, without its comments and its place in the file."""
    constants = [
        _essence(item, None) if isinstance(item, CodeType) else plain_value(item)
        for item in code.co_consts
        if item is not docstring
    ]
    return [code.co_code, code.co_names, constants]


def _is_users(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return is_users_file(file) if file else kind.__module__ == "__main__"


def _is_argument(name: str, value: Any) -> bool:
    """Of a library's object. Private attributes and paths, such as a cache's, differ between machines."""
    is_path = isinstance(value, os.PathLike) or (isinstance(value, str) and os.sep in value)
    return name == "_modules" or not (name.startswith("_") or is_path or isinstance(value, Mapping))


def _describe_array(array: Any) -> str:
    """With few digits, as another processor may round it otherwise."""
    try:
        numbers = torch.as_tensor(array).detach().flatten()
        sample = numbers[:: max(1, len(numbers) // 1024)].abs().double().cpu()
        weighted = (sample * torch.linspace(1, 2, len(sample), dtype=torch.float64)).sum().item()
    except (TypeError, ValueError, RuntimeError):
        weighted = math.nan
    return f"{list(array.shape)} with checksum {weighted:.4g}"


def _hash(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(value).encode())
