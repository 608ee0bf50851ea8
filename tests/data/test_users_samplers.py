"""Samplers and loaders that are not ours, beyond what every source is tested for."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import data

import resumable as rs
from tests.support import resuming, sources, toy
from tests.support.errors import all_fail, raises
from tests.support.ranks import on_ranks, rank
from tests.support.sources import Numbers


class Recording(Numbers):
    def __init__(self):
        self.reads = []

    def __getitem__(self, index):
        self.reads.append(index)
        return super().__getitem__(index)


def test_a_resume_reads_no_earlier_sample(tmp_path):
    def script(dataset, stop_at):
        sources.train(tmp_path, lambda done: rs.Loader(dataset, range(26), batch_size=2), stop_at=stop_at, epochs=1)

    with toy.preempted():
        script(Numbers(), 5)
    script(dataset := Recording(), None)
    assert dataset.reads[:6] == list(range(20, 26))


class Endless(data.Sampler):
    def __iter__(self):
        while True:
            yield from torch.randperm(12).tolist()


@pytest.mark.parametrize("make", [Endless, lambda: data.RandomSampler(range(12), True, 10**30)])
def test_an_endless_sampler_resumes(tmp_path, make):
    def script(path, stops):
        train = data.DataLoader(resuming.rows(), 1500, sampler=make())  # So that it is run several times.
        resuming.fitting(path, stops, train=train, valid=None, validate_every=None)

    resuming.assert_exact(script, tmp_path)


def test_weights_that_training_changes_are_saved(tmp_path):
    def script(path, stops):
        sampler = data.WeightedRandomSampler(torch.ones(12), 12)

        def loss(model, batch):
            sampler.weights[random.randrange(12)] *= 5
            return resuming.square(model, batch)

        train = data.DataLoader(resuming.rows(), 2, sampler=sampler)
        resuming.fitting(path, stops, make_loss=lambda: loss, train=train, valid=None, validate_every=None, max_steps=9)

    resuming.assert_exact(script, tmp_path)


def test_weights_that_have_changed_back_are_saved(tmp_path):
    def script(path, stops):
        sampler = data.WeightedRandomSampler(torch.ones(12), 12)
        batches = itertools.count()

        def loss(model, batch):
            number = next(batches)
            if number in (0, 6):  # In the first steps of the first two epochs.
                sampler.weights[0] = 1000 if number == 0 else 1
            return resuming.square(model, batch)

        train = data.DataLoader(resuming.rows(), 2, sampler=sampler)
        resuming.fitting(path, stops, make_loss=lambda: loss, train=train, valid=None, validate_every=None, max_steps=9)

    resuming.assert_exact(script, tmp_path)


def test_the_runs_seed_decides_the_order(tmp_path, files):
    for seed in 1, 2:
        sources.train(tmp_path / str(seed), lambda done: sources.SOURCES["weighted"](files, 0), {"seed": seed})
    assert sources.steps_of(tmp_path / "1") != sources.steps_of(tmp_path / "2")


def test_a_sample_that_is_drawn_twice_is_augmented_twice():
    (batch,) = rs.Loader(Numbers(), [3, 3, 3], batch_size=3)
    assert len(set(batch["x"].tolist())) == 3


def test_indices_may_be_of_any_type(tmp_path):
    class Scaled(data.Dataset):
        def __getitem__(self, key):
            return resuming.rows()[key[0]] * key[1]

    def script(path, stops):
        loader = data.DataLoader(Scaled(), 2, sampler=list(itertools.product(range(4), (0.5, 1.0))))
        resuming.fitting(path, stops, train=loader, valid=loader)

    resuming.assert_exact(script, tmp_path)


def test_a_loader_whose_items_are_batches_weighs_them_by_their_size(tmp_path):
    rows = resuming.rows(5)
    by_lists = data.DataLoader(rows, batch_size=None, sampler=data.BatchSampler(range(5), 4, False))
    with toy.open_run(tmp_path) as run:
        scores = run.validate(nn.Identity(), lambda model, batch: batch.double().mean(), by_lists)
    assert scores["valid/loss"] == pytest.approx(rows.double().mean().item(), rel=1e-12)


def test_validation_keeps_to_a_samplers_subset(tmp_path):
    loader = data.DataLoader(Numbers(), 2, sampler=data.SubsetRandomSampler([9, 2, 20, 9]), drop_last=True)
    seen = []
    with toy.open_run(tmp_path) as run:
        run.validate(nn.Linear(1, 1), sources.loss, loader, lambda numbers: seen.extend(map(int, numbers)) or {})
    assert seen == [2, 9, 20]


class FromEntropy(data.Sampler):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(26))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"sampler": FromEntropy(), "batch_size": 2}, ["unrepeatable_sampler", "FromEntropy"]),
        ({"batch_sampler": [1, 2]}, ["bad_batch_sampler", "batch_size"]),
        ({"sampler": [1], "batch_size": 2, "drop_last": True}, ["too_few_samples", "drop_last"]),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(tmp_path, options, expected):
    with raises(*expected):
        sources.train(tmp_path, lambda done: rs.Loader(Numbers(), **options))


def by_local_rank(path, engine):
    sources.train(path, lambda done: rs.Loader(Numbers(), range(rank() % 2, 26, 2), batch_size=2), {"engine": engine})


@pytest.mark.slow
def test_sharing_that_does_not_suit_the_run_is_refused(tmp_path):
    all_fail(3, ["ranks_share_samples", 0, 2], by_local_rank, tmp_path / "a", "ddp")
    all_fail(2, ["depends_on_ranks", "sampler"], by_local_rank, tmp_path / "b", "elastic")


def test_a_sampler_that_returns_itself_is_not_started_again():
    class Long(sources.Remembering):
        def __iter__(self):
            self.order = iter(range(5000))
            return self

    assert torch.cat(list(itertools.islice(rs.Loader(range(5000), Long(), batch_size=999), 9))).tolist() == [
        *range(5000)
    ]


def test_a_batch_size_that_would_reorder_the_epoch_cannot_change_in_it(tmp_path):
    def loader(done):
        size = 4 if done else 2
        return rs.Loader(Numbers(), sorted(range(26), key=lambda index: index % size), batch_size=size)

    with toy.preempted():
        sources.train(tmp_path, loader, stop_at=2)
    with raises(rs.SettingsChanged, "data", "repeat"):
        sources.train(tmp_path, loader, {"may_change": ["batch_size"]})


def test_torchdatas_loader_changes_its_batch_size_and_drops_nothing_in_validation(tmp_path):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def loader(done):
        return StatefulDataLoader(Numbers(), 4 if done else 1, shuffle=True, drop_last=True)

    toy.with_stops(sources.train, tmp_path, loader, {"may_change": ["batch_size"]}, 1, loader, epochs=1)
    sources.assert_each_sample_once(tmp_path, epochs=1)
    assert rs.read(tmp_path).history("valid/count")[-1][1] == 26


class Key:
    """Its `repr` does not tell one from another."""

    def __init__(self, number):
        self.number = number

    def __repr__(self):
        return "Key"


class ByKey(Numbers):
    def __getitem__(self, key):
        return super().__getitem__(key.number)


def by_keys(path):
    def loader(done):
        return data.DataLoader(ByKey(), 2, sampler=[Key(number) for number in range(rank(), 26, 2)])

    sources.train(path / "keys", loader, make_valid=loader, epochs=1)
    sources.train(path / "own data", lambda done: data.DataLoader(sources.own_part(), 2), epochs=1)


@pytest.mark.slow
def test_ranks_are_told_apart_by_what_their_indices_and_their_data_hold(tmp_path):
    on_ranks(2, by_keys, tmp_path)
    for name in "keys", "own data":
        sources.assert_each_sample_once(tmp_path / name, epochs=1)
    assert rs.read(tmp_path / "keys").history("valid/count")[-1][1] == 26


def test_a_loader_that_only_keeps_its_workers_is_rebuilt(tmp_path):
    class Repeating:
        def __init__(self, sampler):
            self.sampler = sampler

        def __iter__(self):
            while True:
                yield from self.sampler

    class ManyEpochs(data.DataLoader):
        def __init__(self):
            super().__init__(Numbers(), 2, shuffle=True)
            vars(self)["batch_sampler"] = Repeating(self.batch_sampler)
            self.iterator = super().__iter__()

        def __iter__(self):
            return itertools.islice(self.iterator, 13)

    toy.with_stops(sources.train, tmp_path / "run", lambda done: ManyEpochs(), stop_at=9)
    sources.assert_each_sample_once(tmp_path / "run")
    with raises("unrepeatable_stream", "ManyEpochs"):
        sources.train(tmp_path / "wrapped", lambda done: sources.Prefetcher(ManyEpochs()))
