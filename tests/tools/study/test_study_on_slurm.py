"""A study as an array on a real one-node Slurm."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import resumable as rs
from resumable.tools.study.folder import Study
from tests.support import servers, toy
from tests.support.command import finished
from tests.support.errors import shows
from tests.support.ranks import wait_until
from tests.tools.study import toy_cell
from tests.tools.study.cells import TINY, TOY, stored_bytes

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
    command = ["env", "HF_TOKEN=dummy-0001", "sh", "-c", 'echo "$HF_TOKEN" | tee -a tokens; exec "$@"', "sh", *TOY]
    Path("hold-0.05-1").touch()
    assert finished(*words, "--no-wait", "--", *command, env=cluster)[0] == 0
    cells = Study.read(Path("study")).cells
    wait_until(lambda: Path("holding").exists() and cells[0].is_done, timeout=200)
    slurm("sbatch", "--partition=high", "--ntasks=2", "--wrap=true")
    wait_until(lambda: rs.read(cells[1].run).starts[0]["stop"])

    command[1] = "HF_TOKEN=dummy-0002"
    code, text = finished(*words, "--", *command, env=cluster)
    assert code == 0 and "Submitted" not in text
    starts = rs.read(cells[1].run).starts
    assert [(start["progress"]["step"], start["stop"]["status"]) for start in starts] == [
        (0, "preempted"),
        (5, "completed"),
    ]
    assert Path("tokens").read_text().split() == ["dummy-0001"] * 3  # The third comes after the requeue.
    assert b"dummy-" not in stored_bytes("study")
    toy_cell.train("unbroken", 1, 0.05)
    assert toy.outcome(cells[1].run) == toy.outcome("unbroken")


def test_a_queued_cell_is_not_submitted_twice_and_a_failed_one_is_shown(slurm, cluster):
    def ablate(seeds, *options):
        return finished("ablate", "study", "--seeds", seeds, *options, "--", *TINY, env=cluster)

    code, text = ablate("1", "--slurm", "--sbatch=partition=absent")
    assert code == 1 and shows(text, "partition", "absent") and "Traceback" not in text
    for seeds in "1", "1-3", "1-3":
        assert ablate(seeds, "--slurm", "--sbatch=hold", "--no-wait")[0] == 0
    tasks = slurm("squeue", "--noheader", "--array", "--format=%i")
    assert len(tasks) == 3
    code, text = ablate("1-3")
    assert code == 1 and shows(text, 3, "--slurm")

    Path("fail-2").touch()
    slurm("scontrol", "release", ",".join(tasks))
    wait_until(lambda: not slurm("squeue", "--noheader"))
    code, text = ablate("1-3", "--slurm")
    assert code == 1 and "Submitted 1 " in text and "seed 2: exit code 1" in text and "2 of 3 cells are done" in text
    assert len(Path("launches").read_text().splitlines()) == 4


@pytest.mark.parametrize("name", ["top%A %j%% 'a' \"b\" $(touch ran)\r\ntouch ran #", "back\\slash%j"])
def test_paths_and_options_stay_text(slurm, cluster, name):
    comment = 'it\'s "$(touch ran)" #%j'
    options = ["--slurm", "--no-wait", "--sbatch=hold", f"--sbatch=comment={comment}"]
    # With so few variables exported, a credential has to be let through by name.
    options.append("--sbatch=export=PYTHONPATH,PATH")
    assert finished("ablate", name, "--seeds=1", *options, "--", *TINY, "--token=dummy-0001", env=cluster)[0] == 0
    assert " ".join(slurm("squeue", "--noheader", "--format=%k")) == comment
    slurm("scontrol", "release", *slurm("squeue", "--noheader", "--array", "--format=%i"))
    wait_until(lambda: not slurm("squeue", "--noheader"))

    (cell,) = Study.read(Path(name)).cells
    assert cell.is_done and json.loads(Path("launches").read_text())["words"] == ["--token=dummy-0001"]
    assert sorted(os.listdir()) == sorted([name, "launches"])
    assert len(list(Path(name, "slurm").glob("*.out"))) == 1
