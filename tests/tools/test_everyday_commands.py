"""status, verify, export, fork and diff, as the command line runs them."""

import functools
import json
import re
import subprocess
import sys

import pytest
import safetensors.torch

import resumable as rs
from resumable.tools.cli import main
from tests.support import toy
from tests.support.command import invoke
from tests.support.errors import raises


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*args):
        monkeypatch.setattr(sys, "argv", ["resumable", *map(str, args)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, capsys.readouterr().out

    return run


def test_status(command, replayed):
    code, text = command("status", replayed)
    assert code == 0
    for part in "[bold]run", "18 of 18", "failed: ZeroDivisionError", "resumed from step-00000008-start-1; completed":
        assert part in text
    summary = json.loads(command("status", replayed, "--json")[1])
    assert summary["status"] == "completed"
    assert [summary["progress"][key] for key in ("step", "epoch", "updates", "samples")] == [18, 3, 18, 69]
    assert summary["progress"]["weight"] == 3 * sum(toy.Sequences().lengths)
    assert summary["models"] == {"model": {"parameters": 143, "trainable": 136}}
    assert {"torch", "cpu", "threads", "commit"} <= summary["environment"].keys()


@pytest.mark.slow
def test_status_and_verify_do_not_wait_for_torch(replayed):
    for name in "status", "verify":
        arguments = [sys.executable, "-X", "importtime", "-m", "resumable", name, replayed]
        imports = subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
        assert "xxhash" in imports and "torch" not in imports


def test_verify(command, replayed):
    assert command("verify", replayed)[0] == 0
    (path,) = replayed.glob("bundles/step-00000018-*/model.*")
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    for target in replayed, path.parent:
        code, text = command("verify", target)
        assert code == 1 and f"DAMAGED  {path}" in text


def test_export(command, replayed, tmp_path):
    file = tmp_path / "new" / "best.safetensors"
    assert command("export", replayed, file, "--which", "best")[0] == 0
    weights = safetensors.torch.load_file(file)
    toy.Net().load_state_dict(weights)
    expected = rs.read(replayed).weights("best")
    assert toy.same_bits({name: weights[name] for name in expected}, expected)
    assert "--force" in command("export", replayed, file)[0]


@pytest.mark.parametrize("name", ["status", "verify"])
def test_a_folder_without_a_run(command, tmp_path, name):
    with raises("no_run", tmp_path) as refusal:
        invoke(name, tmp_path)
    assert command(name, tmp_path)[0] == f"error: {refusal.value}"


def test_fork_and_diff(command, tmp_path):
    toy.train(parent := tmp_path / "parent", save_every=5, keep_last=9)
    for name, lr in ("same", 0.02), ("slow", 0.001):
        code, text = command("fork", parent, tmp_path / name, "--at", 5)
        assert code == 0 and "at step 5" in text
        optimizer = functools.partial(toy.adamw, lr=lr)
        toy.train(tmp_path / name, optimizer=optimizer, run={"may_change": ["lr"]}, keep_last=2)
    assert f"fork of   {parent}, at step 5" in command("status", tmp_path / "slow")[1]
    code, text = command("diff", parent, tmp_path / "same")
    assert code == 0 and "the same bits in the 18 steps" in text and "Tensors at step 18: 0 of" in text
    code, text = command("diff", parent, tmp_path / "slow")
    assert code == 1 and "they part at step 6" in text and "which --all lists" in text
    assert re.search(r"optimizer\.lr +\[0\.02, 0\.02\] +\[0\.001, 0\.001\]", text)
    assert "model head.weight" in command("diff", parent, tmp_path / "slow", "--all")[1]
