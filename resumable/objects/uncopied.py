"""Traces of the things that are too large to copy before every step. They tell whether a step can be taken back."""

import contextlib
import operator
from collections.abc import Iterable
from typing import Protocol

import numpy as np
import torch

from resumable.objects import generators
from resumable.objects.copies import LARGEST_HASHED, Trace, ValuesHash, opaque_traces, shallow_copies, version_of
from resumable.objects.kinds import Kind
from resumable.objects.odd_arrays import OddArrayTrace, is_odd_array
from resumable.objects.walk import Node, Scope, walk
from resumable.objects.watch import are_identical

_VERSION = operator.attrgetter("_version")
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def norms_of(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The norm of each of the ordinary `tensors`. It is a fingerprint that takes one kernel for all of them."""
    ordinary = [each for each in tensors if type(each) in _PLAIN and each.dtype in _FLOATS and not each.is_sparse]
    with torch.no_grad():
        return list(torch._foreach_norm(ordinary)) if ordinary else []


def is_small_mapped_file(value: object) -> bool:
    """Whether `value` is a NumPy array in a file that can be written to, and is quick to read as a whole."""
    return type(value) is np.memmap and is_odd_array(value) and value.size <= LARGEST_HASHED


def _fingerprints_of(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    whole_numbers = [each for each in tensors if each.dtype in _INTEGERS and type(each) is torch.Tensor]
    return norms_of(tensors) + [each.sum() for each in whole_numbers]


def _are_equal(earlier: list[torch.Tensor], present: list[torch.Tensor]) -> bool:
    return all(torch.equal(then.nan_to_num(), now.nan_to_num()) for then, now in zip(earlier, present, strict=True))


class TensorWrites:
    """Notices a write to any of some tensors, without copying them and without waiting for their device.

    Args:
        trusts_versions: Whether torch counts every write. Otherwise the tensors' norms, or sums, are compared too.
    """

    def __init__(self, trusts_versions: bool) -> None:
        self._trusts_versions = trusts_versions
        self._tensors: list[torch.Tensor] = []
        self._with_memory: list[torch.Tensor] = []
        self._versions: list[int] = []
        self._fingerprints: list[torch.Tensor] = []

    def note(self, tensors: list[torch.Tensor]) -> None:
        """Note how some `tensors` are now. The list must not change afterwards."""
        if tensors is not self._tensors:
            self._tensors = tensors
            self._with_memory = [each for each in tensors if type(each) in _PLAIN and each.layout is torch.strided]
        self.forget_counted()
        self._fingerprints = self._present_fingerprints()

    def forget_counted(self) -> None:
        """Take no account of the writes that torch has counted so far, as they have been or will be undone."""
        self._versions = self._present_versions()

    def are_counted(self) -> bool:
        """Whether torch has counted a write since."""
        return self._versions != self._present_versions()

    def have_happened(self) -> bool:
        """Whether any of the tensors has been written to since. This may wait for the device."""
        return self.are_counted() or not _are_equal(self._fingerprints, self._present_fingerprints())

    def _present_versions(self) -> list[int]:
        # `model.half()` is no write, but gives the tensors other memory.
        return [*map(_VERSION, self._tensors), *map(torch.Tensor.data_ptr, self._with_memory)]

    def _present_fingerprints(self) -> list[torch.Tensor]:
        return [] if self._trusts_versions else _fingerprints_of(self._tensors)


class Uncopied(Protocol):
    """Something that is too large to copy before every step, or that cannot go back."""

    node: Node

    def note(self) -> None:
        """Note how it is when a step begins."""

    def may_have_changed(self) -> bool:
        """A quick look at whether it has changed since `note`."""
        return not self.can_go_back()

    def can_go_back(self) -> bool:
        """Whether it is as it was at `note`, or `go_back` will make it so."""

    def go_back(self, undo: contextlib.ExitStack) -> None:
        """Make it as it was at `note`, until `undo` is closed."""
        return


class LargeTensor(Uncopied):
    """A tensor that can go back only if nothing has written to it.

    Args:
        node: The tensor.
        trusts_versions: As for `TensorWrites`.
        is_hashed: Whether to hash it now, which shows any write that torch does not count.
    """

    def __init__(self, node: Node, trusts_versions: bool, is_hashed: bool) -> None:
        self.node = node
        self._trusts_versions = trusts_versions
        self._writes = TensorWrites(trusts_versions)
        self._hash = _hash_of(node, may_sample=True) if is_hashed else None
        self._first_version = version_of(node.value)

    def note(self) -> None:
        """Note how it is when a step begins."""
        self._writes.note([self.node.value])

    def may_have_changed(self) -> bool:
        """Whether torch has counted a write since `note`, or might have missed one."""
        return self._writes.are_counted() or not self._trusts_versions

    def can_go_back(self) -> bool:
        """Whether it is as it was at `note`."""
        has_had_no_counted_write = version_of(self.node.value) == self._first_version
        if self._hash and has_had_no_counted_write and self._hash.differs():
            return False
        return not self._writes.have_happened()


class InferenceTensor(Uncopied):
    """A large tensor from `inference_mode`, whose writes torch never counts. It must be as it was first seen.

    Args:
        node: The tensor.
    """

    def __init__(self, node: Node) -> None:
        self.node = node
        self._fingerprints = _fingerprints_of([node.value])

    def note(self) -> None:
        """Nothing is noted in each step, as it may be a whole data set's features."""

    def may_have_changed(self) -> bool:
        """False, as only the device could tell. A rank that rescues another would see the change in its own."""
        return False

    def can_go_back(self) -> bool:
        """Whether it is as it was first seen."""
        return _are_equal(self._fingerprints, _fingerprints_of([self.node.value]))


class Counter(Uncopied):
    """A counter of itertools, which cannot be set.

    Args:
        node: The counter.
    """

    def __init__(self, node: Node) -> None:
        self.node = node

    def note(self) -> None:
        """Note where it stands when a step begins."""
        self._position = generators.state_of(self.node.value)

    def can_go_back(self) -> bool:
        """Whether it still stands there."""
        return generators.state_of(self.node.value) == self._position


class Bulk(Uncopied):
    """A large array, a table or a long container. It can go back if it is as it was first seen, or is a list that grew.

    Args:
        node: The thing.
        scope: Where not to go from it.
    """

    def __init__(self, node: Node, scope: Scope) -> None:
        self.node = node
        self._is_list = type(node.value) is list
        self._first_items = list(node.value) if self._is_list else []
        self._first_length = len(node.value)
        whole = Scope(scope.elsewhere, scope.prepared, scope.patterns, follows_code=False)
        inside = list(walk([(node.path, node.value)], whole))
        if self._is_list:
            del inside[0]  # The list itself may grow.
        self._traces = [trace for each in inside for trace in _traces_of(each, whole, is_data=scope.enters_data)]

    def note(self) -> None:
        """Note how long it is when a step begins."""
        value = self.node.value
        self._length = len(value)
        self._last = value[-1:] if self._is_list else []

    def may_have_changed(self) -> bool:
        """Whether its length differs, or says nothing."""
        return len(self.node.value) != self._length or self.node.kind is Kind.ARRAY

    def can_go_back(self) -> bool:
        """Whether all that it held when it was first seen is unchanged."""
        value = self.node.value
        if self._is_list:
            has_grown = are_identical(value[: self._length][-1:], self._last) and len(value) >= self._length
            is_same = has_grown and are_identical(value[: len(self._first_items)], self._first_items)
        else:
            is_same = len(value) == self._first_length
        return is_same and not any(trace.differs() for trace in self._traces)

    def go_back(self, undo: contextlib.ExitStack) -> None:
        """Take off what a list has gained since `note`, until `undo` is closed."""
        if self._is_list:
            undo.callback(self.node.value.extend, self.node.value[self._length :])
            del self.node.value[self._length :]


class _Version:
    """How many writes to a tensor torch had counted."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self._version = version_of(node.value)

    def differs(self) -> bool:
        return version_of(self.node.value) != self._version


def _traces_of(node: Node, scope: Scope, is_data: bool) -> list[Trace]:
    if is_odd_array(node.value) and (node.kind is Kind.ARRAY or (is_small_mapped_file(node.value) and not is_data)):
        return [OddArrayTrace(node, may_be_data=True)]
    if node.kind is Kind.TENSOR:
        return [_Version(node)]
    if node.kind is Kind.ARRAY:
        return [_hash_of(node, may_sample=is_data)]
    return [*shallow_copies(node, scope), *opaque_traces(node)]


def _hash_of(node: Node, may_sample: bool) -> ValuesHash:
    size = node.value.numel() if node.kind is Kind.TENSOR else node.value.size
    is_dense = node.kind is Kind.ARRAY or node.value.layout == torch.strided
    return ValuesHash(node, is_sampled=may_sample and is_dense and size > LARGEST_HASHED)
