"""Reading a run that has gone back, or that prunes meanwhile."""

import pytest

import resumable as rs
from resumable.history import fork
from resumable.storage.bundle.manifest import Manifest
from tests.support import toy
from tests.support.errors import raises

KEEP_ALL = {"save_every": 1, "keep_last": 99}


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
