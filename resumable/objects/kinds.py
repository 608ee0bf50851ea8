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
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.quasirandom import SobolEngine

from resumable.objects.generators import is_generator_class
from resumable.objects.ownership import is_ours, is_users, package_of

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
    if is_ours(cls) or (package in _SERVICE_PACKAGES and not is_users(cls)):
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


def is_library(cls: type) -> bool:
    """Whether `cls` is from a library whose objects a walk looks into."""
    return _kind_of_class(cls) is Kind.OBJECT and package_of(cls) != "torch"
