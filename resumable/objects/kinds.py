"""What a value is, as far as finding state goes."""

import argparse
import enum
import functools
import io
import logging
import socket
import sys
import threading
import types
from collections import UserDict, UserList, deque
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.quasirandom import SobolEngine

from resumable.objects.generators import is_generator_class

_ATOMS = (types.NoneType, bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
TORCH_OBJECTS = (nn.Module, torch.optim.Optimizer, LRScheduler, torch.distributions.Distribution, SobolEngine)
_RESOURCES = (
    io.IOBase,
    socket.socket,
    logging.Logger,
    threading.Thread,
    type(threading.Lock()),
    type(threading.RLock()),
)
_OUR_ROOT = Path(__file__).parents[2]
# Their objects report on a run, or hold its data. What changes in them belongs to the process, and not to training.
_SERVICE_PACKAGES = {
    *("aim", "clearml", "comet_ml", "mlflow", "neptune", "optuna", "tensorboard", "tensorboardX", "wandb"),
    *("loguru", "matplotlib", "rich", "tqdm", "pytest", "_pytest", "IPython", "ipykernel"),
    *("botocore", "datasets", "fsspec", "h5py", "pandas", "polars", "pyarrow", "upath"),
    *("accelerate", "deepspeed", "numpy", "triton"),
}


class Kind(enum.Enum):
    """How a value holds state."""

    ATOM = enum.auto()  # A number or a string, which can only be replaced.
    TENSOR = enum.auto()
    ARRAY = enum.auto()
    GENERATOR = enum.auto()  # Of random numbers, or a counter.
    CONTAINER = enum.auto()  # A dict, list, deque or set.
    TUPLE = enum.auto()
    OBJECT = enum.auto()  # Its state is in its attributes. So is that of a tensor subclass that wraps other tensors.
    CLASS = enum.auto()
    FUNCTION = enum.auto()
    BOUND = enum.auto()  # A method or a partial, which holds a function and some of its arguments.
    ITERATOR = enum.auto()  # It has a position, which cannot be read.
    OPAQUE = enum.auto()


def kind_of(value: Any) -> Kind:
    """Classify a `value`."""
    cls: type = type(value)
    kind = _kind_of_class(cls)
    return Kind.OPAQUE if kind is Kind.OBJECT and _is_service(value) else kind


@functools.lru_cache(1024)
def _kind_of_class(cls: type) -> Kind:
    if cls in _ATOMS or issubclass(cls, np.number | np.bool_ | np.character | PurePath):
        return Kind.ATOM
    if issubclass(cls, torch.Tensor):
        return _kind_of_tensor_class(cls)
    if is_generator_class(cls):
        return Kind.GENERATOR
    if cls is np.ndarray:
        return Kind.ARRAY
    if issubclass(cls, type):
        return Kind.CLASS
    if cls is types.FunctionType:
        return Kind.FUNCTION
    if cls in (types.MethodType, types.BuiltinMethodType, functools.partial):
        return Kind.BOUND
    if issubclass(cls, tuple | frozenset):
        return Kind.TUPLE
    if issubclass(cls, enum.Enum | torch.jit.ScriptModule):
        return Kind.OPAQUE
    if issubclass(cls, TORCH_OBJECTS) or cls in (*NAMESPACES, UserDict, UserList):
        return Kind.OBJECT
    package = package_of(cls)
    if _is_ours(cls) or (package in _SERVICE_PACKAGES and not is_users(cls)):
        return Kind.OPAQUE
    if issubclass(cls, dict | list | deque | set):
        return Kind.CONTAINER
    if package in sys.stdlib_module_names or package == "torch":
        return Kind.ITERATOR if issubclass(cls, Iterator) and not issubclass(cls, io.IOBase) else Kind.OPAQUE
    has_attributes = cls.__dictoffset__ or hasattr(cls, "__slots__")
    return Kind.OBJECT if has_attributes else Kind.OPAQUE


def _kind_of_tensor_class(cls: type[torch.Tensor]) -> Kind:
    if issubclass(cls, nn.UninitializedParameter | nn.UninitializedBuffer):
        return Kind.OPAQUE
    if cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return Kind.TENSOR
    return Kind.OPAQUE if package_of(cls) == "torch" else Kind.OBJECT


def _is_service(value: Any) -> bool:
    """A library's object that holds a file, a lock or a thread is a client of something outside the process."""
    if isinstance(value, TORCH_OBJECTS) or is_users(type(value)):
        return False
    return any(isinstance(attribute, _RESOURCES) for attribute in getattr(value, "__dict__", {}).values())


def is_optimizer(value: Any) -> bool:
    """Whether `value` acts as an optimizer. Some wrappers do not derive from torch's class."""
    has_methods = all(callable(getattr(type(value), name, None)) for name in ("step", "zero_grad"))
    return has_methods and hasattr(value, "param_groups")


def is_metric(value: Any) -> bool:
    """Whether `value` collects results on purpose, as torchmetrics' and TorchEval's objects do."""
    return all(callable(getattr(type(value), name, None)) for name in ("update", "compute", "reset"))


def package_of(definition: Any) -> str:
    """The top-level package of a `definition`, which is a class, a function or a module."""
    return _module_name(definition).partition(".")[0]


def is_users(definition: Any) -> bool:
    """Whether a `definition`, which is a class, a function or a module, is the user's own and not a library's."""
    return not _is_ours(definition) and _is_users_module(_module_name(definition))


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


def is_library(cls: type) -> bool:
    """Whether `cls` is from a library whose objects a walk looks into."""
    return _kind_of_class(cls) is Kind.OBJECT and package_of(cls) != "torch"


def _is_ours(definition: Any) -> bool:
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
