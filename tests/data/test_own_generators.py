"""Random generators that a data set, a transform or a collate function owns."""

import functools
import random
import sys
import types

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset, get_worker_info

import resumable as rs
from samplers import Mixture
from tests.support import toy
from tests.support.cases import exhaustive, slow
from tests.support.ranks import on_ranks
from tests.support.resuming import assert_exact, fitting, square

SIZE = 8
GLOBAL = np.random.default_rng(0)


class Noise:
    """A transform with a generator of each kind."""

    def __init__(self):
        self.draws = [random.Random(0).random, np.random.default_rng(0).random, np.random.RandomState(0).rand]
        self.torchs = torch.Generator()

    def __call__(self, _=None):
        return torch.tensor(
            [*(draw() for draw in self.draws), torch.rand((), generator=self.torchs, dtype=torch.float64)]
        ).float()


class Noisy:
    def __init__(self):
        self.transforms = {"train": [Noise()]}

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return self.transforms["train"][0]()


class MadeOnFirstUse(Noisy):
    def __getitem__(self, index):
        if not hasattr(self, "noise"):
            self.noise = Noise()
        return self.noise()


class MadeForEachEpoch(Noisy):
    def set_epoch(self, epoch):
        self.__init__()


class InBatches(Noisy):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class WithGlobal(Noisy):
    def __getitem__(self, index):
        return torch.tensor(GLOBAL.random(4)).float()


def collating(noise, samples):
    return torch.stack([noise() for _ in samples])


LOADERS = {
    "transform": lambda: (Noisy(), None),
    "made on first use": lambda: (MadeOnFirstUse(), None),
    "made for each epoch": lambda: (MadeForEachEpoch(), None),
    "in batches": lambda: (InBatches(), None),
    "global": lambda: (WithGlobal(), None),
    "wrapped": lambda: (Subset(ConcatDataset([Noisy(), Noisy()]), range(4, 4 + SIZE)), None),
    "mixture": lambda: (Mixture([Noisy(), Noisy()], [1, 1], size=SIZE), None),
    "collate": lambda: (range(SIZE), functools.partial(collating, Noise())),
}


def loader_of(name, **options):
    data, collate = LOADERS[name]()
    return rs.Loader(data, batch_size=2, collate_fn=collate, **options)


def drawn(path, loader, **run):
    """Every number of two epochs, in order."""
    numbers = []
    with toy.open_run(path, **run) as opened:
        for step in opened.steps(loader, epochs=2):
            for batch in step:
                numbers += batch.flatten().tolist()
    return numbers


def training(path, stops, name):
    fitting(path, stops, train=loader_of(name))


@pytest.mark.parametrize("name", LOADERS)
def test_they_resume_exactly_and_never_repeat(tmp_path, name):
    assert_exact(training, tmp_path, name=name)
    numbers = drawn(tmp_path / "one", loader_of(name))
    assert drawn(tmp_path / "workers", loader_of(name, num_workers=2)) == numbers
    assert len({*numbers, *drawn(tmp_path / "other", loader_of(name), seed=2)}) == 2 * 2 * 4 * SIZE


def test_one_that_the_loss_shares_gives_the_same_bits_with_any_workers(tmp_path):
    def train(workers):
        data = Noisy()
        noise = data.transforms["train"][0]
        loader = rs.Loader(data, batch_size=2, num_workers=workers)
        return fitting(
            tmp_path / str(workers), train=loader, make_loss=lambda: lambda model, batch: square(model, batch * noise())
        )

    assert toy.same_bits(train(0), train(2))


def test_a_users_module_may_have_a_librarys_name(tmp_path, monkeypatch):
    module = types.ModuleType("datasets")
    module.__file__ = str(tmp_path / "datasets.py")
    monkeypatch.setitem(sys.modules, "datasets", module)
    transform = type("Transform", (Noise,), {"__module__": "datasets"})()
    assert rs.Loader(range(SIZE), batch_size=2, collate_fn=transform).has_own_generators


def test_one_that_is_left_out_goes_its_own_way(tmp_path):
    numbers = drawn(tmp_path, loader_of("transform"), leave_out="data.transforms.*.draws")
    expected = random.Random(0)
    assert numbers[:32:4] == pytest.approx([expected.random() for _ in range(2 * SIZE)][1 : SIZE + 1])


class Stream(IterableDataset):
    def __init__(self):
        self.transform = Noise()
        self.shuffler = random.Random(0)
        self.position = 0

    def __iter__(self):
        while self.position < SIZE:
            self.position += 1
            yield self.transform()
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def streaming(path, stops):
    stream = Stream()
    try:
        fitting(path, stops, train=rs.Loader(stream, batch_size=2))
    finally:
        assert stream.shuffler.getstate() == random.Random(0).getstate()


def test_a_streams_transforms_are_keyed_and_its_own_generator_is_left_alone(tmp_path):
    assert_exact(streaming, tmp_path)


class Seeds:
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return self.seen


def note_worker(number):
    info = get_worker_info()
    assert type(info.dataset) is Seeds and torch.initial_seed() == info.seed
    info.dataset.seen = info.seed


def worker_seeds(path, seed, context):
    loader = rs.Loader(
        Seeds(), batch_size=1, num_workers=2, worker_init_fn=note_worker, multiprocessing_context=context
    )
    return set(drawn(path, loader, seed=seed))


@pytest.mark.parametrize(("ranks", "context"), [(1, "fork"), slow(2, "fork"), exhaustive(1, "spawn")])
def test_a_worker_sees_the_users_data_set_and_a_seed_of_its_own(tmp_path, ranks, context):
    seeds = [each for seed in (1, 2) for each in on_ranks(ranks, worker_seeds, tmp_path / str(seed), seed, context)]
    assert len(set.union(*seeds)) == 2 * ranks * 2 * 2  # Runs, ranks, epochs and workers.
