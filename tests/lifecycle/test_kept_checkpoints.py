"""Which checkpoints a run keeps, and what pruning leaves alone."""

import threading
import time

import pytest

import resumable as rs
from tests.support import toy
from tests.support.errors import raises


def steps_kept(path):
    return [int(name.split("-")[1]) for name in rs.read(path).bundles]


def test_a_resume_keeps_the_runs_own_retention_until_it_names_another(tmp_path):
    options = {"save_every": 1, "valid": None}
    toy.train(tmp_path, max_steps=6, keep_last=5, **options)
    toy.train(tmp_path, max_steps=7, **options)
    assert steps_kept(tmp_path) == [3, 4, 5, 6, 7]
    with pytest.raises(ZeroDivisionError):  # A start that saves nothing still says what is wanted.
        toy.train(tmp_path, max_steps=9, keep_last=6, before=lambda run: 1 / 0, **options)
    toy.train(tmp_path, max_steps=9, **options)
    assert steps_kept(tmp_path) == [4, 5, 6, 7, 8, 9]
    toy.train(tmp_path, max_steps=10, keep_last=1, **options)
    assert steps_kept(tmp_path) == [10]


def worsening(model, batch):
    """The first validation is the best."""
    output = toy.loss(model, batch)
    return output if model.training else model.norm.num_batches_tracked.float()


def test_the_last_bundles_do_not_include_an_old_best_one(tmp_path):
    toy.train(tmp_path / "gap", loss=worsening, save_every=6, epochs=4)
    assert steps_kept(tmp_path / "gap") == [6, 18, 24]
    assert rs.read(tmp_path / "gap").choose(2, "last") == [18, 24]
    with raises("too_few_checkpoints", "keep_last", 2, 3):
        rs.read(tmp_path / "gap").choose(3, "last")
    toy.train(tmp_path / "gap", loss=worsening, save_every=6, epochs=5, keep_last=4)
    with raises("too_few_checkpoints", 3, 4):
        rs.read(tmp_path / "gap").choose(4, "last")
    toy.train(tmp_path / "no gap", loss=worsening, save_every=6, epochs=3)
    assert rs.read(tmp_path / "no gap").choose(3, "last") == [6, 12, 18]


def test_pruning_deletes_only_what_the_run_wrote(tmp_path):
    toy.train_until(tmp_path, 2)
    theirs = [tmp_path / "bundles" / name / "keep.txt" for name in ("step-00000002-start-1", "step-mine", "other")]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    toy.train(tmp_path, save_every=1)
    assert all(list(path.parent.iterdir()) == [path] for path in theirs)
    assert len(list(tmp_path.glob("bundles/*/manifest.json"))) == len(rs.read(tmp_path).bundles) <= 3


@pytest.mark.slow
def test_a_live_run_can_be_read_while_it_prunes(tmp_path):
    toy.train_until(tmp_path, 1)
    options = {"save_every": 1, "keep_last": 1, "keep_best": 0, "epochs": 8}
    writer = threading.Thread(target=toy.train, args=(tmp_path,), kwargs=options)
    writer.start()
    while writer.is_alive():
        assert "head.weight" in rs.read(tmp_path).weights()
        steps = [step for step, _ in rs.read(tmp_path).history("train/loss")]
        assert steps == list(range(1, len(steps) + 1))
        time.sleep(0.001)
    assert rs.read(tmp_path).progress.step == 48
