"""A loader's batches, their randomness, and its errors."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import ChainDataset, Subset

import resumable as rs
from tests.support import toy
from tests.support.errors import raises


class Noise:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(())])


class NoiseInBulk(Noise):
    def __getitems__(self, indices):
        return [-self[index] for index in indices]


def epochs_of(path, loader, **options):
    with toy.open_run(path, **options) as run:
        rows = torch.cat([batch for step in run.steps(loader, epochs=2) for batch in step])
    return torch.stack([epoch[epoch[:, 0].argsort()] for epoch in rows.split(12)])


def test_a_samples_randomness_depends_on_seed_epoch_and_index_alone(tmp_path):
    draws = epochs_of(tmp_path / "a", rs.Loader(Noise(), batch_size=5))
    assert torch.equal(draws, epochs_of(tmp_path / "b", rs.Loader(Subset(Noise(), range(12)), batch_size=2)))
    other = epochs_of(tmp_path / "c", rs.Loader(Noise(), batch_size=5), seed=2)
    assert len(torch.cat([draws, other])[..., 1:].unique()) == 2 * 2 * 12 * 3


def test_getitems_and_random_collation(tmp_path):
    def collate(rows):
        return torch.stack(rows) - random.random() / 2

    alone, with_workers = (
        epochs_of(tmp_path / str(count), rs.Loader(NoiseInBulk(), batch_size=5, collate_fn=collate, num_workers=count))
        for count in (0, 2)
    )
    assert torch.equal(alone, with_workers) and (alone < 0).all()


class Broken(toy.Sequences):
    def __getitem__(self, index):
        if index == 7:
            raise FileNotFoundError("7.wav")
        return super().__getitem__(index)


class BrokenInBulk(Broken):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [Broken, BrokenInBulk])
def test_a_sample_that_raises_is_named_and_can_be_mended(tmp_path, kind, workers):
    with raises(rs.SampleError, 7, "train", "FileNotFoundError", "7.wav"):
        toy.train(tmp_path, train=toy.loader(kind(augment=False), num_workers=workers), micro_batches=1)
    done = rs.read(tmp_path).progress.step
    toy.train(tmp_path, train=toy.loader(toy.Sequences(augment=False)), micro_batches=1)
    assert rs.read(tmp_path).starts[-1]["progress"]["step"] == done > 0


def test_outside_a_run_it_is_repeatable_and_leaves_the_generators_alone():
    loader, state = rs.Loader(Noise(), batch_size=5), torch.get_rng_state()
    assert torch.equal(torch.cat(list(loader)), torch.cat(list(loader)))
    assert len(loader) == 3 and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: rs.Loader(ChainDataset([]), batch_size=1, shuffle=True), ["stream_with_sampler"]),
        (lambda: rs.Loader(Noise()), ["needs_sampler", "batch_size="]),
        (lambda: rs.Loader(Noise(), toy.loader().sampler), ["sampler_size", 12, 23]),
        (lambda: rs.Loader(Noise(), [0], batch_size=1, shuffle=True), ["order_option", "shuffle"]),
        (lambda: rs.Loader(Noise(), batch_sampler=[[0]], batch_size=1), ["order_option", "batch_size"]),
        (lambda: rs.Loader(Noise(), (index for index in [0]), batch_size=1), ["needs_sampler", "generator"]),
    ],
)
def test_mistakes_are_named(make, expected):
    with raises(*expected):
        make()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.bfloat16, torch.uint16, torch.complex64])
def test_tensors_are_batched_as_a_dataloader_would(dtype):
    rows = torch.arange(60).reshape(2, 3, 10).permute(2, 1, 0).to(dtype)
    pairs = torch.utils.data.TensorDataset(rows, torch.arange(10))
    nested = torch.utils.data.Subset(torch.utils.data.Subset(pairs, torch.tensor([9, 2, 4, 7, 0])), [4, 1, 2])
    for data in rows, pairs, nested, torch.utils.data.Subset(pairs, [-1, 3]):
        ours = rs.Loader(data, batch_size=4)
        theirs = list(torch.utils.data.DataLoader(data, batch_sampler=list(ours.sampler)))
        assert rs.bundle.digest(list(ours)) == rs.bundle.digest(theirs)
        assert [batch[0].stride() for batch in ours] == [batch[0].stride() for batch in theirs]
    with raises(rs.SampleError, 1, "train", "IndexError"):
        list(rs.Loader(torch.utils.data.Subset(pairs, [0, 10]), batch_size=2))


def test_a_subset_of_tensors_is_read_as_it_is_now():
    subset = torch.utils.data.Subset(torch.arange(10), [0, 1])
    loader = rs.Loader(subset, batch_size=2)
    subset.indices = [8, 9]
    assert sorted(next(iter(loader)).tolist()) == [8, 9]
    subset.indices = torch.tensor([[0, 1, 2], [1, 2, 3]])  # Windows.
    assert sorted(next(iter(loader)).tolist()) == subset.indices.tolist()


def test_a_batch_from_a_worker_has_its_values_and_its_shared_memory():
    def collate(rows):
        large, small = torch.arange(100_000.0), torch.arange(6, dtype=torch.bfloat16)
        return {"large": large, "empty": torch.empty(0, 3), "small": small, "view": small[1::2]}

    (batch,) = rs.Loader([0], batch_size=1, collate_fn=collate, num_workers=1)
    assert rs.bundle.digest(batch) == rs.bundle.digest(collate(None))
    batch["small"] += 1
    assert batch["view"].tolist() == [2, 4, 6]
