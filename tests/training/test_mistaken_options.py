"""A mistake in the options is named, and leaves the folder free."""

import pytest
import torch
from torch import nn

import resumable as rs
from tests.support import toy
from tests.support.errors import raises


def test_deterministic_kernels_can_be_turned_off(tmp_path):
    def loss(model, batch):
        assert not torch.are_deterministic_algorithms_enabled()
        return toy.loss(model, batch)

    toy.train(tmp_path, loss=loss, run={"deterministic": False})
    assert rs.read(tmp_path).starts[-1]["environment"]["deterministic"] is False


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"run": {"engine": "magic"}}, ["unknown_engine", "magic"]),
        ({"run": {"precision": "fp8"}}, ["unknown_precision", "fp8"]),
        ({"epoch": 3}, ["unknown_option", "epoch"]),
        ({"epochs": 0}, [ValueError, "epochs"]),
        ({"save_every": "soon"}, ["bad_time", "save_every", "soon"]),
        ({"monitor": "loss"}, ["bad_monitor", "valid/loss"]),
        ({"early_stop": 3}, ["bad_early_stop", "rs.EarlyStop"]),
        ({"early_stop": rs.EarlyStop(), "valid": None}, ["needs_score"]),
        ({"train": torch.utils.data.TensorDataset(torch.ones(1))}, ["not_a_loader", "rs.Loader"]),
        ({"optimizer": toy.adamw(toy.Net())}, ["needs_factory", "optimizer"]),
        ({"optimizer": lambda _: toy.adamw(toy.Net())}, ["foreign_parameter"]),
        ({"model": lambda: nn.LazyLinear(2), "run": {"engine": "fsdp"}}, ["lazy_model"]),
    ],
)
def test_a_mistake_is_named_and_leaves_the_folder_free(tmp_path, options, expected):
    with raises(*expected):
        toy.train(tmp_path, **options)
    toy.train(tmp_path, run={"resume": False}, max_steps=1)
