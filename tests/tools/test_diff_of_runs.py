"""Where two runs part, and in what."""

import math
import shutil

import pytest
import torch
from torch import nn

import resumable as rs
from tests.support import toy

KEEP_ALL = {"save_every": 1, "keep_last": 99}


def test_runs_that_differ_only_in_what_happened_to_them(tmp_path):
    toy.train(tmp_path / "a", run={"config": {"out": tmp_path / "a"}})
    toy.with_stops(toy.train, tmp_path / "b", stop_at=5, validate_every=2, run={"config": {"out": tmp_path / "b"}})
    found = rs.diff(tmp_path / "a", tmp_path / "b")
    assert (found.settings, found.code, found.environment, found.parts_at, found.tensors) == ({}, {}, {}, None, {})
    assert found.bundle_steps == (18, 18) and found.tensors_compared > 20


def test_the_step_and_the_tensors_at_which_runs_part(tmp_path):
    def nudge(run):
        if run.progress.step == 6 and not nudged:
            nudged.append(models[-1].head.bias.detach()[1].add_(0.5))

    def model():
        models.append(toy.Net())
        return models[-1]

    models, nudged = [], []
    toy.train(tmp_path / "a", model=model, **KEEP_ALL)
    toy.train(tmp_path / "b", model=model, before=nudge, run={"config": {"nudge": 0.5}}, **KEEP_ALL)
    found = rs.diff(tmp_path / "a", tmp_path / "b")
    assert (found.settings, found.parts_at, found.bundle_steps) == ({"config.nudge": (None, 0.5)}, 7, (7, 7))
    assert "train/loss" in found.values and "train/ids" not in found.values and not found.same_bits
    one, other = (rs.read(tmp_path / name).weights(7)["head.bias"].double() for name in "ab")
    apart = one - other
    relative = pytest.approx((apart.norm() / max(one.norm(), other.norm())).item(), rel=1e-12)
    assert found.tensors["model head.bias"] == (int((apart != 0).sum()), 3, apart.abs().max().item(), relative)
    assert "model unused.weight" not in found.tensors
    assert not rs.diff(tmp_path / "a", tmp_path / "b", at=6).tensors


def test_differences_that_arithmetic_would_hide(tmp_path):
    states = {
        "a": {"zero": [0.0], "nan": [math.nan, 1.0], "mask": [-math.inf, 1.0], "shape": [1.0], "only": [1.0]},
        "b": {"zero": [-0.0], "nan": [math.nan, 1.0], "mask": [-math.inf, 3.0], "shape": [1.0, 1.0]},
    }
    for name, state in states.items():
        with toy.open_run(tmp_path / name) as run:
            run.track("t", {"name": name, **{key: torch.tensor(value) for key, value in state.items()}})
            run.fit(toy.Net(), toy.loss, train=toy.loader(), max_steps=1)
    found = rs.diff(tmp_path / "a", tmp_path / "b")
    assert found.tensors == {"tracked.t mask": (1, 2, 2.0, 2 / 3), "tracked.t zero": (1, 1, 0.0, 0.0)}
    assert found.state["tracked.t shape"] == ("float32[1]", "float32[2]")
    assert (found.state["tracked.t name"], found.state["tracked.t only"]) == (("a", "b"), ("float32[1]", None))
    assert found.parts_at is None and not found.same_bits


def test_an_edit_that_is_not_committed_shows(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for name in "ab":
        (tmp_path / "my_layers.py").write_text(f"NAME = {name!r}")
        __import__("my_layers")
        toy.train(tmp_path / name, epochs=1)
    assert "my_layers" in rs.diff(tmp_path / "a", tmp_path / "b").code


def test_runs_are_the_same_only_if_their_ends_were_compared(tmp_path):
    for name, momentum in ("a", 0.1), ("b", 0.9), ("c", 0.1):
        with toy.open_run(tmp_path / name) as run:
            model, _ = run.prepare(nn.BatchNorm1d(2, momentum=momentum), toy.adamw)
            for step in run.steps(rs.Loader(torch.randn(40, 2), batch_size=4)):
                for batch in step:
                    step.backward(model(batch).exp().mean())
                step.update()
                if step.number == 7:
                    break
    assert "model running_mean" in rs.diff(tmp_path / "a", tmp_path / "b").tensors
    assert rs.diff(tmp_path / "a", tmp_path / "c").same_bits
    shutil.rmtree(tmp_path / "c" / "bundles")
    assert not rs.diff(tmp_path / "a", tmp_path / "c").same_bits
