"""Finding everything that can be reached from some objects, and giving each a path such as "model.encoder.cache"."""

import functools
import types
from collections import deque
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.utils.data import Dataset

from resumable.objects.generators import is_global
from resumable.objects.kinds import Kind, is_library, is_metric, kind_of
from resumable.objects.ownership import is_users, package_of
from resumable.objects.slots import Attributes, ClassAttributes, ModuleAttributes, Variables

# A container with more items, counting those inside them, is probably data, such as a vocabulary.
LONGEST_CONTAINER = 20_000
# One with no more than this many of its own is probably a record, whose fields are judged one by one.
_LONGEST_RECORD = 32
_ADDRESSES = range(1 << 44, 1 << 48)  # Such a number is an `id()`.
_WRAPPING_PACKAGES = ("torch", "datasets", "resumable", "samplers")
# What torch.compile and activation checkpointing put around a module. Paths are the same without them.
WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")


@dataclass(frozen=True)
class Scope:
    """Where a walk does not go.

    Args:
        elsewhere: The ids of things that the run keeps in another way, or that are data.
        prepared: The ids of the modules whose parameters and buffers the run keeps.
        patterns: The paths that the user has left out, in which `*` stands for anything.
        longest: A container with more items than this, at any depth, is not looked into. None means no limit.
        enters_data: Whether to look into data sets.
        follows_code: Whether to look into functions and classes.
    """

    elsewhere: Container[int] = ()
    prepared: Container[int] = ()
    patterns: Sequence[str] = ()
    longest: int | None = LONGEST_CONTAINER
    enters_data: bool = False
    follows_code: bool = True

    def leaves_out(self, path: str) -> bool:
        """Whether a pattern matches `path`."""
        return any(fnmatchcase(path, pattern) for pattern in self.patterns)

    def is_long(self, container: Any) -> bool:
        """Whether `container` has too many items to look into."""
        if self.longest is None or len(container) <= _LONGEST_RECORD:
            return False
        count = 0
        pending = [container]
        while pending:
            items = pending.pop()
            count += len(items)
            if count > self.longest:
                return True
            for item in dict.values(items) if isinstance(items, dict) else items:
                if type(item) in (list, tuple, dict, set, deque):
                    pending.append(item)
                elif kind_of(item) is Kind.OBJECT and not isinstance(item, nn.Module):
                    count += len(getattr(item, "__dict__", ()))
        return count > self.longest


@dataclass(slots=True)
class Node:
    """One thing that a walk has found.

    Args:
        path: The shortest way to it.
        name: The last attribute or variable on that way.
        value: The thing itself.
        kind: How it holds state.
        slots: Its attributes or variables, if it has any that the walk looks into.
    """

    path: str
    name: str
    value: Any
    kind: Kind
    slots: Attributes | None = None


def walk(
    roots: Iterable[tuple[str, Any]],
    scope: Scope,
    seen: set[int] | None = None,
    skips_outputs: bool = False,
    met_again: set[int] | None = None,
) -> Iterator[Node]:
    """Yield all but the atoms that can be reached from some objects, nearest first and each once.

    Args:
        roots: The objects, each after its path.
        scope: Where not to go.
        seen: The ids of things to pass over. Those that are found are added.
        skips_outputs: Whether to keep out of what only collects results: metrics, and lists that a function appends to.
        met_again: Gets the ids of the things that have more than one name.
    """
    seen = set() if seen is None else seen
    pending = deque((path, path.rpartition(".")[2], value) for path, value in roots)
    while pending:
        path, name, value = pending.popleft()
        if met_again is not None and id(value) in seen:
            met_again.add(id(value))
        if id(value) in seen or id(value) in scope.elsewhere or (scope.patterns and scope.leaves_out(path)):
            continue
        kind = _kind_within(scope, value)
        if kind is Kind.ATOM:
            continue
        seen.add(id(value))
        is_collector = skips_outputs and kind is Kind.OBJECT and is_metric(value)
        node = Node(path, name, value, kind, None if is_collector else _slots_of(value, kind, scope))
        yield node

        for key, item in _items(node, scope):
            if kind_of(item) is not Kind.ATOM:
                pending.append((f"{path}.{key}", name, item))
        if node.slots:
            for key, item in node.slots.followed().items():
                is_output = skips_outputs and isinstance(node.slots, Variables) and node.slots.is_output(key)
                if not is_output and kind_of(item) is not Kind.ATOM:
                    pending.append((path_to(path, key), key, item))
        if kind is Kind.OBJECT and id(type(value)) not in seen:
            pending.append((f"{path}.{type(value).__name__}", "", type(value)))


def path_to(owner: str, name: str) -> str:
    """The path of the attribute `name` of what has the path `owner`."""
    return owner if name in WRAPPER_NAMES else f"{owner}.{name}"


def _kind_within(scope: Scope, value: Any) -> Kind:
    kind = kind_of(value)
    if kind is Kind.GENERATOR and is_global(value):
        return Kind.OPAQUE
    if scope.enters_data:
        # Also torch's wrappers and ours, such as a Mixture, which hold the user's data sets and functions.
        is_wrapper = package_of(type(value)) in _WRAPPING_PACKAGES and _is_data_set(value)
        return Kind.OBJECT if is_wrapper else kind
    if isinstance(value, Dataset):
        return Kind.OPAQUE
    return kind


def _slots_of(value: Any, kind: Kind, scope: Scope) -> Attributes | None:
    if kind is Kind.OBJECT and isinstance(value, nn.Module):
        return ModuleAttributes(value, is_prepared=id(value) in scope.prepared)
    if kind is Kind.OBJECT or (kind is Kind.CONTAINER and is_users(type(value))):
        return Attributes(value)
    if kind is Kind.FUNCTION and scope.follows_code:
        return Variables(value)
    if kind is Kind.CLASS and scope.follows_code and (is_users(value) or (scope.enters_data and is_library(value))):
        return ClassAttributes(value)
    return None


def _items(node: Node, scope: Scope) -> Iterable[tuple[Any, Any]]:
    """What a value holds in any other way than by name."""
    value = node.value
    if node.kind is Kind.BOUND:
        return _bound_parts(value).items()
    if node.kind not in (Kind.CONTAINER, Kind.TUPLE) or isinstance(value, set | frozenset):
        return ()
    items = dict.values(value) if isinstance(value, dict) else value
    if scope.is_long(value) and not (scope.enters_data and isinstance(next(iter(items)), Dataset)):
        return ()
    if isinstance(value, dict):
        # Other keys have no text that is the same in every process.
        keys = (key if _is_stable(key) else f"item{number}" for number, key in enumerate(value))
        return list(zip(keys, items, strict=True))
    return list(enumerate(items))


def _is_stable(key: Any) -> bool:
    return isinstance(key, str) or (isinstance(key, int) and not _ADDRESSES.start <= key < _ADDRESSES.stop)


def _is_data_set(value: Any) -> bool:
    return isinstance(value, Dataset) or (
        hasattr(type(value), "__len__") and hasattr(value, "__dict__") and kind_of(value) is Kind.OPAQUE
    )


def _bound_parts(bound: Any) -> Mapping[Any, Any]:
    if isinstance(bound, functools.partial):
        return {"func": bound.func, **dict(enumerate(bound.args)), **bound.keywords}
    if isinstance(bound, types.MethodType):
        return {"self": bound.__self__, "func": bound.__func__}
    return {"self": bound.__self__}
