"""Where two traces first differ, without running a script."""

import pytest

from resumable.tools.check_traces import Mismatch, Stage, first_mismatch

PARTS = {"batch": "a", "value train/loss": "1.0", "model weight": "b"}


def record(step, changes=None, start=1, rank=0):
    return {"start": start, "rank": rank, "step": step, "begins": False, "parts": PARTS | (changes or {})}


def resumed(step, weight):
    return {"start": 2, "rank": 0, "step": step, "begins": True, "parts": {"model weight": weight}}


REFERENCE = [record(1), record(2), record(3)]


def test_a_resumed_start_needs_no_batch_and_may_repeat_a_step():
    trace = [record(1), record(2), resumed(1, "b"), record(2, start=2), record(3, start=2)]
    assert first_mismatch(REFERENCE, trace) is None


def test_state_that_comes_back_wrong_shows_at_the_start():
    trace = [record(1), record(2), resumed(1, "other"), record(2, {"batch": "other"}, start=2)]
    assert first_mismatch(REFERENCE, trace) == Mismatch(1, Stage.START, ["model weight"])


@pytest.mark.parametrize(
    ("changed", "stage", "shown"),
    [
        (["batch", "value train/loss"], Stage.BATCH, ["batch", "train/loss"]),
        (["value train/loss", "model weight"], Stage.LOSS, ["train/loss", "model weight"]),
        (["model weight"], Stage.REST, ["model weight"]),
    ],
)
def test_the_earliest_part_of_the_earliest_step_decides(changed, stage, shown):
    trace = [record(1), record(2, dict.fromkeys(changed, "other")), record(3, {"batch": "other"})]
    assert first_mismatch(REFERENCE, trace) == Mismatch(2, stage, shown)


def test_all_ranks_count_and_each_part_is_named_once():
    reference = [record(2), record(1, rank=1), record(1, rank=2)]
    trace = [record(2, {"model weight": "x"}), record(1, {"batch": "x"}, rank=1), record(1, {"batch": "y"}, rank=2)]
    assert first_mismatch(reference, trace) == Mismatch(1, Stage.BATCH, ["batch"])


def test_a_run_that_ends_early_differs():
    assert first_mismatch(REFERENCE, REFERENCE[:2]) == Mismatch(2, Stage.REST, ["when the run ends"])
