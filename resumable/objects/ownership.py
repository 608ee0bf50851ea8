"""Whose code something is: the user's, a library's, or ours."""

import sys
import types
from pathlib import Path
from typing import Any

_OUR_ROOT = Path(__file__).parents[2]


def package_of(definition: Any) -> str:
    """The top-level package of a `definition`, which is a class, a function or a module."""
    return _module_name(definition).partition(".")[0]


def is_users(definition: Any) -> bool:
    """Whether a `definition`, which is a class, a function or a module, is the user's own and not a library's."""
    return not is_ours(definition) and _is_users_module(_module_name(definition))


def is_users_frame(frame: types.FrameType) -> bool:
    """Whether a `frame` runs the user's own code."""
    return package_of_frame(frame) != "resumable" and _is_users_module(frame.f_globals.get("__name__") or "")


def package_of_frame(frame: types.FrameType) -> str:
    """The top-level package of the code that a `frame` runs."""
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_users_module(name: str) -> bool:
    package = name.partition(".")[0]
    if package in sys.stdlib_module_names:
        return False
    module = sys.modules.get(name)
    file = getattr(module, "__file__", None)
    if name == "__main__" or module is None:  # Also a notebook, and code that was run with exec.
        return package != "torch"
    return bool(file) and "site-packages" not in str(file) and "dist-packages" not in str(file)


def is_ours(definition: Any) -> bool:
    """Whether a `definition` is from this library."""
    package = package_of(definition)
    if package != "samplers":
        return package == "resumable"
    file = getattr(sys.modules.get(package), "__file__", None)  # Users have packages of that name too.
    return file is None or Path(file).parent == _OUR_ROOT / package


def _module_name(definition: Any) -> str:
    if isinstance(definition, types.ModuleType):
        return definition.__name__
    if isinstance(definition, types.FunctionType):  # A decorator's wrapper claims the module of what it wraps.
        return definition.__globals__.get("__name__") or ""
    return str(getattr(definition, "__module__", None) or "")
