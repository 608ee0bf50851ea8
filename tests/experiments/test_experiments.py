"""The experiments, as their users launch them."""

import math
import os
import subprocess
import sys
import wave
from unittest import mock

import numpy as np
import pytest

import resumable as rs
from experiments import divergence, language_model, speech, speech_ctc
from resumable.lifecycle.lifecycle import Lifecycle
from tests.support import toy
from tests.support.cases import exhaustive
from tests.support.faults import Once
from tests.support.launchers import ENVIRONMENT, ROOT, TORCHRUN
from tests.support.ranks import KILLED, attempt, die, on_ranks


def demo(folder, *args):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, ROOT / "experiments" / "demo.py", *map(str, args)]
    text = subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "The same bits." in text
    (killed,) = folder.glob("runs/*/killed")
    ranks = rs.read(killed).starts[-1]["environment"]["ranks"]
    launcher = [*TORCHRUN, "--standalone", f"--nproc-per-node={ranks}"] if ranks > 1 else [sys.executable]
    assert_reproduces(killed, [*launcher, *map(str, args[args.index("--") + 1 :])])
    return rs.read(killed)


def assert_reproduces(run, command, **options):
    with mock.patch.dict(os.environ, ENVIRONMENT):
        found = rs.reproduce(run, [*command, "--out={out}", "--resume"], **options)
    assert found.exact and not found.changes.keys() & {"Settings", "Data"}, found.message


@pytest.mark.slow
def test_the_language_model_learns_and_survives_sigkill(tmp_path):
    script = [language_model.__file__, "--max-steps=150", "--max-tokens=512", "--save-every=20"]
    view = demo(tmp_path, "--kill-at", 50, "--", *script)
    assert [bool(start["stop"]) for start in view.starts] == [False, True]
    assert view.progress.best_score < math.log(26)


@pytest.mark.exhaustive
def test_the_language_model_moves_between_ranks_under_the_elastic_engine(tmp_path):
    script = [language_model.__file__, "--max-steps=60", "--max-tokens=256", "--save-every=5", "--engine=elastic"]
    view = demo(tmp_path, "--ranks", 1, 3, "--kill-at", 10, "--", *script, "--micro-batches=4")
    assert [start["environment"]["ranks"] for start in view.starts] == [1, 3]


def write_tone(path, pitch, rate=8000):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((9000 * np.sin(np.arange(3000 + 7 * pitch) * math.tau * pitch / rate)).astype("<i2").tobytes())


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_speech_classifier_learns_and_survives_sigkill_under_torchrun(tmp_path):
    for digit in range(4):
        for take in range(15):
            write_tone(tmp_path / f"{digit}_tone_{take}.wav", 200 * 2**digit + take)
    script = [speech.__file__, "--data", tmp_path, "--batch-size=8", "--epochs=30", "--save-every=5", "--workers=1"]
    view = demo(tmp_path, "--ranks", 2, "--kill-at", 20, "--", *script)
    assert view.starts[-1]["environment"]["ranks"] == 2 and view.starts[-1]["progress"]["step"] > 0
    assert view.history("test/acc") == [(60, 1.0)]


@pytest.mark.exhaustive
def test_a_run_of_the_sloppy_resume_study_reproduces(tmp_path):
    for take in range(15):
        write_tone(tmp_path / f"{take % 2}_tone_{take}.wav", 200 + take)
    script = [sys.executable, "-m", "experiments.studies.sloppy_resume", f"--data={tmp_path}", "--batch-size=2"]
    script += ["--steps=9", "--preempt-every=3"]
    subprocess.run([*script, f"--out={tmp_path / 'run'}"], env=os.environ | ENVIRONMENT, check=True)
    assert_reproduces(tmp_path / "run", script, whole=True)


def test_text_reads_alike_however_it_was_saved(tmp_path):
    (tmp_path / "clean").write_text("one líne\nanother\n", encoding="utf-8")
    (tmp_path / "messy").write_bytes("\ufeffone líne \r\n\r\n \r\nanother".encode())
    for name in "clean", "messy":
        assert language_model.read_passages(tmp_path / name, 7) == ["one lí".encode(), b"ne", b"another"]


@pytest.mark.parametrize(("data", "words"), [(b"", "at least two"), ("a\nb".encode("utf-16"), "must be a UTF-8 text")])
def test_unusable_text_is_refused(tmp_path, data, words):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(SystemExit, match=words):
        language_model.read_passages(tmp_path / "text", 8)


def test_unusable_recordings_are_refused(tmp_path):
    with pytest.raises(SystemExit, match="needs files like"):
        speech.split_files(tmp_path)
    write_tone(tmp_path / "1_tone_0.wav", 200, rate=16000)
    with pytest.raises(SystemExit, match=r"1_tone_0\.wav must be a 16-bit mono WAV file at 8000 Hz"):
        speech.Digits([tmp_path / "1_tone_0.wav"], augment=False)


def test_error_rates():
    assert speech_ctc.error_rates([("kitten", "sitting"), ("", "one"), ("two", "two")]) == {"cer": 6 / 13, "wer": 2 / 3}


# A script takes the GPU by itself where there is one. The simulated device is too slow for these.
RECIPES = ["speech_ctc", "language_model", "lora"]
RECIPES_ON_A_GPU = [pytest.param(name, marks=pytest.mark.gpu, id=f"{name} on a GPU") for name in RECIPES]


def tiny_base(folder):
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "the": 1, "a": 2, "of": 3}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    config = transformers.GPT2Config(vocab_size=4, n_embd=8, n_layer=1, n_head=1, n_positions=64)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [*map(exhaustive, RECIPES), *RECIPES_ON_A_GPU])
def test_the_recipes_run_and_survive_sigkill(tmp_path, recipe):
    for digit in range(4):
        for take in range(12):
            write_tone(tmp_path / f"{digit}_tone_{take}.wav", 200 * 2**digit + take)
    options = {
        "speech_ctc": lambda: [f"--data={tmp_path}", "--epochs=40", "--max-frames=400"],
        "language_model": lambda: [
            f"--config={ROOT}/experiments/configs/scaled_adam.yaml",
            "--max-steps=80",
            "--save-every=5",
        ],
        "lora": lambda: [f"--base={tiny_base(tmp_path / 'base')}", "--max-steps=200", "--validate-every=10"],
    }
    view = demo(tmp_path, "--kill-at", 20, "--", "-m", f"experiments.{recipe}", *options[recipe]())
    assert not view.inexact_kernels
    losses = [value for _, value in view.history("train/loss")]
    assert sum(losses[-5:]) < sum(losses[:5]) and view.starts[-1]["progress"]["step"] > 0


def diverging(path, *flags, dies_in=None):
    if dies_in:
        method, call = dies_in
        fault, original = Once(call, die), getattr(Lifecycle, method)
        setattr(Lifecycle, method, lambda *args, **kwargs: fault() or original(*args, **kwargs))
    sys.argv = ["divergence.py", "--out", str(path), "--resume", *flags]
    divergence.main()


@pytest.mark.exhaustive
def test_the_spike_guard_saves_a_run_that_diverges_also_when_it_is_killed_in_the_rollback(tmp_path):
    (error,) = attempt(1, diverging, tmp_path / "unguarded")
    assert isinstance(error, rs.Diverged)
    on_ranks(1, diverging, tmp_path / "guarded", "--guard")
    scores = dict(rs.read(tmp_path / "guarded").history("valid/loss"))
    assert scores[400] < scores[150]

    for dies_in in ("restore", 1), ("next_step", 20):
        assert attempt(1, diverging, tmp_path / "killed", "--guard", dies_in=dies_in) == [KILLED]
    on_ranks(1, diverging, tmp_path / "killed", "--guard")
    assert toy.outcome(tmp_path / "killed") == toy.outcome(tmp_path / "guarded")
    assert_reproduces(tmp_path / "killed", [sys.executable, divergence.__file__, "--guard"], whole=True)
