"""`make gpu-report` and its benchmarks, as far as they run without a GPU."""

import contextlib
import json
import platform
import re
import subprocess
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch

from experiments.benchmarks.gpu import runner, setup, waits
from experiments.benchmarks.gpu.results import Goal, Result
from experiments.benchmarks.gpu.runner import ROOT, Options
from tests import gpu_report

DEVICE_OPTION = """
def pytest_addoption(parser):
    parser.addoption("--device")
"""
KILLED_TESTS = """
import os

def test_first():
    pass

def test_last():
    os._exit(9)
"""
SOME_TESTS = """
import pytest

def test_good():
    pass

def test_bad():
    assert False

@pytest.mark.xfail(reason="a known fault")
def test_known():
    assert False

@pytest.mark.parametrize("case", [1, 2])
def test_left_out(case):
    pytest.skip(f"there is no {__file__}")
"""


@pytest.fixture
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


@pytest.mark.slow
@pytest.mark.usefixtures("_in_empty_folder")
@pytest.mark.exhaustive
def test_the_whole_report_runs_on_the_simulated_device(tmp_path):
    selection = f"{ROOT}/tests/support/test_simulated_device.py::test_it_is_torchs_accelerator"
    arguments = ["--device", "sim", "--small", "--out", "page.md", "--json", "all.json", "--tests", selection]
    subprocess.run([sys.executable, "-m", "tests.gpu_report", *arguments], check=True)

    page = Path("page.md").read_text(encoding="utf-8")
    assert "Its times mean nothing" in page.split("\n\n")[1]
    assert re.search(r"tests, [1-9]\d* passed, 0 failed", page)
    assert page.count("This run gives no verdict") == 4
    assert page.count("**The goal was") == 1  # Waits can be counted on any device.
    assert str(ROOT) not in page

    figures = {result["name"]: result["figures"] for result in json.loads(Path("all.json").read_text())}
    assert {name: len(contenders) for name, contenders in figures.items()} == {
        "gpt2": 6,
        "small": 5,
        "save": 5,
        "waits": 6,
    }
    assert all(len(rounds) == 2 for name in ("gpt2", "small", "save") for rounds in figures[name].values())
    assert min(figures["waits"].values()) >= 1  # A step that reads nothing could not be recorded.
    assert sorted(file.name for file in tmp_path.glob("[!.]*")) == ["all.json", "page.md"]


@pytest.mark.slow
@pytest.mark.usefixtures("_in_empty_folder")
def test_failed_and_skipped_tests_are_on_the_page(tmp_path, monkeypatch):
    Path("conftest.py").write_text(DEVICE_OPTION)
    Path("test_some.py").write_text(SOME_TESTS)
    monkeypatch.setattr(gpu_report, "cores", lambda: 1)  # Each worker takes seconds to start.
    monkeypatch.setattr(gpu_report, "run_apart", lambda name, *_: Result(name, name))
    with pytest.raises(SystemExit, match=r"These failed: the tests\.$"):
        gpu_report.main(["--device", "sim", "--out", "page.md", "--tests", "test_some.py"])
    page = Path("page.md").read_text(encoding="utf-8")
    assert "1 passed, 1 failed and 3 were skipped" in page
    assert "- `test_some.py::test_bad`" in page
    assert "| 2 | there is no test_some.py |" in page
    assert "| 1 | expected to fail: a known fault |" in page


@pytest.mark.slow
@pytest.mark.usefixtures("_in_empty_folder")
def test_outcomes_survive_a_pytest_that_is_killed(monkeypatch):
    Path("conftest.py").write_text(DEVICE_OPTION)
    Path("test_some.py").write_text(KILLED_TESTS)
    monkeypatch.setattr(gpu_report, "cores", lambda: 0)  # Without workers, the test's process is pytest's own.
    outcomes = gpu_report.run_tests("sim", ["test_some.py"], 100)
    assert not outcomes.are_good
    assert outcomes.passed == 1
    assert "These did not finish:\n\n- `test_some.py::test_last`" in gpu_report.describe_tests(outcomes, True)


@pytest.mark.usefixtures("_in_empty_folder")
def test_a_failed_benchmark_is_on_the_page_with_the_others(monkeypatch):
    def run_apart(name, *_):
        result = Result(name, f"About {name}")
        with result.attempt("A peer"):
            if name == "small":
                raise OSError(f"{platform.node()} has no /home/someone/file")
        return result

    monkeypatch.setattr(gpu_report, "run_tests", lambda *_: gpu_report.Outcomes(0, 1.0, passed=1))
    monkeypatch.setattr(gpu_report, "run_apart", run_apart)
    with pytest.raises(SystemExit, match=r"These failed: the benchmark small\.$"):
        gpu_report.main(["--device", "sim", "--out", "page.md"])
    page = Path("page.md").read_text(encoding="utf-8")
    assert "A peer failed with `OSError: HOST has no file`." in page
    assert "## About save" in page


@pytest.mark.parametrize(("code", "words"), [(None, "time ran out"), (4, "exit code 4")])
def test_tests_that_did_not_finish_are_no_success(code, words):
    outcomes = gpu_report.Outcomes(code, 1.0, passed=3)
    assert not outcomes.are_good
    assert words in gpu_report.describe_tests(outcomes, is_selection=False)


def test_without_a_gpu_it_says_so_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="needs a CUDA GPU"):
        gpu_report.main(["--out", str(tmp_path / "page.md")])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "is_real"),
    [(Options("cuda"), True), (Options("cuda", small=True), False), (Options("sim", small=True), False)],
)
def test_only_real_times_get_verdicts_and_go_to_the_docs(options, is_real):
    result = Result("a", "A", goals=[Goal("Be quick.", "It was slow.", is_met=False)])
    page = gpu_report.make_page(options, "A machine.", "## Tests", [result])
    assert ("The goal was missed." in page) == is_real
    assert ("times mean nothing" in page) != is_real
    assert gpu_report.default_page(options).is_relative_to(ROOT / "docs") == is_real


@pytest.mark.slow
@pytest.mark.usefixtures("_in_empty_folder")
def test_a_benchmark_that_dies_is_a_failure():
    result = runner.run_apart("waits", Options("cpu", small=True, prepare="sys:exit"))
    assert result.failures == ["The benchmark failed, as it died with the exit code 0."]


@pytest.mark.slow
def test_a_process_that_hangs_is_ended():
    began = time.monotonic()
    assert runner.run_python(["-c", "import time; time.sleep(100)"], 0.5, {}) is None
    assert time.monotonic() - began < 30


def test_a_counter_that_sees_no_waits_is_refused(tmp_path):
    blind = setup.Setup(torch.device("cpu"), True, tmp_path, lambda: contextlib.nullcontext([]))
    with pytest.raises(RuntimeError, match="the counter has found 0"):
        waits.measure(blind)


def test_cudas_counter_adds_the_calls_that_the_debug_mode_overlooks(monkeypatch):
    modes = []
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    with setup.cuda_waits() as places:
        for _ in range(2):
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        warnings.warn("Synchronization debug mode is a prototype feature", stacklevel=1)
        torch.Event("cpu").synchronize()
    assert modes == ["warn", "default"]
    assert [place.partition(":")[0] for place in places] == ["tests/test_gpu_report.py"] * 3
