"""Ranks that are slow, that disagree, or whose number changes."""

import time

import pytest
import torch
from torch import nn

import resumable as rs
from tests.support import toy
from tests.support.errors import all_fail, in_order
from tests.support.ranks import attempt, on_ranks, rank


def wider():
    model = toy.Net()
    model.unused = nn.Linear(3, 4)
    return model


def with_dropout_only(path, stop_at=None):
    def model():
        net = toy.Net().double()
        net.norm = nn.Identity()
        return net

    def loss(model, batch):
        return toy.loss(model, {**batch, "frames": batch["frames"].double()})

    toy.train(path, model=model, loss=loss, micro_batches=None if stop_at != 2 else 3, stop_at=stop_at)


@pytest.mark.slow
def test_another_number_of_ranks_keeps_samples_augmentation_and_dropout(tmp_path):
    on_ranks(3, with_dropout_only, tmp_path / "stayed")
    for ranks, stop_at in (1, 2), (2, 5), (4, 7):
        assert [error.code for error in attempt(ranks, with_dropout_only, tmp_path / "moved", stop_at)] == [75] * ranks
    with_dropout_only(tmp_path / "moved")
    assert toy.samples_by_step(tmp_path / "moved") == toy.samples_by_step(tmp_path / "stayed")
    moved = rs.read(tmp_path / "moved")
    torch.testing.assert_close(moved.weights(), rs.read(tmp_path / "stayed").weights(), rtol=1e-10, atol=1e-12)
    assert "ranks changed from 1 to 2" in moved.starts[1]["notes"][0]


def slow_rank(path, slow):
    toy.train(path, before=lambda run: slow and rank() == 1 and time.sleep(0.05), save_every="0.1s", epochs=2)


@pytest.mark.slow
def test_a_slow_rank_loses_nothing_and_the_clock_is_one_ranks(tmp_path):
    for slow in False, True:
        on_ranks(2, slow_rank, tmp_path / str(slow), slow)
    assert toy.outcome(tmp_path / "True") == toy.outcome(tmp_path / "False")


def one_rank_differs(path, what):
    options = {
        "seed": {"run": {"seed": rank()}},
        "data": {"train": toy.loader(toy.Sequences(23 + rank()))},
        "epochs": {"epochs": 1 + rank()},
        "model": {"model": wider if rank() else toy.Net},
        "crash": {"before": lambda run: run.progress.step == 2 and 1 / (1 - rank())},
    }
    toy.train(path, **options[what])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("what", "expected"),
    [
        ("seed", ["ranks_differ", in_order("seed", 0, 1)]),
        ("data", ["ranks_differ", in_order("data.samples", 23, 24)]),
        ("epochs", ["ranks_differ", in_order("epochs", 1, 2)]),
        ("model", ["ranks_differ", "model"]),
        ("crash", [Exception, "division by zero"]),
    ],
)
def test_every_rank_hears_what_is_wrong_with_one(tmp_path, what, expected):
    all_fail(2, expected, one_rank_differs, tmp_path, what, timeout=60)


def in_a_folder_of_its_own(path):
    toy.train(path / f"started at {rank()}")


@pytest.mark.slow
def test_ranks_that_name_different_folders_are_told_so(tmp_path):
    all_fail(2, ["folder_not_shared"], in_a_folder_of_its_own, tmp_path, timeout=60)


def in_own_group(path):
    torch.distributed.init_process_group("gloo")
    toy.train(path, max_steps=2)
    torch.distributed.all_reduce(count := torch.ones(()))
    return count.item()


@pytest.mark.slow
def test_the_users_process_group_is_used_and_left_open(tmp_path):
    assert on_ranks(2, in_own_group, tmp_path) == [2, 2]
    assert rs.read(tmp_path).starts[0]["environment"]["ranks"] == 2
