"""Whatever changes in an object comes back in a newly built one, through a real bundle and with no pickle."""

import collections
import dataclasses
import datetime
import enum
import random
import sys
import types

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import resumable as rs
from resumable.objects.baseline import Baseline
from resumable.objects.snapshot import Snapshot
from resumable.objects.walk import Scope

Pair = collections.namedtuple("Pair", "left right")


class Colour(enum.Enum):
    RED = 1


class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@dataclasses.dataclass(frozen=True, slots=True)
class Sealed:
    content: object


class Finalized:
    def __del__(self):
        pass


class Marked(torch.Tensor):
    pass


def baseline_of(root):
    baseline = Baseline()
    baseline.add("root", root, Scope())
    return baseline


def carried_over(folder, build, change, edit=lambda packed: None):
    """Change one object, and restore that into another. Returns both, and the paths that were lost."""
    original = build()
    baseline = baseline_of(original)
    change(original)
    packer = baseline.packer({})
    assert not packer.findings.unstorable
    rs.bundle.save(folder / "bundle", packer.packed())
    packed = rs.bundle.load(folder / "bundle")
    edit(packed)
    rebuilt = build()
    lost = baseline_of(rebuilt).restore(packed, {}, torch.device("cpu")).lost
    return original, rebuilt, lost


def outline(value, numbers=None):
    """Types, values, layouts, and which things are one and the same, in a form that `==` compares."""
    numbers = {} if numbers is None else numbers
    if isinstance(value, tuple):
        return type(value), [outline(item, numbers) for item in value]
    mutable = (Box, Sealed, types.SimpleNamespace, dict, list, set, collections.deque, torch.Tensor, np.ndarray)
    if not isinstance(value, (*mutable, random.Random, np.random.Generator, np.random.RandomState, torch.Generator)):
        return type(value), repr(value)
    if id(value) in numbers:
        return numbers[id(value)]
    numbers[id(value)] = len(numbers)
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.stride(), repr(value.tolist()), value.requires_grad
    if isinstance(value, np.ndarray):
        return value.dtype, value.strides, value.tolist()
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return repr(value.__getstate__() or value.bit_generator.state)
    if isinstance(value, torch.Generator):
        return value.get_state().tolist()
    if isinstance(value, set):
        return sorted(map(repr, value))
    if isinstance(value, Sealed):
        return Sealed, outline(value.content, numbers)
    if isinstance(value, Box | types.SimpleNamespace):
        return type(value), [(name, outline(item, numbers)) for name, item in sorted(vars(value).items())]
    items = value.items() if isinstance(value, dict) else value
    extras = getattr(value, "maxlen", None), getattr(value, "default_factory", None)
    return type(value), extras, [outline(item, numbers) for item in items]


NEW_VALUES = [
    lambda: 7,
    lambda: float("nan"),
    lambda: "text",
    lambda: None,
    lambda: np.float32(0.1),
    lambda: Colour.RED,
    lambda: datetime.datetime(2020, 1, 2, 3, 4),
    lambda: range(1, 9, 2),
    lambda: torch.arange(6.0).reshape(2, 3).T,
    lambda: torch.ones(2, dtype=torch.bfloat16),
    lambda: torch.ones(1).expand(3),
    lambda: torch.ones(2, requires_grad=True),
    lambda: torch.ones(2).as_subclass(Marked),
    lambda: np.asfortranarray(np.arange(6).reshape(2, 3)),
    lambda: random.Random(1),
    lambda: np.random.Generator(np.random.Philox(1)),
    lambda: np.random.RandomState(1),
    lambda: torch.Generator().manual_seed(1),
    lambda: [1, [2]],
    lambda: {(1, 2): [], "$": 0},
    lambda: {1, 2},
    lambda: collections.deque([1], maxlen=2),
    lambda: collections.defaultdict(list),
    lambda: collections.Counter("aab"),
    lambda: Pair(1, [2]),
    lambda: Box(inner=Box()),
    lambda: Sealed([1]),
    lambda: types.SimpleNamespace(count=1),
]


def built():
    shared = [1]
    inner = Box(shared=shared, values=torch.zeros(3), array=np.zeros(2), generator=random.Random(0))
    return Box(inner=inner, shared=shared, table={"list": [], "pair": (shared, {})}, count=0)


def reachable(root):
    found = [root]
    for value in found:
        inner = vars(value) if isinstance(value, Box) else value
        items = inner.values() if isinstance(inner, dict) else inner if isinstance(inner, list | tuple) else ()
        found += [item for item in items if not any(item is each for each in found)]
    return found


def apply_edits(root, edits):
    for target_number, source_number, is_new, name, deletes in edits:
        things = reachable(root)
        target = things[target_number % len(things)]
        value = NEW_VALUES[source_number % len(NEW_VALUES)]() if is_new else things[source_number % len(things)]
        entries = vars(target) if isinstance(target, Box) else target
        if isinstance(entries, dict) and deletes:
            entries.pop(name, None)
        elif isinstance(entries, dict):
            entries[name] = value
        elif isinstance(target, list):
            target[:] = target[1:] if deletes else [*target, value]
        elif isinstance(target, np.ndarray) or (type(target) is torch.Tensor and target.is_contiguous()):
            (target if isinstance(target, np.ndarray) else target.data)[...] += 1
        elif isinstance(target, random.Random):
            target.random()


NAMES = st.sampled_from(["inner", "shared", "count", "list", "new"])
EDITS = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40), st.booleans(), NAMES, st.booleans()), max_size=12)


@given(EDITS)
def test_any_changes_come_back_with_their_types_and_identities(tmp_path_factory, edits):
    original, rebuilt, lost = carried_over(tmp_path_factory.mktemp("a"), built, lambda root: apply_edits(root, edits))
    assert not lost and outline(rebuilt) == outline(original)


@settings(max_examples=100)
@given(st.lists(st.tuples(EDITS, st.booleans()), max_size=5))
def test_a_snapshot_takes_back_any_changes_whatever_was_kept_before(steps):
    root = built()
    snapshot = Snapshot(lambda: ([("root", root)], Scope()))
    for edits, is_skipped in steps:
        before = outline(root)
        snapshot.take()
        apply_edits(root, edits)
        if is_skipped:
            snapshot.put_back()
            assert outline(root) == before


@pytest.mark.parametrize("make", NEW_VALUES)
def test_each_kind_of_new_value(tmp_path, make):
    original, rebuilt, _ = carried_over(tmp_path, Box, lambda root: setattr(root, "value", make()))
    assert outline(rebuilt) == outline(original)


def test_views_go_on_sharing_their_memory(tmp_path):
    def change(root):
        flat = torch.arange(8.0)
        root.views = [flat, flat[2:].view(2, 3).T, root.first[1:]]

    _, rebuilt, _ = carried_over(tmp_path, lambda: Box(first=torch.zeros(3)), change)
    flat, matrix, tail = rebuilt.views
    flat += 10
    rebuilt.first += 1
    assert matrix.tolist() == [[12, 15], [13, 16], [14, 17]] and tail.tolist() == [1, 1]


def test_a_slice_does_not_store_the_tensor_that_it_is_from():
    root = Box()
    baseline = baseline_of(root)
    root.hidden = torch.zeros(4, 100, 2)[:, -1]
    assert [block.numel() for block in baseline.packer({}).packed()["blocks"]] == [8]


@pytest.mark.parametrize(
    "name", ["subprocess:Popen", "this:Anything", f"{__name__}:Finalized", "torch.serialization:_opener"]
)
def test_a_checkpoint_cannot_choose_a_class_that_the_script_would_not_make(tmp_path, name):
    def edit(packed):
        packed["objects"][0]["class"] = name

    _, rebuilt, lost = carried_over(tmp_path, Box, lambda root: setattr(root, "value", Box()), edit)
    assert lost == ["root.value"] and not vars(rebuilt) and "this" not in sys.modules


def test_no_constructor_runs(tmp_path):
    made = []

    class Counted:
        def __new__(cls):
            made.append("new")
            return super().__new__(cls)

        def __setattr__(self, name, value):
            made.append("set")
            super().__setattr__(name, value)

    def change(root):
        root.value = Counted()
        root.value.size = 3

    _, rebuilt, _ = carried_over(tmp_path, Box, change)
    assert type(rebuilt.value) is Counted and rebuilt.value.size == 3 and made == ["new", "set"]
