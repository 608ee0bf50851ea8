"""Separate seeds, forks, the difference of two runs, and replay."""

import contextlib
import math
import random
import shutil

import pytest
import torch
from torch import nn

import resumable as rs
from resumable.history import fork
from resumable.storage.bundle.manifest import Manifest
from tests.support import toy
from tests.support.errors import raises
from tests.support.ranks import on_ranks

SOURCES = ["init", "order", "augment", "dropout"]


class Noise:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index, random.random()


def draws(path, width=3, **options):
    """What each source of randomness has given."""
    with toy.open_run(path, **options) as run:
        model, _ = run.prepare(nn.Linear(1, width), lambda model: torch.optim.SGD(model.parameters(), 0.1))
        drawn = {"init": model.weight.tolist(), "order": [], "augment": {}, "dropout": []}
        for step in run.steps(rs.Loader(Noise(), batch_size=4), epochs=2):
            for indices, noise in step:
                drawn["order"] += indices.tolist()
                drawn["augment"] |= {(step.epoch, i): n for i, n in zip(indices.tolist(), noise.tolist(), strict=True)}
                drawn["dropout"].append(torch.rand(width).tolist())
                step.backward(model(noise.float()[:, None]).mean())
            step.update()
        return drawn


@pytest.mark.parametrize("source", SOURCES)
def test_each_seed_changes_its_own_source_alone(tmp_path, source):
    one, two = draws(tmp_path / "1", seed=1), draws(tmp_path / "2", seed=2)
    assert one[source] != two[source]
    assert draws(tmp_path / "mixed", seed=1, seeds={source: 2}) == one | {source: two[source]}


def test_a_larger_model_sees_the_same_batches(tmp_path):
    small, large = draws(tmp_path / "small", 3), draws(tmp_path / "large", 300)
    assert (small["order"], small["augment"]) == (large["order"], large["augment"])


def test_seeds_are_settings(tmp_path):
    toy.train(tmp_path / "unbroken", run={"seeds": {"order": 5, "dropout": 6}})
    toy.train_until(tmp_path / "run", 4, run={"seeds": {"order": 5, "dropout": 6}})
    for seeds, changed in [
        ({"order": 5}, "dropout"),
        ({"order": 5, "dropout": 7}, "dropout"),
        ({"order": 5, "dropout": 6, "init": 2}, "init"),
    ]:
        with raises(rs.SettingsChanged, f"seeds.{changed}"):
            toy.train(tmp_path / "run", run={"seeds": seeds})
    toy.train(tmp_path / "run", run={"seeds": {"order": 5, "dropout": 6, "init": 1, "augment": None}})
    assert toy.outcome(tmp_path / "run") == toy.outcome(tmp_path / "unbroken")
    toy.train(tmp_path / "run", epochs=4, run={"seeds": {"order": 9}, "may_change": ["seeds"]})


@pytest.mark.parametrize("seeds", [{"shuffle": 1}, [1, 2], 3])
def test_unknown_seeds_are_refused(tmp_path, seeds):
    with raises("bad_seeds", *SOURCES):
        toy.open_run(tmp_path, seeds=seeds)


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


def recording(seen):
    def loss(model, batch):
        if model.training:
            seen.setdefault(loss.run.progress.step + 1, []).append(rs.bundle.digest(batch))
        return toy.loss(model, batch)

    return {"loss": loss, "before": lambda run: setattr(loss, "run", run)}


@pytest.mark.parametrize("sampler", ["fixed", "dynamic"])
def test_replay_gives_each_steps_batches_whatever_changed_on_the_way(tmp_path, sampler):
    run, seen, size_from = tmp_path / "run", {}, {}
    # The same step in smaller batches; then another step size, which waits for the next epoch; then other seeds.
    stages = [(4, 2, {}, 4), (2, 4, {}, 5), (3, 2, {}, 9), (3, 2, {"order": 7, "augment": 8}, None)]
    for size, micro_batches, seeds, stop in stages:
        size_from[len(seen) + 1] = size
        options = {"train": toy.loader(None, sampler, size), "micro_batches": micro_batches, "epochs": 5}
        with toy.until_preempted():
            changes = {"may_change": ["train", "micro_batches", "seeds"], "seeds": seeds}
            toy.train(run, run=changes, stop_at=stop, **options, **recording(seen))
    assert len(seen) > 12
    rs.fork(run, tmp_path / "fork")
    state = torch.get_rng_state()
    for step, digests in seen.items():
        size = size_from[max(first for first in size_from if first <= step)]
        replayed = rs.replay(tmp_path / "fork", step, loader := toy.loader(None, sampler, size))
        assert [rs.bundle.digest(each.batch) for each in replayed] == digests
        assert loader.dataset.reads == [index for each in replayed for index in each.samples]
    assert torch.equal(state, torch.get_rng_state())


def test_replay_shows_what_caused_a_nan_or_an_error(tmp_path):
    def fail(run):
        assert run.progress.step < 9, "in step 10"

    poisoned = toy.loader(toy.Sequences(poisoned=[5]))
    with pytest.raises(AssertionError, match="in step 10"):
        toy.train(tmp_path, train=poisoned, before=fail)
    skip = rs.read(tmp_path).skips[0]
    culprits = [
        each.samples for each in rs.replay(tmp_path, skip["step"], poisoned) if each.batch["frames"].isnan().any()
    ]
    assert list(map(sorted, culprits)) == [skip["samples"]]
    failed = sorted(index for each in rs.replay(tmp_path, 10, poisoned) for index in each.samples)
    for step, loader, expected in (
        (11, poisoned, ["no_such_step", 9, 11]),
        (0, poisoned, ["no_such_step", 0]),
        (1, toy.loader(batch_size=3), ["other_loader", "batch_size"]),
    ):
        with raises(*expected):
            rs.replay(tmp_path, step, loader)
    toy.train(tmp_path, train=poisoned)
    assert toy.samples_by_step(tmp_path)[9] == failed


def test_latest_and_histories_agree_with_history(tmp_path):
    toy.train(tmp_path, **KEEP_ALL)
    toy.train(tmp_path, run={"resume": 7}, max_steps=8)
    view = rs.read(tmp_path)
    assert view.histories() == {tag: view.history(tag) for tag in view.tags}
    assert view.histories(["valid/acc", "none"]) == {"valid/acc": view.history("valid/acc"), "none": []}
    assert [view.latest(tag) for tag in view.tags] == [view.history(tag)[-1] for tag in view.tags]
    assert view.latest("none") is None


def test_a_step_never_names_a_bundle_that_the_run_went_back_on(tmp_path):
    toy.train(run := tmp_path / "run", save_every=5, keep_last=9)
    toy.train(run, run={"resume": 5, "may_change": ["lr"]}, optimizer=lambda model: toy.adamw(model, 0.001))
    uses = [rs.read(run).weights, lambda at: rs.diff(run, run, at), lambda at: rs.fork(run, tmp_path / "fork", at)]
    for use in uses:
        with raises("checkpoint_set_aside", "step-00000010-start-1"):
            use(10)
        use("step-00000010-start-1")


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


@pytest.mark.parametrize("reader", ["fork", "diff"])
def test_a_live_run_may_prune_the_bundle_that_is_being_read(tmp_path, monkeypatch, reader):
    options, target = (
        {"keep_last": 1, "keep_best": 0},
        (fork, "copy_file") if reader == "fork" else (Manifest, "verify"),
    )

    def move_on_first(*args, **more):
        monkeypatch.undo()
        toy.train_until(tmp_path / "run", 4, **options)
        return getattr(*target)(*args, **more)

    toy.train_until(tmp_path / "run", 2, **options)
    monkeypatch.setattr(*target, move_on_first)
    if reader == "fork":
        rs.fork(tmp_path / "run", tmp_path / "fork")
        assert rs.read(tmp_path / "fork").progress.step == 4
    else:
        assert rs.diff(tmp_path / "run", tmp_path / "run").bundle_steps == (4, 4)


class ByEpoch(toy.Sequences):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        index, frames = super().__getitem__(index)
        return index, frames + self.epoch


def test_replaying_with_a_live_runs_loader_leaves_no_trace(tmp_path):
    toy.train(tmp_path / "calm", train=toy.loader(ByEpoch()))
    loader = toy.loader(ByEpoch())
    toy.train(tmp_path / "run", train=loader, before=lambda run: rs.replay(run.path, 1, loader))
    assert toy.outcome(tmp_path / "run") == toy.outcome(tmp_path / "calm")
