"""The sloppy-resume study withholds what it says, and nothing else."""

import functools
import random
from argparse import Namespace

import pytest
import torch

import resumable as rs
from experiments.studies import sloppy_resume
from tests.support import toy


class Noise(torch.utils.data.Dataset):
    """Notes each sample that is read, and what it drew."""

    def __init__(self):
        self.order, self.draws = [], []

    def __len__(self):
        return 6

    def __getitem__(self, index):
        self.order.append(index)
        self.draws.append((random.random(), torch.rand(()).item()))
        return torch.randn(40, 81), index


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """Six steps of two samples, in epochs of three steps. The preemption comes one step into the second epoch."""

    @functools.cache
    def train(withhold, preempt_every=4):
        out, data = str(tmp_path_factory.mktemp("run")), {"train": Noise(), "valid": Noise(), "test": Noise()}
        options = {"steps": 6, "batch_size": 2, "preempt_every": preempt_every, "withhold": withhold}
        args = Namespace(seed=1, resume=True, out=out, **options)
        assert toy.with_stops(sloppy_resume.launch, args, data) == (2 if preempt_every else 1)
        return data["train"].order, data["train"].draws, rs.read(out)

    return train


def test_an_exact_resume_has_the_bits_of_an_unbroken_run(train):
    (*ours, resumed), (*theirs, unbroken) = train("nothing"), train("nothing", 0)
    assert (ours, resumed.digest()) == (theirs, unbroken.digest())


def test_each_kind_of_carelessness_loses_its_own_part(train):
    order, draws, exact = train("nothing")
    assert train("position")[:2] == (order[:8] + order[6:10], draws)
    assert train("random")[:2] == (order, draws[:8] + draws[:4]) != (order, draws)
    *data, careless = train("optimizer")
    assert data == [order, draws] and careless.history("train/lr") == exact.history("train/lr")
    ours, theirs = careless.history("train/loss"), exact.history("train/loss")
    assert ours[:5] == theirs[:5] and ours[5] != theirs[5]
