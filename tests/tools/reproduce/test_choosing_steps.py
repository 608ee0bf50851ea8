"""Which steps `resumable reproduce` takes, and what it refuses before it starts a script."""

import pytest

import resumable as rs
from resumable.tools.reproduce.stretch import StartsOfHistory, choose_stretch
from tests.support import toy
from tests.support.errors import raises

NEVER_STARTED = ["no-such-program", "{out}"]


def train(path, steps, **options):
    toy.train(path, valid=None, epochs=None, max_steps=steps, **{"save_every": 5, "keep_last": 50} | options)


def legs(path, first=None, last=None, whole=False):
    stretch = choose_stretch(path, StartsOfHistory(path), first, last, whole)
    return [stretch.first, *stretch.leg_ends]


def test_the_options_choose_the_steps(tmp_path):
    train(tmp_path, 12)
    assert legs(tmp_path) == [10, 12]
    assert legs(tmp_path, whole=True) == [0, 5, 10, 12]
    assert legs(tmp_path, first=5) == [5, 10]
    assert legs(tmp_path, last=10) == [5, 10]
    assert legs(tmp_path, last=3) == [0, 3]
    assert legs(tmp_path, first=0, last=11) == [0, 5, 10, 11]


def test_a_run_with_one_checkpoint_is_trained_from_the_beginning(tmp_path):
    train(tmp_path, 7, keep_last=1)
    assert legs(tmp_path) == [0, 7]


def test_many_checkpoints_take_few_launches(tmp_path):
    train(tmp_path, 20, save_every=1)
    assert legs(tmp_path, whole=True) == [0, 3, 6, 9, 12, 15, 18, 20]


def test_the_default_is_among_the_steps_under_the_latest_settings(tmp_path):
    train(tmp_path, 6)
    train(tmp_path, 10, optimizer=lambda model: toy.adamw(model, lr=0.001), run={"may_change": ["lr"]})
    assert legs(tmp_path) == [6, 10]


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"first": 3}, "no_such_checkpoint", "0, 5, 7"),
        ({"first": -1}, "no_such_checkpoint", "0, 5, 7"),
        ({"first": 7}, "bad_stretch", "7 steps"),
        ({"last": 8}, "bad_stretch", "7 steps"),
        ({"last": 0}, "bad_stretch", "7 steps"),
        ({"first": 5, "last": 2}, "bad_stretch", "must come after"),
        ({"first": 0, "whole": True}, "bad_stretch", "not for both"),
        ({"scratch": "run/inside"}, "bad_scratch", "run/inside"),
        ({"scratch": "."}, "bad_scratch", "new or empty"),
        ({}, "not_a_program", "no-such-program"),
    ],
)
def test_what_cannot_be_done_is_refused(options, kind, words):
    train("run", 7)
    with raises(kind, words):
        rs.reproduce("run", NEVER_STARTED, **options)


def test_damage_is_found_before_any_training(tmp_path):
    train(tmp_path / "run", 7)
    (file,) = tmp_path.glob("run/bundles/step-00000007-*/model*")
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(rs.DamagedBundle):
        rs.reproduce("run", NEVER_STARTED)

    (ledger,) = tmp_path.glob("run/ledger/*.jsonl")
    ledger.write_bytes(ledger.read_bytes().replace(b'"step":3,', b'"step":9,'))
    with raises("ledger_gap", "step 3"):
        rs.reproduce("run", NEVER_STARTED, first=0)
