"""The launcher's flags, the commands that it can warm up, and what it tells a run."""

import os
import sys

import pytest

import resumable as rs
from resumable.distributed import launcher_link
from resumable.distributed.rendezvous import restarted_by
from resumable.tools.launcher.options import Options
from resumable.tools.launcher.python_command import PythonCommand
from tests.support import toy
from tests.support.command import invoke
from tests.support.errors import raises


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        (["--nproc_per_node=0"], "'0'"),
        (["--nproc-per-node=many"], "'many'"),
        (["--nnodes=3:2"], "'3:2'"),
        (["--nnodes=2"], "--rdzv-endpoint"),
        (["--nnodes=1:2", "--rdzv_backend=static", "--master_addr=127.0.0.1"], "c10d"),
        (["--nnodes=2", "--node_rank=2", "--master-addr=127.0.0.1"], "--node-rank"),
    ],
)
def test_a_bad_flag_is_explained(words, shown):
    with raises("bad_launcher_option", shown):
        invoke("run", *words, "--", "true")


def test_a_script_without_its_python_is_explained():
    with raises("missing_program", "python train.py"):
        invoke("run", "train.py", "--lr", "3")


def test_each_task_of_srun_is_a_node(monkeypatch):
    srun = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3", "SLURM_STEP_NODELIST": "gpu[03-06]", "SLURM_JOB_ID": "7"}
    monkeypatch.setattr(os, "environ", os.environ | srun)
    options = Options(["true"])
    assert (options.min_nodes, options.max_nodes, options.node_rank) == (4, 4, 3)
    assert options.rdzv_endpoint.startswith("gpu03:")
    assert Options(["true"], standalone=True).max_nodes == 1


@pytest.mark.parametrize(
    ("words", "parts"),
    [
        (["-u", "-X", "dev", "-Wall", __file__, "-m", "x"], (["-u", "-X", "dev", "-Wall"], "", __file__, ["-m", "x"])),
        (["-m", "a.b", "-u"], ([], "-m", "a.b", ["-u"])),
        (["-OO", "-c", "pass"], (["-OO"], "-c", "pass", [])),
        (["-i", __file__], None),
        (["no_such_script.py"], None),
        (["-"], None),
        ([], None),
    ],
)
def test_reading_a_python_command(words, parts):
    command = PythonCommand.parse(["python", *words])
    assert command == (parts and (["python", *parts[0]], *parts[1:]))
    assert not command or command.words == ["python", *words]


def test_a_link_to_this_python_from_another_environment_is_another_python(tmp_path):
    (tmp_path / "python").symlink_to(sys.executable)
    assert PythonCommand.parse([sys.executable, "-m", "x"]).uses_this_python
    assert not PythonCommand.parse([str(tmp_path / "python"), "-m", "x"]).uses_this_python


def test_a_restart_resumes_only_a_run_that_an_earlier_start_has_opened(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    monkeypatch.setenv(launcher_link.MUST_RESUME, "0")
    assert restarted_by() is None
    monkeypatch.setenv(launcher_link.MUST_RESUME, "1")
    assert restarted_by() == "resumable run"


@pytest.fixture
def report(tmp_path, monkeypatch):
    monkeypatch.setenv(launcher_link.REPORT_FILE, str(tmp_path / "report"))
    monkeypatch.setattr(launcher_link, "_own", launcher_link.Report())
    return lambda: launcher_link.Report.read(tmp_path / "report")


def test_a_run_reports_its_steps_and_an_error_that_no_restart_can_mend(tmp_path, report):
    toy.train_until(tmp_path / "run", 2)
    toy.train_until(tmp_path / "run", 5)
    assert (report().runs, report().first_step, report().step, report().is_final) == (2, 2, 5, False)
    with pytest.raises(rs.SettingsChanged):
        toy.train(tmp_path / "run", run={"seed": 2})
    assert report().is_final


def test_only_a_run_that_keeps_its_bits_may_have_a_varying_number_of_ranks(tmp_path, monkeypatch, report):
    monkeypatch.setenv(launcher_link.RANKS_MAY_VARY, "1")
    with raises("ranks_may_vary", "elastic", "--nnodes"):
        toy.train(tmp_path / "refused")
    assert report().is_final
    toy.train(tmp_path / "elastic", run={"engine": "elastic"}, epochs=1)
    toy.train(tmp_path / "accepted", run={"may_change": ["ranks"]}, epochs=1)
