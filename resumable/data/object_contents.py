"""Finding the data in an object of any class, for a batch's fingerprint.

Caches are left out. Whether one is filled depends on what the process has done before, so a resumed run would take it
for a change of data.
"""

import inspect
import sys
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from fractions import Fraction
from ipaddress import IPv4Address, IPv6Address
from pathlib import PurePath
from types import MappingProxyType, ModuleType
from typing import Any
from uuid import UUID

import numpy as np
import torch
from torch.utils.data import Dataset

from resumable.objects.ownership import is_users

# These keep their value in private attributes, beside caches, and their text says all of it.
_KNOWN_BY_TEXT = (PurePath, UUID, Fraction, Enum, IPv4Address, IPv6Address)
# A batch may point at these, but they are not part of it.
_NOT_DATA = (Dataset, torch.nn.Module, ModuleType, type)
# The methods that a fingerprint calls on any object, and those that it calls on a mapping, a list or a tuple.
_READ_AN_OBJECT = frozenset({"__array__", "__array_interface__", "__getattribute__"})
_READ_A_CONTAINER = _READ_AN_OBJECT | {"__getitem__", "__iter__", "__missing__", "keys"}


def contents_of(value: Any) -> Any:
    """Return the data in an object as tensors, arrays, text and plain containers, or None if it holds none.

    Args:
        value: Anything but a dense tensor, a number, text, a plain container or a dataclass.
    """
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            return list(value.unbind())
        entries = value.to_sparse_coo().coalesce()
        return [entries.indices(), entries.values()]
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(item for item in value if isinstance(item, str | int | float))
    if isinstance(value, _KNOWN_BY_TEXT):
        return str(value)
    if hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__"):  # An image, or a data frame.
        return np.asarray(value)
    if isinstance(value, _NOT_DATA):
        return None
    return _attributes(value)


def is_lazy(value: Any) -> bool:
    """Whether reading an object may run the user's own code, which may compute its values only then.

    Args:
        value: A batch, or a part of one. What it contains is not looked at.
    """
    if type(value) in (dict, list, tuple, float):
        return False
    if isinstance(value, MappingProxyType | ChainMap):  # They pass each read on to another mapping.
        return True
    methods = _READ_A_CONTAINER if isinstance(value, Mapping | list | tuple) else _READ_AN_OBJECT
    return any(is_users(base) for base in type(value).__mro__ if not methods.isdisjoint(vars(base)))


def readable_values(mapping: Mapping[Any, Any], keys: Iterable[Any]) -> Iterator[Any]:
    """Yield a mapping's values, without those that fail to load. The script may never ask for them.

    Args:
        mapping: A batch, or a part of one, such as an open `.npz` file.
        keys: Which values to read, in order.
    """
    for key in keys:
        try:
            value = mapping[key]
        except Exception:
            continue
        yield value


def _attributes(value: Any) -> dict[str, Any]:
    attributes = {}
    for base in type(value).__mro__:
        for name in getattr(base, "__slots__", ()):
            if name not in ("__dict__", "__weakref__") and not _is_private_state(base, name):
                attributes[name] = getattr(value, name, None)
    for name, attribute in getattr(value, "__dict__", {}).items():
        if not _is_private_state(type(value), name) and not _is_cached_property(type(value), name):
            attributes[name] = attribute
    return attributes


def _is_private_state(owner: type, name: str) -> bool:
    """Other classes, such as graph batches, do keep data in private attributes. Only a cache's name rules one out."""
    if not name.startswith("_"):
        return False
    return _is_from_standard_library(owner) or name == "_hash" or "cache" in name


def _is_from_standard_library(owner: type) -> bool:
    """A class that is made at run time, as a batch of torch_geometric's is, names `abc` or `types` as its module."""
    package = owner.__module__.partition(".")[0]
    is_defined_there = hasattr(sys.modules.get(owner.__module__), owner.__qualname__.partition(".")[0])
    return package in sys.stdlib_module_names and is_defined_there


def _is_cached_property(owner: type, name: str) -> bool:
    """`functools.cached_property` and its like are descriptors that the value they have stored takes the place of."""
    for base in owner.__mro__:
        if name in vars(base):
            definition = vars(base)[name]
            return hasattr(type(definition), "__get__") and not inspect.isdatadescriptor(definition)
    return False
