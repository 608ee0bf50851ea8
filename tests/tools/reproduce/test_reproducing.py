"""`resumable reproduce` on real scripts: what it confirms, what it finds, and what it leaves alone."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import resumable as rs
from resumable.history.ledger import Ledger
from tests.support import command, toy
from tests.support.cases import exhaustive
from tests.support.errors import raises
from tests.support.launchers import TORCHRUN
from tests.support.ranks import wait_until
from tests.tools.reproduce import scripts
from tests.tools.reproduce.scripts import COMMAND, STYLES

pytestmark = pytest.mark.slow

ON_A_GPU = [pytest.param(style, marks=pytest.mark.gpu, id=f"{style} on a GPU") for style in STYLES]


@pytest.mark.parametrize("style", ["fit", exhaustive("own loop"), "protected", *ON_A_GPU])
def test_a_run_reproduces_and_a_changed_line_and_a_changed_sample_are_named(style, tmp_path):
    scripts.write(style)
    scripts.train()
    before = scripts.contents(tmp_path / "runs")
    code, text = command.finished("reproduce", "runs/a", "--", *COMMAND)
    assert code == 0, text
    assert "Reproduced bit for bit" in text and "train/loss" in text and "No change was found" in text
    assert "Every step's batches had the run's checksum" in text

    scripts.edit("layers.py", "Dropout(0.1)", "Dropout(0.2)")
    found = rs.reproduce("runs/a", COMMAND, first=8)
    assert (found.exact, found.step, found.changes) == (False, 9, {"Code": ["layers.py has been edited"]})
    assert "train/loss" in found.metrics and "model 0.weight" in found.tensors
    scripts.edit("layers.py", "Dropout(0.2)", "Dropout(0.1)")

    samples = np.load("samples.npy")
    samples[19, 1] = np.nextafter(samples[19, 1], 9) + 0.5
    np.save("samples.npy", samples)
    code, text = command.finished("reproduce", "runs/a", "--from=0", "--to=8", "--", *COMMAND)
    assert code == 1 and "NOT REPRODUCED" in text and "Code:" not in text
    step = int(text.partition("The first step that differs is ")[2].partition(":")[0])
    assert f"Data: sample 19 has changed, which step {step} trains on." in text

    assert scripts.contents(tmp_path / "runs") == before
    assert Path("uploaded").read_text() == "x"


@pytest.mark.parametrize("style", ["fit", exhaustive("own loop"), exhaustive("protected")])
def test_the_lowest_bit_of_one_steps_loss_is_found(style):
    scripts.write(style)
    scripts.train(FLIP="loss,10,0")
    found = rs.reproduce("runs/a", COMMAND, first=8)
    assert (found.exact, found.step, found.metrics, found.changes) == (False, 10, ("train/loss",), {})
    assert "a machine has computed wrongly" in found.message


@pytest.mark.parametrize("style", [exhaustive("own loop"), "protected"])
def test_the_lowest_bit_of_one_weight_is_found(style):
    scripts.write(style)
    scripts.train(FLIP="weight,8,0")
    found = rs.reproduce("runs/a", COMMAND, whole=True)
    assert (found.exact, found.step, found.metrics, found.tensors) == (False, 8, (), ("model 0.weight",))
    assert "model 0.weight: 1 of 24 elements" in found.message


def test_a_refactoring_is_shown_to_change_nothing_and_a_timing_can_be_ignored():
    logs_time = ("        step.update()", "        step.log('time', time.time())\n        step.update()")
    scripts.write("own loop", logs_time)
    scripts.train()
    scripts.edit("train.py", ".square()", ".pow(2)")
    scripts.edit("train.py", "resume=True", "config={'new': 1}")
    found = rs.reproduce("runs/a", COMMAND)
    assert (found.exact, found.metrics) == (False, ("train/time",)) and "--ignore" in found.message

    found = rs.reproduce("runs/a", COMMAND, ignore=["*/time"], last=11, scratch="kept")
    assert found.exact and found.steps == (8, 11) and list(found.changes) == ["Code", "Settings"]
    assert "not compared: train/time" in found.message and "keeps no checkpoint of it" in found.message
    assert rs.read("kept/run").progress.step == 11


def test_tensors_in_plain_variables_are_compared_whatever_a_refactoring_has_added():
    averages = "        average.lerp_(model[0].weight.detach(), 0.1)\n        total = total + 2 * value.detach()\n"
    begins = "steps = 0\naverage = model[0].weight.detach().clone()\ntotal = 0"
    scripts.write("protected", ("steps = 0", begins), ("        run.log(", f"{averages}        run.log("))
    scripts.train()
    scripts.edit("train.py", "        run.log(", "        another = 3 * value.detach()\n        run.log(")
    scripts.edit("train.py", "0.1)", "0.2)")
    assert rs.reproduce("runs/a", COMMAND).tensors == ("variable average",)
    scripts.edit("train.py", "total + 2", "total + 4")
    assert rs.reproduce("runs/a", COMMAND, ignore=["average"]).tensors == ("variable of float32[]",)


@pytest.mark.parametrize("style", ["fit", exhaustive("protected")])
def test_a_checkpoint_from_before_its_steps_validation_is_compared_as_it_is(style):
    failing = {
        "fit": (
            "        return value",
            "        assert model.training or 'FAIL' not in os.environ\n        return value",
        ),
        "protected": (
            "value)\nopen(",
            "value)\n    assert 'FAIL' not in os.environ\n    run.log({'valid/loss': 1})\nopen(",
        ),
    }
    scripts.write(style, failing[style])
    scripts.train(exits=1, FAIL="1")
    assert rs.read("runs/a").info(7)["owes_validation"]
    scripts.train()
    found = rs.reproduce("runs/a", COMMAND, first=4, last=8)
    assert found.exact and "at steps 7, 8" in found.message and "valid/loss" in found.message


KEEPS_FILES = """
        for file in log, emptied:
            print(steps, file=file)
        with open("rows.csv", "a") as file:
            print(steps, file=file)
        if latest:
            torch.load(latest)
            torch.save(steps, latest)
            os.remove(latest)
        latest = f"{out}/{steps}.pt"
        torch.save(steps, latest)
        if "STRAY" in os.environ:
            open("runs/a/stray", "w")
open("""


def test_the_scripts_own_files_serve_the_reproduction_and_stay_as_they_are(tmp_path, monkeypatch):
    opens = "steps = 0\nlatest = None\nlog = open('log.csv', 'a')\nemptied = open('emptied.csv', 'w')"
    protects = "protect(out + '/checkpoints', track={'rows': __import__('pathlib').Path('rows.csv')},"
    makes_folder = "os.makedirs(out + '/checkpoints/tensorboard/mine', exist_ok=True)\nmodel = build"
    edits = [
        ("steps = 0", opens),
        ("\nopen(", KEEPS_FILES),
        ("protect(out,", protects),
        ("model = build", makes_folder),
    ]
    scripts.write("protected", *edits)
    scripts.train("runs/old")
    shutil.copy("runs/old/14.pt", "runs/old/12.pt")
    Path("runs/old").rename("runs/a")

    def files():
        return {path: data for path, (data, _) in scripts.contents(tmp_path).items()}

    before = files()
    assert rs.reproduce("runs/a/checkpoints", COMMAND, first=12, last=13).exact
    monkeypatch.setenv("STRAY", "1")
    with raises("script_ended", "may not change this file", "stray"):
        rs.reproduce("runs/a/checkpoints", COMMAND, first=0)
    assert files() == before


@pytest.mark.exhaustive
def test_a_folder_that_is_named_by_the_time_and_a_setting_that_is_a_path():
    scripts.write("fit", ("Run(out,", "Run(f'{out}/{time.time()}', config={'data': '/home/data'},"))
    scripts.train()
    scripts.edit("train.py", "/home/data", "/mnt/data")
    found = rs.reproduce(next(Path("runs/a").iterdir()), COMMAND, first=4, last=8)
    assert found.exact and "config.data has another value" in found.message and "/data" not in found.message


@pytest.mark.exhaustive
def test_what_shows_no_result_is_not_called_reproduced():
    scripts.write("protected")
    scripts.train()
    scripts.edit("train.py", "run.log(loss=value)", "run.log(error=value)")
    assert "train/loss was" in rs.reproduce("runs/a", COMMAND).message

    no_training = ["optimizer = torch.optim.Adam(model.parameters(), lr=0.01)", "optimizer.zero_grad()"]
    no_training += ["value.backward()", "optimizer.step()", "run.log(loss=value)"]
    scripts.write("protected", *((line, "pass") for line in no_training))
    scripts.train("runs/b")
    with raises("nothing_to_compare"):
        rs.reproduce("runs/b", COMMAND)


def test_sigterm_ends_the_script_too(tmp_path):
    toy.train("run", epochs=1)
    (tmp_path / "scratch").mkdir()
    waits = "import os, time; open('pid.new', 'w').write(str(os.getpid())); os.rename('pid.new', 'pid'); time.sleep(99)"
    words = ["reproduce", "run", "--", sys.executable, "-c", waits, "{out}"]
    with command.started(*words, env={"TMPDIR": str(tmp_path / "scratch")}) as process:
        wait_until(Path("pid").exists)
        process.terminate()
        assert process.wait(30)
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("pid").read_text()), 0)
    assert not list((tmp_path / "scratch").iterdir())


def test_a_script_that_ignores_out_or_ends_too_early_reproduces_nothing(tmp_path):
    scripts.write("fit")
    scripts.train()
    Path("protected.py").write_text("import resumable as rs; rs.protect('runs/a'); open('runs/a/run.json', 'w')")
    before = scripts.contents(tmp_path / "runs")
    with raises("script_ended", "Pass it {out}"):
        rs.reproduce("runs/a", [sys.executable, "train.py", "runs/a", "{out}"])
    with raises("script_ended", "Pass it {out}"):
        rs.reproduce("runs/a", [sys.executable, "protected.py", "{out}"])
    with raises("script_ended"):
        rs.reproduce("runs/a", [sys.executable, "-c", "pass", "{out}"])
    assert scripts.contents(tmp_path / "runs") == before

    scripts.edit("train.py", "epochs=2", "max_steps=13")
    found = rs.reproduce("runs/a", COMMAND, first=12)
    assert not found.exact and "ended its training at step 13" in found.message


@pytest.mark.exhaustive
@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_on_two_ranks(engine):
    scripts.write("fit", ("resume=True", f"resume=True, engine='{engine}'"))
    launcher = [*TORCHRUN, "--standalone", "--nproc-per-node=2"]
    scripts.train(launcher=launcher)
    assert rs.reproduce("runs/a", [*launcher, "train.py", "{out}"], whole=True).exact
    samples = np.load("samples.npy")
    samples[5] = 0
    np.save("samples.npy", samples)
    found = rs.reproduce("runs/a", [*launcher, "train.py", "{out}"], whole=True)
    assert found.changes["Data"][0].startswith("sample 5 has changed")
    assert "ranks was 2 and is now 1" in rs.reproduce("runs/a", COMMAND).changes["Hardware"]


@pytest.mark.exhaustive
def test_a_run_that_has_gone_back_after_a_divergence():
    guard = "epochs=4, spike_guard=rs.SpikeGuard(window=8, patience=3, go_back=4, deviations=20),"
    diverges = "        return (value + 10) * (1000 if model.training and 15 < run.progress.step < 19 else 1)"
    scripts.write("fit", ("epochs=2,", guard), ("        return value", diverges))
    scripts.train()
    assert any("passed_over" in record for record in Ledger(Path("runs/a")).steps())
    assert rs.reproduce("runs/a", COMMAND, whole=True).exact
    with raises("bad_stretch", "twice"):
        rs.reproduce("runs/a", COMMAND, first=0, last=18)
