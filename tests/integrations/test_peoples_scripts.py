"""Scripts in the styles that people write, with only our lines added.

The files in `scripts/` were written by a language model that had not seen this project. They are protected here.
"""

import functools
import os
import re
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest

import resumable as rs
from resumable.errors import Preempted
from tests.support import protected, toy
from tests.support.cases import exhaustive, on_devices
from tests.support.devices import DEVICE
from tests.support.errors import raises
from tests.support.launchers import ENVIRONMENT
from tests.support.ranks import KILLED, attempt, on_ranks
from tests.tools.reproduce.scripts import contents, edit

pytestmark = pytest.mark.slow

PARSED = r"args = \w+\.parse_args\(\)|args = parse_args\(\)|def main\(args\):"
# For each plain script, what gets run.loop around it, in brackets.
LOOPS = {
    "tutorial": ["in <range(num_epochs)>", "enumerate(<train_loader>)"],
    "imagenet_style": ["in <range(args.epochs)>", "train_one_epoch(<train_loader>,"],
    "trainer_class": ["in <range(1, self.config.max_epochs + 1)>", "in <self.train_loader>", "in <self.val_loader>"],
    "steps_only": ["in <range(max_steps)>"],
    "gan": ["in <range(args.niter)>", "enumerate(<dataloader>, 0)"],
    "folds": ["in <range(CFG.n_folds)>", "in <range(CFG.epochs)>", "in <range(0, len(order), CFG.bs)>"],
    "two_stages": ["in <range(epochs)>", "_ in <loader>", "in <range(args.finetune_epochs)>", "in <labeled>"],
    "diffusion": ["in <pbar>", "forever(<DataLoader(blobs, batch_size=8, shuffle=True, drop_last=True)>)"],
    "ppo": [
        "in <range(args.num_iterations)>",
        "in <range(args.update_epochs)>",
        "in <range(0, args.num_steps, args.minibatch_size)>",
    ],
    "inference": ["tqdm(<loader>,"],
    "ddp": ["in <range(args.epochs)>", "enumerate(<train_loader>,"],
    "fully_sharded": ["in <range(args.epochs)>", "enumerate(<loader>)"],
    "with_accelerate": ["in <range(args.num_train_epochs)>", "in <train_dataloader>"],
}
TRAINERS = {"hugging_face": "train_result = trainer.train()", "with_lightning": "trainer.fit("}
STOPPED = [exhaustive(name) if name in ("folds", "fully_sharded") else name for name in [*LOOPS, *TRAINERS]]
ON_THE_DEVICE = ["tutorial", "imagenet_style", "gan", "diffusion"]
if DEVICE == "cuda":  # The libraries know nothing of the simulated device, and a real one has time for more.
    ON_THE_DEVICE += ["trainer_class", "steps_only", "two_stages", "with_accelerate", *TRAINERS]


def add_our_lines(name, folder):
    text = (Path(__file__).with_name("scripts") / f"{name}.py").read_text()
    if name in TRAINERS:
        text = text.replace(TRAINERS[name], f"rs.protect(trainer)\n    {TRAINERS[name]}")
    else:
        line = re.search(rf"^( *)({PARSED})\n", text, re.MULTILINE)
        indent = "    " if line[0].startswith("def") else line[1]
        text = text.replace(line[0], f"{line[0]}{indent}globals()['run'] = rs.protect(args.out)\n")
    for loop in LOOPS.get(name, ()):
        plain = loop.replace("<", "").replace(">", "")
        assert text.count(plain) == 1, plain
        text = text.replace(plain, loop.replace("<", "run.loop(").replace(">", ")"))
    file = folder / f"{name}.py"
    file.write_text(text.replace("import torch\n", "import torch\nimport resumable as rs\n", 1))
    return file


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    import transformers

    folder = tmp_path_factory.mktemp("gpt2")
    config = transformers.GPT2Config(vocab_size=100, n_embd=8, n_layer=1, n_head=1, n_positions=8)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


def arguments_for(name, request):
    return ["--model", str(request.getfixturevalue("tiny_model"))] if name in TRAINERS else []


def prove(file, folder, arguments):
    protected.assert_exact(lambda out: protected.run_file(file, out, *arguments), folder)


@pytest.mark.parametrize("name", on_devices(STOPPED, *ON_THE_DEVICE))
def test_a_stop_at_every_step_changes_nothing(tmp_path, name, request):
    prove(add_our_lines(name, tmp_path), tmp_path, arguments_for(name, request))


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("ddp", 3),
        exhaustive("fully_sharded", 2),
        exhaustive("ddp", 2),
        exhaustive("fully_sharded", 3),
        *(exhaustive(name, ranks) for name in ["with_accelerate", *TRAINERS] for ranks in (2, 3)),
    ],
)
def test_the_same_on_several_ranks(tmp_path, name, ranks, request):
    on_ranks(ranks, prove, add_our_lines(name, tmp_path), tmp_path, arguments_for(name, request), timeout=280)


def log_a_result(file):
    """What `reproduce` asks of the inference script, as it trains nothing."""
    line = "all_probs.append(probs)"
    edit(file, line, f"{line}; run.log(confidence=probs.max())")


@pytest.mark.parametrize("name", [*map(exhaustive, [*LOOPS, "with_lightning"]), "hugging_face"])
def test_a_run_reproduces_and_stays_as_it_is(tmp_path, name, request):
    file = add_our_lines(name, tmp_path)
    if name == "inference":
        log_a_result(file)
    arguments = arguments_for(name, request)
    for step in 3, 1000:
        protected.launch(protected.run_file, file, tmp_path / "out", *arguments, act=protected.stop_at(step))
    before = contents(tmp_path / "out")
    with mock.patch.dict(os.environ, ENVIRONMENT):
        for whole in False, True:
            found = rs.reproduce(tmp_path / "out", [sys.executable, file, "--out={out}", *arguments], whole=whole)
            assert found.exact and not found.changes.keys() & {"Data", "Settings"}, found.message
    assert contents(tmp_path / "out") == before


@pytest.mark.exhaustive
@mock.patch.dict(os.environ, ENVIRONMENT)
def test_an_inference_job_is_judged_by_what_it_logs(tmp_path):
    file = add_our_lines("inference", tmp_path)
    command = [sys.executable, file, "--out={out}"]
    finish(file, tmp_path / "silent", [])
    with raises("nothing_to_compare"):
        rs.reproduce(tmp_path / "silent", command)

    log_a_result(file)
    finish(file, tmp_path / "logged", [])
    edit(file, "nn.Dropout(0.2)", "nn.Dropout(0.5)")
    found = rs.reproduce(tmp_path / "logged", command)
    assert (found.exact, found.step, found.metrics) == (False, 1, ("train/confidence",))


def finish(file, out, arguments):
    return protected.launch(protected.run_file, file, out, *arguments)


def assert_survives_signals(file, folder, ranks, arguments):
    interrupt = functools.partial(attempt, ranks, protected.run_file_with_signal, file, folder / "killed")
    assert interrupt(signal.SIGKILL, 3, *arguments) == [KILLED] * ranks
    assert {type(result) for result in interrupt(signal.SIGTERM, 5, *arguments)} == {Preempted}
    assert (rs.read(folder / "killed").cause, rs.read(folder / "killed").progress.step) == ("SIGTERM", 5)
    resumed, unbroken = (on_ranks(ranks, finish, file, folder / name, arguments) for name in ("killed", "unbroken"))
    assert protected.same(resumed, unbroken)
    assert toy.outcome(folder / "killed") == toy.outcome(folder / "unbroken")


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("imagenet_style", 1),
        ("inference", 1),
        ("ddp", 3),
        *(exhaustive(name, 1) for name in [*LOOPS, *TRAINERS] if name not in ("imagenet_style", "inference")),
        *(exhaustive(name, 2) for name in ["fully_sharded", "with_accelerate", *TRAINERS]),
    ],
)
def test_real_signals_change_nothing(tmp_path, name, ranks, request):
    assert_survives_signals(add_our_lines(name, tmp_path), tmp_path, ranks, arguments_for(name, request))


@pytest.mark.exhaustive
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", TRAINERS)
def test_lora_on_a_pretrained_model(tmp_path, name, monkeypatch):
    """It downloads distilgpt2."""
    import huggingface_hub

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    model = huggingface_hub.snapshot_download("distilbert/distilgpt2", allow_patterns=["config.json", "*.safetensors"])
    file = add_our_lines(name, tmp_path)
    prove(file, tmp_path / "stops", ["--model", model])
    assert_survives_signals(file, tmp_path / "signals", 1, ["--model", model])
