"""Ranking by score, and which checkpoints stay."""

import pytest

from resumable.storage.bundle.retention import Retention, beats, best_first, ranked, standing_of

KEPT = [[1, 1, [0.0, 2.0]], [1, 2, [1.0, 0.5]], [1, 3, [0.0, 2.0]], [1, 4, [0.0, 3.0]], [2, 5, None]]


def steps(kept):
    return [step for _, step, _ in kept]


def test_fewer_nonfinite_samples_rank_first_then_the_score_then_the_earlier():
    assert steps(ranked(KEPT)) == [1, 3, 4, 2]


@pytest.mark.parametrize(("mode", "order"), [("min", ["low", "high"]), ("max", ["high", "low"])])
def test_the_mode_says_which_score_is_better(mode, order):
    assert best_first({"low": standing_of(1.0, mode, 0), "high": standing_of(2.0, mode, 0)}) == order


def test_a_tie_or_a_gain_within_the_margin_does_not_win():
    assert not beats((0, 1.0), (0, 1.0))
    assert not beats((0, 0.5), (0, 1.0), margin=0.5)
    assert beats((0, 0.25), (0, 1.0), margin=0.5)
    assert beats((0, 9.0), (1, 1.0), margin=0.5)


@pytest.mark.parametrize(("last", "best", "expected"), [(1, 0, [5]), (1, 1, [1, 5]), (2, 2, [1, 3, 4, 5])])
def test_the_newest_and_the_best_stay(last, best, expected):
    assert steps(Retention(last, best).select(KEPT)) == expected


@pytest.mark.parametrize(
    ("best", "standing", "expected"),
    [(0, (0, 0.0), False), (1, (0, 1.0), True), (2, (0, 2.0), False), (3, (0, 2.0), True), (3, (1, 0.0), False)],
)
def test_a_new_checkpoint_must_beat_one_of_the_best(best, standing, expected):
    assert Retention(1, best).admits(KEPT, standing) is expected


def test_a_guessed_retention_deletes_nothing():
    usual = Retention(2, 1)
    assert Retention.sparing(KEPT, usual).select(KEPT) == KEPT
    assert Retention.sparing(KEPT[-2:], usual) == usual
