"""When one rank fails or dies, the last finished step is saved with no collective."""

import time

import pytest
import torch
from torch import nn

import resumable as rs
from resumable.history.writer import HistoryWriter
from resumable.integrations.process_end import _open_runs
from resumable.lifecycle import checkpointer
from resumable.lifecycle.recovery import mirror
from tests.recovery import jobs
from tests.support import toy
from tests.support.cases import exhaustive, on_devices
from tests.support.constants import set_constant
from tests.support.faults import Fault, Once, commit_each_save_at_once, fail, never
from tests.support.ranks import KILLED, attempt, die, on_ranks, rank

pytestmark = pytest.mark.slow


def plain():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Dropout(0.2), nn.Linear(6, 1))


def protected(path, fault):
    torch.distributed.init_process_group("gloo")
    try:
        return jobs.protected(path, fault)
    except Exception as error:
        _open_runs.close_all(error)  # As when nothing catches it.
        raise


def launch(job, path, point=None, act=None, victim=0, seconds_for_mirror=1000, **options):
    set_constant(mirror, "_SECONDS_IN_RESERVE", seconds_for_mirror)
    if job is not losing_the_best_save:
        commit_each_save_at_once()
    return job(path, Once(point, act, victim) if point else never, **options)


def assert_saves(tmp_path, ranks, job, point, act, victim, step, **options):
    """Launch a job with a fault, check that it has saved the `step`, and that it goes on to the unbroken bits."""
    path = tmp_path / "run"
    results = attempt(ranks, launch, job, path, point, act, victim, **options)
    assert (results[victim] == KILLED) if act is die else isinstance(results[victim], Fault), results
    view = rs.read(path)
    assert view.status == "failed"
    assert max((view.info(name)["step"] for name in view.bundles), default=0) == step, results
    options.pop("seconds_for_mirror", None)
    assert on_ranks(ranks, launch, job, path, **options) == on_ranks(ranks, launch, job, tmp_path / "whole", **options)
    if job is not protected:
        assert toy.outcome(path) == toy.outcome(tmp_path / "whole")
    assert not [note for start in view.starts for note in start["notes"] if "NOT EXACT" in note]
    return view


ENDINGS = [
    (die, 0, "indexed"),
    (die, 1, "stream"),
    (fail, 1, "sampler"),
    exhaustive(die, 1, "indexed"),
    exhaustive(die, 0, "stream"),
    exhaustive(die, 0, "sampler"),
    exhaustive(fail, 0, "stream"),
]


@pytest.mark.parametrize(("act", "victim", "data"), on_devices(ENDINGS, (die, 0, "indexed"), (fail, 1, "sampler")))
def test_the_other_rank_saves(tmp_path, act, victim, data):
    view = assert_saves(tmp_path, 2, jobs.fitting, 16, act, victim, step=6, data=data)
    if act is die:
        assert f"Rank {victim} is gone" in view.starts[-2]["stop"]["cause"]


def test_one_of_two_survivors_saves_for_rank_0(tmp_path):
    options = {"run": {"engine": "elastic"}, "micro_batches": 3, "valid": None}
    view = assert_saves(tmp_path, 3, jobs.fitting, 8, die, 0, step=3, **options)
    assert ["saves for rank 0" in start["cause"] for start in view.starts] == [False, True, False]


@pytest.mark.parametrize(("act", "victim"), [(die, 0), exhaustive(die, 1), exhaustive(fail, 1)])
def test_an_own_loop_with_tracked_state_and_a_file_for_each_rank(tmp_path, act, victim):
    assert_saves(tmp_path, 2, jobs.own_loop, 18, act, victim, step=5)
    assert jobs.written(tmp_path / "run", 2) == jobs.written(tmp_path / "whole", 2)


@pytest.mark.parametrize(("act", "victim"), [(die, 0), (fail, 1), exhaustive(die, 1)])
def test_a_protected_script_under_ddp(tmp_path, act, victim):
    assert_saves(tmp_path, 2, protected, 8, act, victim, step=2)
    assert jobs.written(tmp_path / "run", 2) == jobs.written(tmp_path / "whole", 2)


@pytest.mark.parametrize(("act", "step"), [(die, 4), (fail, 6)])
def test_own_state_that_is_too_costly_to_mirror(tmp_path, act, step):
    view = assert_saves(tmp_path, 2, jobs.fitting, 16, act, 1, step, seconds_for_mirror=0)
    assert any("had state of its own" in note for note in view.starts[0]["notes"]) == (act is die)


@pytest.mark.parametrize(
    ("engine", "act", "step"), [("fsdp", fail, 6), ("fsdp", die, 4), exhaustive("deepspeed", fail, 6)]
)
def test_a_sharded_engine_needs_all_its_ranks(tmp_path, engine, act, step):
    view = assert_saves(tmp_path, 2, jobs.fitting, 16, act, 1, step, model=plain, run={"engine": engine})
    assert any("the model is sharded" in note for note in view.starts[0]["notes"]) == (act is die)


def losing_ledger_lines(path, fault):
    """Rank 0's last lines never leave its machine."""
    if fault is not never and rank() == 0:
        step = HistoryWriter.step
        HistoryWriter.step = lambda self, record, *more: record["step"] < 6 and step(self, record, *more)
    jobs.fitting(path, fault)


def test_a_survivor_makes_up_for_the_lines_that_the_ledger_has_lost(tmp_path):
    assert_saves(tmp_path, 2, losing_ledger_lines, 18, die, 0, step=7)


def losing_the_best_save(path, fault):
    if fault is not never and rank() == 0:
        checkpointer.commit = lambda *_: time.sleep(60)
    jobs.fitting(path, fault)


def test_no_rescue_goes_past_a_best_checkpoint_that_was_never_committed(tmp_path):
    assert_saves(tmp_path, 2, losing_the_best_save, 16, die, 0, step=0)
