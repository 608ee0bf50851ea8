"""The launcher, on real processes and signals."""

import dataclasses
import json
import os
import signal
from pathlib import Path

import pytest

import resumable as rs
from resumable.tools.study import local
from resumable.tools.study.folder import Study
from tests.support import toy
from tests.support.command import finished, invoke, started
from tests.support.errors import raises, shows
from tests.support.ranks import is_alive, wait_until
from tests.tools.study import toy_cell
from tests.tools.study.cells import TINY, TOY

pytestmark = pytest.mark.slow
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
needs_two_cores = pytest.mark.skipif(CORES < 2, reason="cells side by side need two cores")


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    yield
    for flag in tmp_path.glob("hold-*"):
        flag.unlink()


def ablate(*options, seeds="1,2", vary="x=a,b"):
    return ["ablate", "study", "--seeds", seeds, "--vary", vary, *options, "--", *TINY, "{x}"]


def launches(key="name"):
    lines = Path("launches").read_text().split("\n")[:-1] if Path("launches").exists() else []
    return [json.loads(line)[key] for line in lines]


def touch(*names):
    for name in names:
        Path(name).touch()


def read_until(process, words):
    assert any(words in line for line in process.stdout)


def test_only_missing_work_is_done_and_a_failed_cell_is_tried_again():
    touch("fail-b-1")
    code, text = finished(*ablate())
    assert (code, launches()) == (1, ["a-1", "b-1", "a-2", "b-2"])
    assert "it went wrong" in Path(text.partition("x=b, seed 1: exit code 1. See ")[2].splitlines()[0]).read_text()
    assert "x=b (seed 1), failed: exit code 1; see " in invoke("report", "study").stdout

    Path("fail-b-1").unlink()
    assert (finished(*ablate())[0], launches()[4:]) == (0, ["b-1"])
    assert (finished(*ablate(seeds="2,3", vary="x=c,a"))[0], launches()[5:]) == (0, ["c-2", "c-3", "a-3"])
    study = Study.read(Path("study"))
    assert (list(study.variants), study.seeds) == (["x=a", "x=b", "x=c"], [1, 2, 3])

    study.cells[0].run.rmdir()
    assert (finished(*ablate())[0], launches()[8:]) == (0, ["a-1"])


def test_values_reach_the_command_as_typed_and_names_stay_in_the_study():
    Path("v.yaml").write_text("../../up: {x: 010, y: '$(touch shell); *'}\n/tmp/A: {x: no, y: 1e-3}\n")
    assert finished("ablate", "study", "--seeds=1", "--variants=v.yaml", "--", *TINY, "{x}", "{y}")[0] == 0
    assert launches("words") == [["010", "$(touch shell); *"], ["no", "1e-3"]]
    assert {Path(out).resolve().parents[1] for out in launches("out")} == {Path("study/runs").resolve()}


def test_a_changed_design_is_never_mixed_with_old_results():
    def launch(values, *words, options=()):
        Path("v.yaml").write_text(f"base: {{x: {values}}}")
        return finished("ablate", "study", "--seeds=1", "--variants=v.yaml", *options, "--", *words)

    # With no results yet, a mistake can be mended.
    code, text = launch("z", "true", "{out}", "{seed}", "{x}")
    assert code == 1 and shows(text, "{out}")
    assert launch("a", *TINY, "{x}")[0] == 0
    before = Path("study/study.json").read_bytes()
    for (code, text), values in [
        (launch("b", *TINY, "{x}"), ["base", "{'x': 'a'}", "{'x': 'b'}"]),
        (launch("a", *TINY, "{x}", "--more"), ["--more"]),
        (launch("a", *TINY, "{x}", options=["--threads=2"]), ["--threads", 1, 2]),
    ]:
        assert code == 1 and shows(text, *values)
    assert (launches(), Path("study/study.json").read_bytes()) == (["a-1"], before)


def test_threads_belong_to_the_study_and_cores_are_not_oversubscribed():
    code, text = finished(*ablate("--jobs=2", seeds="1"), env={"OMP_NUM_THREADS": str(CORES + 1)})
    assert code == 0 and "Running 1 at a time, not 2" in text
    assert [line.split()[0] for line in text.splitlines()[1:5]] == ["started", "done"] * 2
    assert finished(*ablate(), env={"OMP_NUM_THREADS": "1"})[0] == 0
    assert launches("threads") == [str(CORES + 1)] * 4


@pytest.mark.parametrize(
    ("listed", "gpus"), [("3, 1", ["3", "1"]), ("", []), ("-1", []), ("GPU-a,MIG-b,-1,2", ["GPU-a", "MIG-b"])]
)
def test_the_inherited_gpus(monkeypatch, listed, gpus):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert local.visible_gpus() == gpus


def test_there_are_no_more_cells_at_a_time_than_gpus_allow():
    _, text = finished(*ablate("--jobs=2", "--gpus=2", seeds="1"), env={"CUDA_VISIBLE_DEVICES": "4,2,7"})
    assert "Running 1 at a time" in text and launches("gpus") == ["4,2"] * 2


@needs_two_cores
def test_after_sigkill_an_orphan_keeps_its_gpu_and_is_not_run_twice():
    gpus = {"env": {"CUDA_VISIBLE_DEVICES": "5,3"}}
    touch("hold-a-1", "hold-b-1")
    with started(*ablate("--jobs=2"), **gpus) as first:
        wait_until(lambda: len(launches()) == 2)
        with raises("busy", "study"):
            invoke(*ablate())
        first.kill()
    Path("hold-b-1").unlink()
    with started(*ablate("--jobs=2"), **gpus) as second:
        read_until(second, "done      x=b, seed 2")
        assert second.poll() is None
        Path("hold-a-1").unlink()
        assert second.wait(100) == 0
    on = sorted(zip(launches(), launches("gpus"), strict=True))
    assert on == [("a-1", "5"), ("a-2", "3"), ("b-1", "3"), ("b-2", "3")]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "Ctrl-C"])
def test_a_signal_makes_cells_save_and_starts_no_more(number):
    touch("hold-b-1")
    with started(*ablate(seeds="1", vary="x=a,b,c"), preexec_fn=hear_ctrl_c) as launcher:
        wait_until(lambda: len(launches()) == 2)
        launcher.send_signal(number)
        assert launcher.wait(100) == 75
    assert Path("saved-b-1").exists() and launches() == ["a-1", "b-1"]
    Path("hold-b-1").unlink()
    assert (finished(*ablate(seeds="1", vary="x=a,b,c"))[0], launches()[2:]) == (0, ["b-1", "c-1"])


def hear_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # The tests may run in the background.


def test_signals_reach_an_orphan_and_a_second_ctrl_c_kills_it():
    touch("hold-a-1", "deaf")
    with started(*ablate()) as first:
        (pid,) = wait_until(lambda: launches("pid"))
        first.kill()
    with started(*ablate(), preexec_fn=hear_ctrl_c) as second:
        read_until(second, "waiting")
        second.send_signal(signal.SIGINT)
        wait_until(Path("saved-a-1").exists)
        assert is_alive(pid)
        second.send_signal(signal.SIGINT)
        assert second.wait(100) == 75
    wait_until(lambda: not is_alive(pid))


def test_a_study_killed_midway_gives_the_report_of_an_unbroken_one():
    words = ["ablate", "killed", "--seeds=1,2", "--vary=lr=0.02,0.05", "--", *TOY]
    touch("hold-0.05-1")
    with started(*words) as launcher:
        wait_until(Path("holding").exists, timeout=200)
        cell = Study.read(Path("killed")).cells[1]
        wait_until(lambda: rs.read(cell.run).bundles)
        launcher.kill()
        os.killpg(cell.record["group"], signal.SIGKILL)
    wait_until(lambda: not cell.is_running)
    midway = invoke("report", "killed").stdout
    assert "lr=0.05 (seed 1), interrupted at step" in midway and "lr=0.02 (seed 2), missing" in midway
    Path("hold-0.05-1").unlink()
    with started(*words) as launcher:
        (unbroken := dataclasses.replace(cell.study, path=Path("unbroken"))).write()
        for each in unbroken.cells:
            toy_cell.train(each.run, each.seed, float(each.filled("{lr}")))
        assert launcher.wait(200) == 0

    assert [len(rs.read(cell.run).starts) for cell in cell.study.cells] == [1, 2, 1, 1]
    for form in "text", "csv", "markdown", "json":
        for at in "last", "best":
            killed, whole = (invoke("report", name, "--format", form, "--at", at) for name in ("killed", "unbroken"))
            assert killed.stdout.replace('"killed/', '"unbroken/') == whole.stdout
    rows = json.loads(whole.stdout)["metrics"]["valid/loss"]
    assert rows[1]["values"]["1"] == min(value for _, value in rs.read(cell.run).history("valid/loss"))
    assert [row["n"] for row in rows] == [2, 2] and rows[1]["p_holm"] > 0
    assert [note.partition(":")[0] for note in json.loads(whole.stdout)["notes"]] == ["Too few seeds"]
    assert "killed or failed" in invoke("report", "killed", "--format=html").stdout


def test_cells_fork_from_their_seeds_parent():
    toy_cell.train("parent-3", 3, 0.02, keep_last=9)
    fork = ["--fork=parent-{seed}", "--fork-at=6", "--jobs=2"]
    assert finished("ablate", "study", "--seeds=3", "--vary=lr=0.02,0.05", *fork, "--", *TOY)[0] == 0
    same, changed = (cell.run for cell in Study.read(Path("study")).cells)
    assert toy.outcome(same) == toy.outcome("parent-3")
    ours, theirs = (rs.read(run).history("train/lr") for run in (changed, "parent-3"))
    assert rs.read(changed).parent["step"] == 6 and ours[:6] == theirs[:6] and ours[6] != theirs[6]
    assert "No run was preempted" in invoke("report", "study", "--format=html").stdout
