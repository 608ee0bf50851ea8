"""A study as an array on a real one-node Slurm."""

import os
import subprocess
from pathlib import Path

import pytest

import resumable as rs
from resumable.study.folder import Study
from tests.study import toy_cell
from tests.study.support import TINY, TOY, finished
from tests.support import servers, toy
from tests.support.ranks import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]


@pytest.fixture(scope="module")
def cluster():
    with servers.slurm() as env:
        yield env


@pytest.fixture
def slurm(cluster, tmp_path, monkeypatch):
    def call(*words):
        return subprocess.check_output(words, env=os.environ | cluster, text=True).split()

    monkeypatch.chdir(tmp_path)
    yield call
    for job in call("squeue", "--noheader", "--array", "--format=%i"):
        call("scancel", job)
    wait_until(lambda: not call("squeue", "--noheader"))
    print(*(log.read_text() for log in [*tmp_path.rglob("*.out"), *tmp_path.rglob("*.log")]))


def test_a_preempted_cell_is_requeued_and_ends_as_an_unbroken_run(slurm, cluster):
    words = ["ablate", "study", "--seeds=1", "--vary=lr=0.02,0.05", "--slurm"]
    Path("hold-0.05-1").touch()
    assert finished(*words, "--no-wait", "--", *TOY, env=cluster)[0] == 0
    cells = Study.read(Path("study")).cells
    wait_until(lambda: Path("holding").exists() and cells[0].is_done, timeout=200)
    slurm("sbatch", "--partition=high", "--ntasks=2", "--wrap=true")
    wait_until(lambda: rs.read(cells[1].run).starts[0]["stop"])

    code, text = finished(*words, "--", *TOY, env=cluster)
    assert code == 0 and "Submitted" not in text
    starts = rs.read(cells[1].run).starts
    assert [(start["progress"]["step"], start["stop"]["status"]) for start in starts] == [
        (0, "preempted"),
        (5, "completed"),
    ]
    toy_cell.train("unbroken", 1, 0.05)
    assert toy.outcome(cells[1].run) == toy.outcome("unbroken")


def test_a_queued_cell_is_not_submitted_twice_and_a_failed_one_is_shown(slurm, cluster):
    def ablate(seeds, *options):
        return finished("ablate", "study", "--seeds", seeds, *options, "--", *TINY, env=cluster)

    code, text = ablate("1", "--slurm", "--sbatch=partition=absent")
    assert code == 1 and "Slurm refused the study" in text and "Traceback" not in text
    for seeds in "1", "1-3", "1-3":
        assert ablate(seeds, "--slurm", "--sbatch=hold", "--no-wait")[0] == 0
    tasks = slurm("squeue", "--noheader", "--array", "--format=%i")
    assert len(tasks) == 3
    code, text = ablate("1-3")
    assert code == 1 and "Slurm still has 3" in text

    Path("fail-2").touch()
    slurm("scontrol", "release", ",".join(tasks))
    wait_until(lambda: not slurm("squeue", "--noheader"))
    code, text = ablate("1-3", "--slurm")
    assert code == 1 and "Submitted 1 " in text and "seed 2: exit code 1" in text and "2 of 3 cells are done" in text
    assert len(Path("launches").read_text().splitlines()) == 4
