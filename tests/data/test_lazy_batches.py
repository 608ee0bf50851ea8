"""Batches that compute or load a value only when it is asked for, or that keep their data in objects."""

import random
import time
import types
from collections import UserDict
from collections.abc import Mapping

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import resumable as rs
from resumable.data.fingerprint import fingerprint, same_core
from resumable.data.lazy_batches import harmless_fingerprint
from resumable.data.passes import count_samples
from resumable.distributed.seeding import seed_host
from tests.support import protected, resuming
from tests.support.cases import exhaustive
from tests.support.ranks import on_ranks, rank


def augmented(rows):
    return rows + torch.randn(4) + random.random()


class AugmentedAtEachRead(Mapping):
    def __init__(self, rows):
        self.rows = torch.stack(rows)

    def __iter__(self):
        return iter(["x"])

    def __len__(self):
        return 1

    def __getitem__(self, key):
        return augmented({"x": self.rows}[key])


class AugmentedOnce(AugmentedAtEachRead):
    def __getitem__(self, key):
        if key not in vars(self):
            setattr(self, key, super().__getitem__(key))
        return getattr(self, key)


class WithUnreadableValue(AugmentedAtEachRead):
    def __iter__(self):
        return iter(["video", "x"])

    def __getitem__(self, key):
        if key == "video":
            raise ImportError("There is no decoder.")
        return {"x": self.rows}[key]


class AugmentsInPlace:
    def __init__(self, rows):
        super().__init__(x=torch.stack(rows))
        self.done = set()

    def __getitem__(self, key):
        if key not in self.done:
            self[key] = augmented(super().__getitem__(key))
            self.done.add(key)
        return super().__getitem__(key)


class AugmentingDict(AugmentsInPlace, dict):
    pass


class AugmentingUserDict(AugmentsInPlace, UserDict):
    pass


class WithOwnGenerator(AugmentedAtEachRead):
    def __init__(self, rows):
        super().__init__(rows)
        self.generator = random.Random(random.getrandbits(32))

    def __getitem__(self, key):
        return {"x": self.rows}[key] + self.generator.random()


def behind_a_proxy(rows):
    return types.MappingProxyType(AugmentedOnce(rows))


class Rows(IterableDataset):
    def __iter__(self):
        return iter(resuming.rows())


KINDS = [
    AugmentedAtEachRead,
    AugmentedOnce,
    WithUnreadableValue,
    AugmentingDict,
    AugmentingUserDict,
    WithOwnGenerator,
    behind_a_proxy,
]
EVERY_KIND = pytest.mark.parametrize("kind", KINDS)
# Each save forks, so `make test` trains on these alone. Every kind's fingerprint is tested further down.
TRAINED_KINDS = pytest.mark.parametrize(
    "kind", [kind if kind in (AugmentedAtEachRead, AugmentedOnce) else exhaustive(kind) for kind in KINDS]
)


def loss(model, batch):
    return model(batch["x"]).square().mean()


@pytest.mark.slow
@TRAINED_KINDS
@pytest.mark.parametrize("data", [resuming.rows, Rows])
def test_fit_is_exact(tmp_path, kind, data):
    def script(path, stops):
        train = rs.Loader(data(), batch_size=2, collate_fn=kind)
        valid = rs.Loader(resuming.rows(4), batch_size=2, collate_fn=kind)
        return resuming.fitting(path, stops, make_loss=lambda: loss, train=train, valid=valid)

    resuming.assert_exact(script, tmp_path)


@pytest.mark.slow
@TRAINED_KINDS
@pytest.mark.parametrize("is_generator", [False, True])
def test_a_protected_loop_is_exact(tmp_path, kind, is_generator):
    def script(path):
        run = rs.protect(path, seed=1, resume=True)
        model = resuming.small_model()
        optimizer = torch.optim.Adam(model.parameters())
        loader = DataLoader(resuming.rows(), batch_size=4, collate_fn=kind)
        for _ in run.loop(range(2)):
            for batch in run.loop((each for each in loader) if is_generator else loader):
                optimizer.zero_grad()
                loss(model, batch).backward()
                optimizer.step()
        return model.state_dict()

    protected.assert_exact(script, tmp_path)


class OwnRows(IterableDataset):
    def __iter__(self):
        return iter(resuming.rows()[rank() :: 2])


class Graphs:
    def __init__(self, rows):
        self.x = torch.stack(rows)

    def __getitem__(self, key):
        return getattr(self, key)


def rows_trained_on(path, kind):
    def with_time(rows):
        return {"lazy": kind(rows), "loaded_at": time.perf_counter()}

    seen = []
    with rs.Run(path, seed=1) as run:
        model, _ = run.prepare(resuming.small_model, lambda model: torch.optim.SGD(model.parameters(), 0.1))
        for step in run.steps(rs.Loader(OwnRows(), batch_size=2, collate_fn=with_time), epochs=1):
            for batch in step:
                seen += batch["lazy"]["x"].tolist()
                step.backward(loss(model, batch["lazy"]))
            step.update()
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("kind", [WithUnreadableValue, Graphs])
def test_a_stream_that_shares_itself_out_is_not_shared_again(tmp_path, kind):
    assert on_ranks(2, rows_trained_on, tmp_path, kind) == [resuming.rows()[first::2].tolist() for first in (0, 1)]


@EVERY_KIND
def test_a_fingerprint_depends_on_the_data_alone(kind):
    rows = list(resuming.rows())
    first = harmless_fingerprint(kind(rows[:2]))
    augmented(rows[0])
    assert harmless_fingerprint(kind(rows[:2])) == first
    assert not same_core(harmless_fingerprint(kind(rows[2:4])), first)


@EVERY_KIND
def test_a_fingerprint_leaves_the_batch_as_it_was(kind):
    def first_read(before):
        seed_host("test")
        batch = kind(list(resuming.rows(2)))
        before(batch)
        seed_host("step")
        return batch["x"]

    assert torch.equal(first_read(harmless_fingerprint), first_read(lambda batch: None))


def test_a_wrapper_keeps_the_fingerprint_that_stored_runs_have():
    rows = list(resuming.rows(2))
    assert harmless_fingerprint(WithUnreadableValue(rows)) == fingerprint({"x": torch.stack(rows)})


def test_a_lazy_array_is_left_unread():
    class Image:
        pixels = None

        def __array__(self, dtype=None, copy=None):
            self.pixels = np.random.rand(3)
            return self.pixels

    image = Image()
    assert harmless_fingerprint({"image": image})["extra"]["floats"]
    assert image.pixels is None


def test_a_mapping_that_iterates_over_its_rows_is_read_by_its_keys():
    class Table(UserDict):
        def keys(self):
            return self.data.keys()

        def __iter__(self):
            return iter(self.data["x"])

    assert fingerprint(Table(x=torch.arange(3))) == fingerprint({"x": torch.arange(3)})
    assert count_samples(Table(x=torch.arange(3))) == 3


def test_a_class_that_is_made_at_run_time_shows_its_private_data():
    first, second = (types.new_class("Batch")() for _ in range(2))
    first._store, second._store = torch.zeros(2), torch.ones(2)
    assert fingerprint(first) != fingerprint(second)


def test_a_librarys_mapping_is_read_as_far_as_it_can_be(tmp_path):
    np.savez(tmp_path / "batch.npz", boxes=np.array([[1], None], dtype=object), x=np.arange(5))
    with np.load(tmp_path / "batch.npz") as batch:  # It refuses to load the boxes.
        assert fingerprint(batch) == fingerprint({"x": np.arange(5)})
        assert count_samples(batch) == 5
