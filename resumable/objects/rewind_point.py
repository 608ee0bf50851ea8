"""Taking objects back to where a step began, or knowing that this cannot be done.

A `Snapshot` puts back what is cheap to copy, and passes over the rest. That will not do for a checkpoint. So a rewind
point also keeps a trace of all that it does not copy, and refuses to go back if any of that may have changed.
"""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch

from resumable.errors import StateGone
from resumable.objects import generators
from resumable.objects.copies import Copy, SlotsCopy, Trace, ValuesCopy, ValuesHash, shallow_copies, version_of
from resumable.objects.kinds import Kind
from resumable.objects.odd_arrays import is_odd_array
from resumable.objects.snapshot import Roots, Snapshot
from resumable.objects.walk import LONGEST_CONTAINER, Node, Scope, walk
from resumable.objects.watch import are_identical

_VERSION = operator.attrgetter("_version")
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LONGEST_DICT = 1000
_LONGEST_OTHER = 64  # Such as a list of losses, which grows in every step.
_LARGEST_HASHED = 1 << 22  # Of a larger array only some values are hashed, as it is probably data.


class RewindPoint(Snapshot):
    """All that can be reached from some objects, as it was at the last `take`.

    Args:
        survey: Returns the objects with their paths, and where not to go. It is called again after a change.
        trusts_versions: Whether torch counts every write, as no code goes around it through `.data` or NumPy.
    """

    skips_outputs = False

    def __init__(self, survey: Callable[[], tuple[Roots, Scope]], trusts_versions: bool) -> None:
        super().__init__(lambda: _with_short_containers(*survey()))
        self._trusts_versions = trusts_versions
        self._uncopied: dict[int, _Uncopied] = {}
        self._uncopied_before: dict[int, _Uncopied] = {}
        self._summary: list[int] | None = None

    def take(self) -> None:
        """Note everything as it is now, in place of the last time."""
        if self._summary is not None and self._summary == self._summarize() and not self._watch.has_changed():
            return
        self._uncopied_before = self._uncopied
        self._uncopied = {}
        super().take()
        self._uncopied_before = {}
        self._prepare_summary()

    def _prepare_summary(self) -> None:
        """Mostly all that `take` would look at is tensors and long containers, and one glance at them will do."""
        nodes = [copy.node for copy in self.copies[len(self._steady_copies) :]]
        nodes += [each.node for each in self._uncopied.values()]
        self._tensors = [node.value for node in nodes if version_of(node.value) is not None]
        self._containers = [node.value for node in nodes if self._is_long(node)]
        arrays = [node for node in nodes if node.kind is Kind.ARRAY and not self._is_small(node)]
        is_enough = self._trusts_versions and len(self._tensors) + len(self._containers) + len(arrays) == len(nodes)
        self._summary = self._summarize() if is_enough else None

    def _summarize(self) -> list[int]:
        last_items = [id(each[-1]) for each in self._containers if type(each) is list and each]
        return [*map(_VERSION, self._tensors), *map(len, self._containers), *last_items]

    def rewind(self, undo: contextlib.ExitStack) -> None:
        """Make everything as it was at the last `take`. Closing `undo` makes it as it is now again.

        Raises:
            StateGone: Something has changed that was not copied. Nothing is touched then.
        """
        for each in self._uncopied.values():
            if not each.can_go_back():
                raise StateGone(f"the step may have changed {each.node.path}, which is not copied before every step")
        for copy in self.copies:
            if isinstance(copy, SlotsCopy) and copy.has_other_structure():
                raise StateGone(f"the step has changed which tensors or layers {copy.node.path} has")
        for copy in self.copies:
            if not isinstance(copy, ValuesCopy) or self._has_other_values(copy):
                undo.callback(_same_kind_of_copy(copy, self._scope).put_back)
                copy.put_back()
        for each in self._uncopied.values():
            each.go_back(undo)
        self._summary = None

    def has_changed(self) -> bool:
        """Whether anything may differ from how it was at the last `take`."""
        if self._watch.has_changed():
            return True
        for copy in self.copies[len(self._steady_copies) :]:
            if self._has_other_values(copy) if isinstance(copy, ValuesCopy) else copy.differs():
                return True
        return any(each.may_have_changed() for each in self._uncopied.values())

    def _has_other_values(self, copy: ValuesCopy) -> bool:
        value = copy.node.value
        if copy.node.kind is Kind.ARRAY:
            return value.tobytes() != copy.values.tobytes()
        if copy.is_written_to or (self._trusts_versions and version_of(value) is not None):
            return copy.is_written_to
        return not (value.is_cpu and torch.equal(value, copy.values))  # Asking the device would make the host wait.

    def _copies_of(self, node: Node, earlier: dict[int, ValuesCopy]) -> list[Copy]:
        value = node.value
        if node.kind is Kind.TENSOR and (value.is_meta or value.grad_fn):
            return []
        if self._cannot_copy(node):
            uncopied = self._uncopied_before.get(id(value)) or self._trace(node)
            uncopied.note()
            self._uncopied[id(value)] = uncopied
            return []
        if node.kind not in (Kind.TENSOR, Kind.ARRAY):
            return shallow_copies(node, self._scope)
        copy = earlier.get(id(value))
        if copy is None or self._has_other_values(copy):
            copy = ValuesCopy(node)
        self._reusable[id(value)] = copy
        return [copy]

    def _cannot_copy(self, node: Node) -> bool:
        if node.kind is Kind.TENSOR:
            return node.value.layout != torch.strided or not self._is_small(node)
        if node.kind is Kind.ARRAY:
            return not self._is_small(node)
        return self._is_long(node) or generators.is_counter(node.value)

    def _trace(self, node: Node) -> "_Uncopied":
        if node.kind is Kind.TENSOR:
            return _LargeTensor(node, self._trusts_versions)
        if node.kind is Kind.GENERATOR:
            return _Counter(node)
        return _Bulk(node, self._scope)


def data_scope(scope: Scope) -> Scope:
    """Make a `scope` one for data sets and samplers. As in a checkpoint, their caches do not count."""
    return dataclasses.replace(scope, enters_data=True, follows_code=False, patterns=[*scope.patterns, "*[Cc]ache*"])


def norms_of(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The norm of each of the ordinary `tensors`. It is a fingerprint that takes one kernel for all of them."""
    ordinary = [each for each in tensors if type(each) in _PLAIN and each.dtype in _FLOATS and not each.is_sparse]
    with torch.no_grad():
        return list(torch._foreach_norm(ordinary)) if ordinary else []


class TensorWrites:
    """Notices a write to any of some tensors, without copying them and without waiting for their device.

    Args:
        trusts_versions: Whether torch counts every write. Otherwise the tensors' norms are compared too.
    """

    def __init__(self, trusts_versions: bool) -> None:
        self._trusts_versions = trusts_versions
        self._tensors: list[torch.Tensor] = []
        self._versions: list[int] = []
        self._norms: list[torch.Tensor] = []

    def note(self, tensors: list[torch.Tensor]) -> None:
        """Note how some `tensors` are now."""
        self._tensors = tensors
        self.forget_counted()
        self._norms = self._present_norms()

    def forget_counted(self) -> None:
        """Take no account of the writes that torch has counted so far, as they have been or will be undone."""
        self._versions = list(map(_VERSION, self._tensors))

    def are_counted(self) -> bool:
        """Whether torch has counted a write since."""
        return self._versions != list(map(_VERSION, self._tensors))

    def have_happened(self) -> bool:
        """Whether any of the tensors has been written to since. This may wait for the device."""
        norms = zip(self._norms, self._present_norms(), strict=True)
        return self.are_counted() or not all(torch.equal(then.nan_to_num(), now.nan_to_num()) for then, now in norms)

    def _present_norms(self) -> list[torch.Tensor]:
        return [] if self._trusts_versions else norms_of(self._tensors)


class _Uncopied:
    """Something that is too large to copy before every step, or that cannot go back."""

    node: Node

    def note(self) -> None:
        """Note how it is when a step begins."""

    def may_have_changed(self) -> bool:
        """A quick look at whether it has changed since `note`."""
        return not self.can_go_back()

    def can_go_back(self) -> bool:
        """Whether it is as it was at `note`, or `go_back` will make it so."""
        raise NotImplementedError

    def go_back(self, undo: contextlib.ExitStack) -> None:
        """Make it as it was at `note`, until `undo` is closed."""


class _LargeTensor(_Uncopied):
    def __init__(self, node: Node, trusts_versions: bool) -> None:
        self.node = node
        self._trusts_versions = trusts_versions
        self._writes = TensorWrites(trusts_versions)

    def note(self) -> None:
        self._writes.note([] if self.node.value.is_inference() else [self.node.value])

    def may_have_changed(self) -> bool:
        return self._writes.are_counted() or not self._trusts_versions

    def can_go_back(self) -> bool:
        return not self._writes.have_happened()


class _Counter(_Uncopied):
    def __init__(self, node: Node) -> None:
        self.node = node

    def note(self) -> None:
        self._position = generators.state_of(self.node.value)

    def can_go_back(self) -> bool:
        return generators.state_of(self.node.value) == self._position


class _Bulk(_Uncopied):
    """A large array or a long container. It can go back if it is as it was first seen, or is a list that grew."""

    def __init__(self, node: Node, scope: Scope) -> None:
        self.node = node
        self._is_list = type(node.value) is list
        self._first_items = node.value[:LONGEST_CONTAINER] if self._is_list else []
        self._first_length = len(node.value)
        whole = Scope(scope.elsewhere, scope.prepared, scope.patterns, follows_code=False)
        inside = list(walk([(node.path, node.value)], whole))
        if self._is_list:
            del inside[0]  # The list itself may grow.
        self._traces = [trace for each in inside for trace in _traces_of(each, whole)]

    def note(self) -> None:
        value = self.node.value
        self._length = len(value)
        self._last = value[-1] if self._is_list else None

    def may_have_changed(self) -> bool:
        return len(self.node.value) != self._length or self.node.kind is Kind.ARRAY

    def can_go_back(self) -> bool:
        value = self.node.value
        if self._is_list:
            has_grown = len(value) >= self._length and value[self._length - 1] is self._last
            is_same = has_grown and are_identical(value[: len(self._first_items)], self._first_items)
        else:
            is_same = len(value) == self._first_length
        return is_same and not any(trace.differs() for trace in self._traces)

    def go_back(self, undo: contextlib.ExitStack) -> None:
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


class _ShortContainers(Scope):
    """It judges a container by its own length alone, as that is asked before every step."""

    def is_long(self, container: Any) -> bool:
        return len(container) > (_LONGEST_DICT if isinstance(container, dict) else _LONGEST_OTHER)


def _with_short_containers(roots: Roots, scope: Scope) -> tuple[Roots, Scope]:
    fields = {field.name: getattr(scope, field.name) for field in dataclasses.fields(scope)}
    return roots, _ShortContainers(**fields)


def _traces_of(node: Node, scope: Scope) -> list[Trace]:
    if node.kind is Kind.TENSOR:
        return [_Version(node)]
    if node.kind is Kind.ARRAY:
        return [] if is_odd_array(node.value) else [ValuesHash(node, is_sampled=node.value.size > _LARGEST_HASHED)]
    is_data = node.kind is Kind.CONTAINER and scope.is_long(node.value)
    return [] if is_data else list(shallow_copies(node, scope))


def _same_kind_of_copy(copy: Copy, scope: Scope) -> Copy:
    """A copy of the same thing as it is now."""
    kind: Any = type(copy)
    return SlotsCopy(copy.node, scope) if isinstance(copy, SlotsCopy) else kind(copy.node)
