"""Judging validations, and stopping early."""

import math

import pytest

import resumable as rs
from resumable.lifecycle.best_score import BestScore


def judge_next(judge, progress, score, nonfinite=0.0):
    progress.step += 1
    return judge.judge(progress, {"valid/loss": score, "valid/nonfinite": nonfinite})


def test_a_small_gain_is_the_best_score_but_does_not_renew_patience():
    early_stop = rs.EarlyStop(patience=2, min_delta=0.5)
    judge = BestScore("valid/loss", "min", early_stop)
    progress = rs.Progress()
    judge_next(judge, progress, 2.0)
    judge_next(judge, progress, 1.75)
    assert not early_stop.has_run_out(progress)
    judge_next(judge, progress, 1.75)
    assert (progress.best_step, progress.improved_step) == (2, 1)
    assert early_stop.has_run_out(progress)


@pytest.mark.parametrize(("mode", "better", "worst"), [("min", 1.0, math.inf), ("max", 3.0, -math.inf)])
def test_a_score_that_leaves_out_more_samples_is_no_improvement(mode, better, worst):
    judge = BestScore("valid/loss", mode, None)
    progress = rs.Progress()
    assert judge.for_scheduler(progress, judge_next(judge, progress, 2.0)) == 2.0
    assert judge.for_scheduler(progress, judge_next(judge, progress, better, nonfinite=1.0)) == worst
    assert judge.for_scheduler(progress, judge_next(judge, progress, math.nan)) == worst
    assert (progress.best_step, progress.stale_validations) == (1, 2)


@pytest.mark.parametrize("options", [{"patience": -1}, {"min_delta": -0.1}, {"min_delta": math.nan}, {"unit": "days"}])
def test_bad_options_are_refused(options):
    with pytest.raises(rs.ResumableError) as error:
        rs.EarlyStop(**options)
    assert error.value.kind == "bad_early_stop"
