"""The shipped sbatch script on a real one-node Slurm, and the variables that srun sets."""

import os
import subprocess
import sys
import time

import pytest

import resumable as rs
from resumable.distributed.slurm import adopt_ranks, first_host
from tests.support import servers, toy
from tests.support.cases import exhaustive
from tests.support.command import RESUMABLE
from tests.support.errors import raises
from tests.support.launchers import ENVIRONMENT, ROOT, SCRIPT, TORCHRUN, assert_ends_as_unbroken
from tests.support.ranks import attempt, wait_until

pytestmark = pytest.mark.xdist_group("slurm")


@pytest.fixture(scope="module")
def cluster():
    with servers.slurm() as env:
        yield env


@pytest.fixture
def slurm(cluster, tmp_path):
    def call(*words):
        env = os.environ | ENVIRONMENT | cluster
        return subprocess.check_output(list(map(str, words)), env=env, cwd=tmp_path, text=True).strip()

    yield call
    for job in call("squeue", "--noheader", "--format=%i").split():
        call("scancel", job)
    wait_until(lambda: not call("squeue", "--noheader"))
    print(*(log.read_text() for log in tmp_path.glob("slurm-*.out")))


def submit(slurm, folder, *options, launcher=(sys.executable,), pace=0.3):
    (folder / "slow").touch()
    script = [*launcher, *SCRIPT, folder / "run", "--slow-while", folder / "slow", f"--pace={pace}"]
    job = slurm("sbatch", "--parsable", *options, ROOT / "experiments" / "train.sbatch", *script)
    wait_until(lambda: rs.read(folder / "run").progress.step >= 2)
    return job


def assert_requeued_and_exact(slurm, folder, cause):
    view = rs.read(folder / "run")
    stop = wait_until(lambda: view.starts[0]["stop"])
    (folder / "slow").unlink()
    wait_until(lambda: not slurm("squeue", "--noheader"), timeout=200)
    assert (stop["status"], stop["cause"]) == ("preempted", cause)
    assert [start["progress"]["step"] for start in view.starts] == [0, stop["progress"]["step"]]
    assert_ends_as_unbroken(folder / "run", 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "launcher"),
    [
        ([], [sys.executable]),
        exhaustive(["--partition=graceless", "--export=ALL,WORLD_SIZE=2"], [sys.executable]),
        exhaustive([], ["--kill-on-bad-exit", "env", "SLOW_SCONTROL=1", sys.executable]),
        exhaustive(
            ["--ntasks-per-node=1", "--cpus-per-task=2", "--array=3"], [*TORCHRUN, "--standalone", "--nproc-per-node=2"]
        ),
        exhaustive([], [*RESUMABLE, "run", "--", sys.executable]),
        exhaustive(
            ["--ntasks-per-node=1", "--cpus-per-task=2"], [*RESUMABLE, "run", "--nproc-per-node=2", sys.executable]
        ),
    ],
    ids=[
        "srun",
        "no grace time, and WORLD_SIZE exported",
        "srun -K",
        "torchrun in an array",
        "launchers",
        "a launcher",
    ],
)
def test_a_preempted_job_is_requeued_and_loses_no_step(slurm, tmp_path, options, launcher):
    submit(slurm, tmp_path, *options, launcher=launcher)
    slurm("sbatch", "--partition=high", "--ntasks=2", "--wrap=true")
    assert_requeued_and_exact(slurm, tmp_path, "SIGTERM")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_time_limit_requeues(slurm, tmp_path):
    submit(slurm, tmp_path, "--time=1", pace=2)
    assert_requeued_and_exact(slurm, tmp_path, "the time limit is near")


@pytest.mark.slow
def test_scancel_saves_and_does_not_requeue(slurm, tmp_path):
    job = submit(slurm, tmp_path)
    slurm("scancel", job)
    wait_until(lambda: not slurm("squeue", "--noheader"))
    time.sleep(2)
    assert "JobState=CANCELLED" in slurm("scontrol", "show", "job", job)
    view = rs.read(tmp_path / "run")
    assert (view.status, view.state()["run"]["progress"]["step"]) == ("preempted", view.progress.step)


def without_scontrol(path):
    os.environ.update(SLURM_JOB_ID="7", SLURM_NTASKS="4", SLURM_JOB_END_TIME=str(int(time.time())), PATH=str(path))
    with (path / "log").open("w") as sys.stderr:
        toy.train(path)


@pytest.mark.slow
def test_the_save_holds_where_scontrol_is_absent(tmp_path):
    assert attempt(1, without_scontrol, tmp_path)[0].code == 75
    assert (rs.read(tmp_path).status, rs.read(tmp_path).bundles) == ("preempted", ["step-00000001-start-1"])
    assert "not requeued" in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("hosts", "first"), [("a1,b2", "a1"), ("gpu[03-08,11],cpu1", "gpu03"), ("r[1-2]n[5,7]", "r1n5"), ("x,y[1-2]", "x")]
)
def test_the_first_host_of_a_list(hosts, first):
    assert first_host(hosts) == first


SRUN = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1", "SLURM_STEP_NODELIST": "127.0.0.1"}


@pytest.mark.parametrize(
    ("exported", "expected"),
    [
        ({}, ("3", "4")),
        ({"WORLD_SIZE": "4"}, ("3", "4")),
        ({"WORLD_SIZE": "4", "RANK": "0"}, ("3", "4")),
        ({"WORLD_SIZE": "4", "RANK": "0", "LOCAL_WORLD_SIZE": "1"}, ("0", "4")),
        ({"WORLD_SIZE": "8", "RANK": "6"}, ("6", "8")),
        ({"WORLD_SIZE": "1"}, (None, "1")),
    ],
)
def test_ranks_under_srun_with_variables_that_the_batch_script_exported(monkeypatch, exported, expected):
    monkeypatch.setattr(os, "environ", SRUN | exported)
    adopt_ranks()
    assert (os.environ.get("RANK"), os.environ["WORLD_SIZE"]) == expected


def test_a_world_size_without_ranks_is_explained(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with raises("ranks_cannot_meet", "RANK"):
        rs.Run(tmp_path)
