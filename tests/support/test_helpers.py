"""The helpers that would let other tests pass in silence if they were wrong."""

import os
import signal

import pytest

import resumable as rs
from tests.support import toy
from tests.support.errors import assert_error, in_order
from tests.support.ranks import attempt


def terminate(run):
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.slow
def test_a_real_sigterm_is_not_taken_for_the_tests_own_preemption(tmp_path):
    (ending,) = attempt(1, toy.with_stops, toy.train, tmp_path / "again", stop_at="every step", before=terminate)
    assert ending.cause == "SIGTERM"
    (ending,) = attempt(1, toy.train_until, tmp_path / "once", 1, before=terminate)
    assert ending.cause == "SIGTERM"


def test_a_preemption_that_is_due_must_come():
    with pytest.raises(AssertionError), toy.preempted():
        pass
    with pytest.raises(SystemExit), toy.preempted():
        raise SystemExit(75)


@pytest.mark.parametrize(
    "wrong", [["no_run"], [rs.DamagedBundle], ["bad_time", 5], ["bad_time", "see"], ["bad_time", in_order(2, 15)]]
)
def test_another_kind_or_value_is_noticed(wrong):
    error = rs.ResumableError("In /tmp/run-5, seed was 15 and is now 2.", kind="bad_time")
    assert_error(error, "bad_time", "/tmp/run-5", in_order("seed", 15, 2))
    with pytest.raises(AssertionError):
        assert_error(error, *wrong)
