"""A fork goes on with its parent's bits, and stands on its own."""

import contextlib
import shutil

import pytest
from torch import nn

import resumable as rs
from resumable.history import fork
from tests.support import toy
from tests.support.errors import raises
from tests.support.ranks import on_ranks

KEEP_ALL = {"save_every": 1, "keep_last": 99}


@pytest.mark.slow
def test_an_unchanged_fork_of_any_bundle_gives_the_parents_bits(tmp_path):
    parent, options = tmp_path / "parent", {"validate_every": 4, **KEEP_ALL}
    for stop in 3, 8:  # The second leaves its validation to the next start.
        toy.train_until(parent, stop, **options)
    toy.train(parent, **options)
    expected = toy.outcome(parent)
    for name in rs.read(parent).bundles:
        rs.fork(parent, tmp_path / name, name)
        view = rs.read(tmp_path / name)
        assert view.parent.items() >= {"path": str(parent), "bundle": name, "step": view.progress.step}.items()
        assert view.history("train/loss") == rs.read(parent).history("train/loss")[: view.progress.step]
        toy.train(tmp_path / name, validate_every=4)
        assert toy.outcome(tmp_path / name) == expected
    assert toy.outcome(parent) == expected


def test_a_fork_takes_named_changes_and_outlives_its_parent(tmp_path):
    parent, child, slower = tmp_path / "parent", tmp_path / "child", {"optimizer": lambda m: toy.adamw(m, 0.001)}
    toy.train(parent, **KEEP_ALL)
    rs.fork(parent, child, 7)
    with raises(rs.SettingsChanged, "optimizer.lr"):
        toy.train(child, **slower)
    toy.train(child, run={"may_change": ["lr"]}, **slower)
    assert rs.diff(parent, child).parts_at == 8
    assert rs.read(child).starts[-1]["identity"] != rs.read(parent).starts[-1]["identity"]

    toy.train(parent, run={"may_change": ["lr"], "resume": 7}, **slower)
    expected = toy.outcome(parent)
    shutil.rmtree(parent)
    rs.fork(parent, child, 7)  # As a requeued job would.
    assert toy.outcome(child) == expected


def test_a_fork_of_a_fork_with_frozen_weights(tmp_path):
    def model():
        net = toy.Net()
        net.base = nn.Linear(600, 600).requires_grad_(False)
        return net

    toy.train(tmp_path / "whole", model=model)
    toy.train_until(tmp_path / "0", 4, model=model)
    rs.fork(tmp_path / "0", tmp_path / "1")
    toy.train_until(tmp_path / "1", 13, model=model)
    rs.fork(tmp_path / "1", tmp_path / "2", "best")
    for name in "01":
        shutil.rmtree(tmp_path / name)
    toy.train(tmp_path / "2", model=model)
    assert toy.outcome(tmp_path / "2") == toy.outcome(tmp_path / "whole")


@pytest.mark.slow
def test_a_fork_that_fails_at_any_file_is_not_trained_on_and_can_be_made_again(tmp_path, monkeypatch):
    toy.train(parent := tmp_path / "parent", **KEEP_ALL)
    expected, real = toy.outcome(parent), fork.copy_file
    for spared in range(99):
        budget = iter(range(spared))

        def failing(*args, budget=budget, **options):
            if next(budget, None) is None:
                raise OSError("no space")
            real(*args, **options)

        with monkeypatch.context() as patch, contextlib.suppress(OSError):
            patch.setattr(fork, "copy_file", failing)
            rs.fork(parent, tmp_path / str(spared), 12)
            break
        with raises("fork_interrupted"):
            toy.train(tmp_path / str(spared))
        rs.fork(parent, tmp_path / str(spared), 9)
        toy.train(tmp_path / str(spared))
        assert toy.outcome(tmp_path / str(spared)) == expected
    assert 3 < spared < 98 and toy.outcome(parent) == expected


def test_forks_that_are_refused(tmp_path):
    toy.train(parent := tmp_path / "parent")
    rs.fork(parent, tmp_path / "child")
    before = toy.outcome(parent)
    for arguments, expected in [
        ((parent, parent), ["run_exists"]),
        ((parent, tmp_path / "child", 12), ["other_fork", parent, 18]),
        ((parent, tmp_path / "new", 5), ["no_such_checkpoint", 5]),
        ((tmp_path / "nothing", tmp_path / "new"), ["no_checkpoint"]),
    ]:
        with raises(*expected):
            rs.fork(*arguments)
    assert toy.outcome(parent) == before and not (tmp_path / "new").exists()
    next((parent / "bundles").glob("*18*/model*")).write_bytes(b"spoilt")
    with pytest.raises(rs.DamagedBundle):
        rs.fork(parent, tmp_path / "new")


def fork_and_train(parent, child):
    rs.fork(parent, child, 5)
    toy.train(child)


@pytest.mark.slow
def test_every_rank_may_fork(tmp_path):
    on_ranks(2, toy.train, tmp_path / "parent", **KEEP_ALL)
    on_ranks(2, fork_and_train, tmp_path / "parent", tmp_path / "child")
    assert toy.outcome(tmp_path / "child") == toy.outcome(tmp_path / "parent")
