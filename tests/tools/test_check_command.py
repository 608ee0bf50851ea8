"""`resumable check`, and the comparison of replayed steps."""

import subprocess
import sys

import pytest

import resumable as rs
from resumable import testing
from tests.support import toy
from tests.support.cases import exhaustive
from tests.support.errors import raises
from tests.support.faults import without_rescue
from tests.support.launchers import ENVIRONMENT, SCRIPT, TORCHRUN

SOUND = """
import random, sys, numpy as np, torch, resumable as rs

class Data:
    def __len__(self):
        return 24
    def __getitem__(self, index):
        return torch.full((2,), index + random.random())  # sample

def build():
    return torch.nn.Linear(2, 1)

class Counter:
    count = 0
    def state_dict(self):
        return {"count": self.count}
    def load_state_dict(self, state):
        self.count = state["count"]

reads, early = iter(range(10**6)), build()
with rs.Run(sys.argv[1], resume=True, device="cpu", leave_out="counter.*") as run:
    model, _ = run.prepare(build(), lambda model: torch.optim.Adam(model.parameters()))
    counter = run.track("counter", Counter())
    for step in run.steps(rs.Loader(Data(), batch_size=4), epochs=100):
        counter.count += 1
        for batch in step:
            step.backward(model(batch).square().mean() * (1 + counter.count // 4))
        step.update()
open(__file__ + ".uploaded", "w")
"""


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


def script(folder, old="", new=""):
    assert old in SOUND
    (folder / "train.py").write_text(SOUND.replace(old, new))
    return [sys.executable, folder / "train.py", "{out}"]


def command(*words):
    return subprocess.run([sys.executable, "-m", "resumable", "check", *words], capture_output=True, text=True)


@pytest.mark.slow
def test_a_sound_script_passes(tmp_path):
    result = command("--", *script(tmp_path))
    assert result.returncode == 0, result
    assert "each of 20 steps" in result.stdout and "resumed from steps 1, 6, 15" in result.stdout
    assert "did not include a validation" in result.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


@pytest.mark.slow
@pytest.mark.parametrize("engine", [exhaustive(engine) for engine in ("ddp", "fsdp", "deepspeed")])
def test_under_torchrun_from_a_users_test(engine):
    launcher = [*TORCHRUN, "--standalone", "--nproc-per-node=2"]
    testing.assert_resumes_exactly([*launcher, *SCRIPT, "{out}", "--resume", f"--engine={engine}"], steps=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "step", "part", "deterministic", "cause"),
    [
        exhaustive("prepare(build()", "prepare(early", 0, "model weight", False, "Build the model inside"),
        ("random.random())", "np.random.default_rng().random())", 1, "batch", False, "The data differs"),
        exhaustive(
            "random.random())", "float(next(reads)))", 2, "batch", True, "The data set or its collation keeps state"
        ),
        exhaustive('run.track("counter", Counter())', "Counter()", 4, "train/loss", True, "the loss depends on state"),
        exhaustive(
            'self.count = state["count"]', "pass", 1, "tracked.counter", True, "load_state_dict undoes state_dict"
        ),
    ],
)
def test_a_flaw_is_found_and_explained(tmp_path, old, new, step, part, deterministic, cause):
    verdict = testing.check(script(tmp_path, old, new), steps=5)
    assert (verdict.exact, verdict.step, verdict.deterministic) == (False, step, deterministic)
    assert part in verdict.parts and cause in verdict.message


@pytest.mark.slow
def test_the_command_exits_with_1_on_a_flaw(tmp_path):
    result = command("--steps=2", "--", *script(tmp_path, "prepare(build()", "prepare(early"))
    assert result.returncode == 1 and "First at step 0, in: model weight, model bias" in result.stdout
    assert "Build the model inside" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        exhaustive("resume=True", "resume=False", ["script_ended", "resume=True"]),
        ("sys.argv[1]", "__file__ + '.real run'", ["script_ended", "{out}", "train.py.real run"]),
        ("step.update()", "step.update(); 1 / (2 - step.number)", ["script_ended", "ZeroDivisionError"]),
    ],
)
def test_a_script_that_cannot_be_checked(tmp_path, old, new, expected):
    with raises(*expected):
        testing.check(script(tmp_path, old, new), steps=3)
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


@pytest.mark.parametrize(
    ("words", "expected"),
    [("python train.py", ["needs_placeholder", "{out}"]), ("./nothing {out}", ["not_a_program", "./nothing"])],
)
def test_a_command_that_cannot_be_checked(words, expected):
    with raises(*expected):
        testing.check(words)


@pytest.mark.parametrize("forgetful", [False, True])
def test_a_real_resume_checks_the_steps_that_it_replays(tmp_path, capsys, forgetful):
    def launch(**options):
        calls = []

        def loss(model, batch):
            calls.append(forgetful)
            return toy.loss(model, batch).loss * (1 + sum(calls) / 1000)

        toy.train(tmp_path, loss=loss, save_every=8, keep_best=0, run={"leave_out": "*.calls"}, **options)

    with without_rescue(), pytest.raises(ZeroDivisionError):
        launch(before=lambda run: 1 / (11 - run.progress.step))
    launch()
    warning = "NOT EXACT: step 9 differs from when it was first run"
    assert capsys.readouterr().err.count(warning) == forgetful
    assert [note.startswith(warning) for note in rs.read(tmp_path).starts[1]["notes"]] == [True] * forgetful
