"""Moving batches of any build to the device, early and without changing them."""

import argparse
import collections
import dataclasses
import types
from collections.abc import Mapping

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence

import resumable as rs
from resumable.data.device_transfer import BatchMover
from resumable.devices.upload import Uploader
from tests.devices import jobs
from tests.support import toy
from tests.support.devices import DEVICE, waits

pytestmark = pytest.mark.accelerator

LARGE = 100_000


class Attributes(dict):
    def __getattr__(self, name):
        return self[name]


class OwnDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class ReadOnly(Mapping):
    def __init__(self, **items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Plain:
    def __init__(self, x):
        self.x = x


class WithSlots:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x


class MovesInPlace(Plain):
    def to(self, device):
        self.x = self.x.to(device)


class Frozen(dict):
    def __setitem__(self, key, item):
        raise TypeError("It is frozen.")

    def __copy__(self):
        return Frozen(self)


class Wrapper:
    def __init__(self, x):
        self.inner = {"x": x}

    def __getattr__(self, name):
        return self.inner[name]


@dataclasses.dataclass(slots=True)
class SlottedBase:
    x: torch.Tensor


@dataclasses.dataclass(slots=True)
class Slotted(SlottedBase):
    text: str = ""


@dataclasses.dataclass(frozen=True)
class Derived:
    y: torch.Tensor
    x: torch.Tensor = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "x", self.y)


Pair = collections.namedtuple("Pair", "x lengths")
BY_ATTRIBUTE = {
    "attributes": lambda x: Attributes(x=x),
    "own dict": lambda x: OwnDict(x=x),
    "namespace": lambda x: types.SimpleNamespace(x=x),
    "arguments": lambda x: argparse.Namespace(x=x),
    "plain": Plain,
    "wrapper": Wrapper,
    "inherited slots": Slotted,
    "slots": WithSlots,
    "in place": MovesInPlace,
    "dataclass": Derived,
    "named tuple": lambda x: Pair(x, ["text", None]),
}
BY_KEY = {
    "dict": lambda x: {"x": x},
    "frozen": lambda x: Frozen(x=x),
    "ordered": lambda x: collections.OrderedDict(x=x),
    "default": lambda x: collections.defaultdict(list, x=x),
    "user dict": lambda x: collections.UserDict(x=x),
    "read-only": lambda x: ReadOnly(x=x),
    "proxy": lambda x: types.MappingProxyType({"x": x}),
}


def moved(batch, keep_on_host=()):
    return BatchMover(torch.device(DEVICE, 0), keep_on_host, is_from_workers=False).move(batch)


@pytest.mark.parametrize("size", [3, LARGE])
@pytest.mark.parametrize("name", [*BY_ATTRIBUTE, *BY_KEY])
def test_a_batch_keeps_its_type_and_the_hosts_copy_stays(name, size):
    def part(batch):
        return batch.x if name in BY_ATTRIBUTE else batch["x"]

    values = torch.rand(size)
    batch = (BY_ATTRIBUTE | BY_KEY)[name](values)
    result = moved(batch)
    assert type(result) is type(batch)
    assert part(result).device.type == DEVICE
    assert torch.equal((part(result) + 0).cpu(), values)
    assert part(batch) is values or hasattr(type(batch), "to")


def test_tensors_are_found_at_any_depth_but_not_in_other_objects():
    tokenizer = Plain(torch.ones(1))
    packed = pack_sequence([torch.ones(2, 1)])
    result = moved([{"deep": (Derived(torch.ones(1)), "text")}, tokenizer, packed, torch.ones(1).expand(LARGE)])
    assert not result[0]["deep"][0].y.is_cpu and result[0]["deep"][1] == "text"
    assert result[1] is tokenizer
    assert not result[2].data.is_cpu and result[2].batch_sizes.is_cpu
    assert result[3].sum() == LARGE


@pytest.mark.parametrize(
    ("batch", "kept"),
    [
        ({"x": torch.ones(1), "lengths": torch.ones(1)}, "lengths"),
        (Pair(torch.ones(1), torch.ones(1)), "lengths"),
        ([torch.ones(1), torch.ones(1)], 1),
        ([torch.ones(1), torch.ones(1)], -1),
    ],
)
def test_a_named_part_stays_on_the_host(batch, kept):
    result = moved(batch, [kept])
    assert [part.is_cpu for part in (result.values() if isinstance(result, dict) else result)] == [False, True]


def test_a_named_part_of_a_batch_that_moves_itself_stays_on_the_host():
    assert moved(MovesInPlace(torch.ones(1)), ["x"]).x.is_cpu


def test_a_pinned_buffer_may_be_filled_again_at_once():
    buffer = torch.ones(LARGE).pin_memory()
    mover = BatchMover(torch.device(DEVICE, 0), (), is_from_workers=False)
    mover.start(buffer)
    buffer.zero_()
    assert mover.move(buffer).sum() == LARGE


@pytest.mark.gpu
def test_lengths_on_the_device_get_advice(tmp_path):
    def train(path, **options):
        def loss(model, batch):
            return model(pack_padded_sequence(batch["x"], batch["lengths"], batch_first=True).data).mean()

        data = rs.Loader([{"x": torch.ones(3, 4), "lengths": 2}] * 4, batch_size=2, **options)
        with jobs.open_run(path) as run:
            run.fit(jobs.model, loss, train=data, valid=data)

    with pytest.raises(RuntimeError, match="keep_on_host"):
        train(tmp_path / "moved")
    train(tmp_path / "kept", keep_on_host=["lengths"])


@pytest.mark.parametrize(("workers", "expected"), [(1, [2, 3, 3, 5, 6, 6]), (0, [1, 2, 3, 4, 5, 6])])
def test_with_workers_the_next_batch_travels_during_the_step(tmp_path, monkeypatch, workers, expected):
    """But never into the next epoch, whose data may depend on the rest of this step."""
    uploads = []
    start = Uploader.start
    monkeypatch.setattr(Uploader, "start", lambda self, tensor: uploads.append(1) or start(self, tensor))
    data = torch.arange(3.0)[:, None].repeat(1, LARGE)
    loader = rs.Loader(data, batch_size=1, num_workers=workers)
    uploads_by_update = []
    totals = []
    with jobs.open_run(tmp_path) as run:
        model, _ = run.prepare(nn.Linear(LARGE, 1), jobs.sgd)
        for step in run.steps(loader, epochs=2):
            for batch in step:
                totals.append(batch.sum())
                step.backward(model(batch).tanh().mean())
            step.update()
            uploads_by_update.append(len(uploads))
    assert uploads_by_update == expected
    assert sorted(total.item() / LARGE for total in totals) == [0, 0, 1, 1, 2, 2]


def test_a_large_batch_is_moved_without_a_wait():
    with waits() as found:
        moved({"x": torch.rand(LARGE), "y": torch.rand(3)})
    assert found == []


class NoiseFromDevice(toy.Sequences):
    def __getitem__(self, index):
        index, frames = super().__getitem__(index)
        return index, frames + 0.1 * torch.randn(frames.shape, device=DEVICE).cpu()


def collate_on_device(samples):
    batch = toy.collate(samples)
    frames = batch["frames"].to(DEVICE)
    return batch | {"frames": frames + 0.1 * torch.randn_like(frames)}


def test_augmenting_on_the_device_resumes_exactly(tmp_path):
    for name, stop_at in ("unbroken", None), ("stopped", "every step"):
        data = rs.Loader(NoiseFromDevice(12), batch_size=2, collate_fn=collate_on_device)
        toy.with_stops(toy.train, tmp_path / name, train=data, stop_at=stop_at, epochs=2)
    assert toy.outcome(tmp_path / "stopped") == toy.outcome(tmp_path / "unbroken")
