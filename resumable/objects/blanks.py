"""Making an empty object of a class that a checkpoint describes, without importing or calling anything that it names.

The class must be loaded already, and be from a package that the script's own code uses. So a checkpoint only chooses
among the objects that this code could have made. No constructor runs, and a class with a finalizer is never taken.
"""

import enum
import sys
from collections import Counter, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler

from resumable.objects.kinds import NAMESPACES, TORCH_OBJECTS
from resumable.objects.known_code import KnownCode
from resumable.objects.ownership import package_of

LOADING = (DataLoader, Sampler, Dataset)
_BASES = (OrderedDict, defaultdict, dict, deque, list, set, NAMESPACES[0], object)
_ALWAYS_ALLOWED = {*_BASES, *NAMESPACES, Counter, UserDict, UserList, tuple, frozenset, torch.Tensor, nn.Parameter} - {
    object
}
_ALLOWED_IN_TORCH = (*TORCH_OBJECTS, tuple, enum.Enum)


class Classes:
    """The classes of which a checkpoint may hold objects.

    Args:
        code: The script's, which says which packages it uses.
    """

    def __init__(self, code: KnownCode) -> None:
        self.code = code
        self._packages: set[str] | None = None
        self._found: dict[str, type | None] = {name_of(cls): cls for cls in _ALWAYS_ALLOWED}

    def allows(self, cls: type) -> bool:
        """Whether objects of `cls` can be made again at a resume."""
        if cls in _ALWAYS_ALLOWED:
            return True
        package = package_of(cls)
        if hasattr(cls, "__del__") or package in sys.stdlib_module_names:
            return False
        if package == "torch":
            return issubclass(cls, _ALLOWED_IN_TORCH) or (self.code.may_pack_tools and issubclass(cls, LOADING))
        if self._packages is None:
            self._packages = self.code.packages()
        return package in self._packages

    def find(self, name: str) -> type | None:
        """The allowed class with a `name` from `name_of`, or None. It may have moved to another module."""
        if name not in self._found:
            qualified = name.partition(":")[2]
            namesakes = [cls for cls in _loaded_classes() if cls.__qualname__ == qualified and self.allows(cls)]
            exact = [cls for cls in namesakes if name_of(cls) == name]
            # A class that a function defines exists once for each call, and the last is the script's.
            self._found[name] = exact[-1] if exact else namesakes[0] if len(namesakes) == 1 else None
        return self._found[name]


def name_of(cls: type) -> str:
    """What a checkpoint calls `cls`."""
    return f"{cls.__module__}:{cls.__qualname__}"


def make_blank(cls: type) -> Any:
    """Make an object of `cls` with no attributes and no items.

    Raises:
        TypeError: The class keeps state of its own in C.
    """
    base: Any = next(base for base in _BASES if issubclass(cls, base))
    blank = base.__new__(cls)
    if isinstance(blank, nn.Module):
        nn.Module.__init__(blank)
    return blank


def _loaded_classes() -> Iterator[type]:
    """Of classes with the same bases, the later one comes later."""
    seen = set()
    pending: deque[type] = deque([object])
    while pending:
        subclasses: list[type] = type.__subclasses__(pending.popleft())
        for cls in subclasses:
            if id(cls) not in seen:
                seen.add(id(cls))
                pending.append(cls)
                yield cls
