"""Taking objects back to where a step began, or knowing that this cannot be done.

A `Snapshot` puts back what is cheap to copy, and passes over the rest. That will not do for a checkpoint. So a rewind
point also keeps a trace of all that it does not copy, and refuses to go back if any of that may have changed.
"""

import contextlib
import dataclasses
import operator
import time
from collections.abc import Callable
from typing import Any

import torch

from resumable.errors import StateGone
from resumable.objects import generators
from resumable.objects.copies import Copy, SlotsCopy, ValuesCopy, is_opaque_state, shallow_copies, version_of
from resumable.objects.kinds import Kind, kind_of
from resumable.objects.snapshot import Roots, Snapshot
from resumable.objects.uncopied import Bulk, Counter, InferenceTensor, LargeTensor, Uncopied, is_small_mapped_file
from resumable.objects.walk import Node, Scope

_VERSION = operator.attrgetter("_version")
_LONGEST_DICT = 1000
_LONGEST_OTHER = 64  # Such as a list of losses, which grows in every step.
_MOST_NESTED = 200
# Now and then all values are looked at anew, as a trace of a change in one step would refuse all later ones.
_SHARE_OF_TIME_FOR_REVIEWS = 0.001
_LEAST_SECONDS_BETWEEN_REVIEWS = 10.0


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
        self._uncopied: dict[int, Uncopied] = {}
        self._uncopied_before: dict[int, Uncopied] = {}
        self._summary: list[int] | None = None
        self._is_reviewing = False
        self._has_been_taken = False
        self._next_review = 0.0

    def take(self) -> None:
        """Note everything as it is now, in place of the last time."""
        if time.monotonic() >= self._next_review:
            self._review()
        elif self._summary is None or self._summary != self._summarize() or self._watch.has_changed():
            self._take_all()

    def _review(self) -> None:
        """Take it without relying on earlier traces, or on torch's count of writes, which some kernels go around."""
        began = time.monotonic()
        self._trusts_versions = self._trusts_versions and not self._written_uncounted()
        self._uncopied = {}
        self._is_reviewing = True
        self._take_all()
        self._is_reviewing = False
        if self._has_been_taken:  # The second review follows at once, to see what a step does.
            pause = (time.monotonic() - began) / _SHARE_OF_TIME_FOR_REVIEWS
            self._next_review = began + max(pause, _LEAST_SECONDS_BETWEEN_REVIEWS)
        self._has_been_taken = True

    def _take_all(self) -> None:
        self._uncopied_before = self._uncopied
        self._uncopied = {}
        super().take()
        self._uncopied_before = {}
        self._prepare_summary()

    def _written_uncounted(self) -> list[Node]:
        """The copied tensors that have other values, though torch has counted no write. This waits for the device."""
        copies = (copy for copy in self._reusable.values() if version_of(copy.node.value) is not None)
        return [copy.node for copy in copies if not copy.is_written_to and copy.differs()]

    def _prepare_summary(self) -> None:
        """Mostly all that `take` would look at is tensors and bulk, and one glance at them will do."""
        nodes = [copy.node for copy in self.copies[len(self._steady_copies) :]]
        nodes += [each.node for each in self._uncopied.values()]
        self._tensors = [node.value for node in nodes if version_of(node.value) is not None]
        bulk = [each for each in self._uncopied.values() if isinstance(each, Bulk)]
        self._containers = [each.node.value for each in bulk]
        is_enough = self._trusts_versions and len(self._tensors) + len(self._containers) == len(nodes)
        self._summary = self._summarize() if is_enough else None

    def _summarize(self) -> list[int]:
        last_items = [id(each[-1]) for each in self._containers if type(each) is list and each]
        return [*map(_VERSION, self._tensors), *map(len, self._containers), *last_items]

    def rewind(self, undo: contextlib.ExitStack) -> None:
        """Make everything as it was at the last `take`. Closing `undo` makes it as it is now again.

        Raises:
            StateGone: Something has changed that was not copied. Nothing is touched then.
        """
        lost = [each.node for each in self._uncopied.values() if not each.can_go_back()]
        lost += self._written_uncounted() if self._trusts_versions else []  # Their copies may be older than the mark.
        if lost:
            raise StateGone(f"the step may have changed {lost[0].path}, which is not copied before every step")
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
        if node.kind is Kind.TENSOR and value.is_meta:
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
            is_activation = node.value.grad_fn is not None and node.value.numel() > 1  # Unlike a sum of losses.
            return is_activation or node.value.layout != torch.strided or not self._is_small(node)
        if node.kind is Kind.ARRAY:
            return not self._is_small(node)
        return self._is_long(node) or generators.is_counter(node.value) or _is_opaque_with_values(node)

    def _trace(self, node: Node) -> Uncopied:
        if node.kind is Kind.TENSOR and node.value.is_inference():
            return InferenceTensor(node)
        if node.kind is Kind.TENSOR and node.value.grad_fn:
            return LargeTensor(node, trusts_versions=True, is_hashed=False)
        if node.kind is Kind.TENSOR:
            return LargeTensor(node, self._trusts_versions, is_hashed=self._is_reviewing and self._trusts_versions)
        if node.kind is Kind.GENERATOR:
            return Counter(node)
        return Bulk(node, self._scope)

    def _has_values(self, node: Node) -> bool:
        return super()._has_values(node) or _is_opaque_with_values(node)


def data_scope(scope: Scope) -> Scope:
    """Make a `scope` one for data sets and samplers. As in a checkpoint, their caches do not count."""
    return dataclasses.replace(scope, enters_data=True, follows_code=False, patterns=[*scope.patterns, "*[Cc]ache*"])


@dataclasses.dataclass(frozen=True)
class _ShortContainers(Scope):
    """It is asked before every step, so it looks into a container only until that has once held too much."""

    crowded: set[int] = dataclasses.field(default_factory=set)

    def is_long(self, container: Any) -> bool:
        if _has_many_items(container) or id(container) in self.crowded:
            return True
        if _holds_many_things(container):
            self.crowded.add(id(container))
        return id(container) in self.crowded


def _has_many_items(container: Any) -> bool:
    return len(container) > (_LONGEST_DICT if isinstance(container, dict) else _LONGEST_OTHER)


def _holds_many_things(container: Any) -> bool:
    """Whether too many containers, tensors and objects are nested in it, each of which would need a copy."""
    count = 0
    pending = [container]
    while pending and count <= _MOST_NESTED:
        items = pending.pop()
        for item in dict.values(items) if isinstance(items, dict) else items:
            kind = kind_of(item)
            count += kind is not Kind.ATOM
            if kind in (Kind.CONTAINER, Kind.TUPLE) and not _has_many_items(item):
                pending.append(item)
    return count > _MOST_NESTED


def _with_short_containers(roots: Roots, scope: Scope) -> tuple[Roots, Scope]:
    fields = {field.name: getattr(scope, field.name) for field in dataclasses.fields(scope)}
    return roots, _ShortContainers(**fields)


def _is_opaque_with_values(node: Node) -> bool:
    return node.kind is Kind.OPAQUE and (is_opaque_state(node.value) or is_small_mapped_file(node.value))


def _same_kind_of_copy(copy: Copy, scope: Scope) -> Copy:
    """A copy of the same thing as it is now."""
    kind: Any = type(copy)
    return SlotsCopy(copy.node, scope) if isinstance(copy, SlotsCopy) else kind(copy.node)
