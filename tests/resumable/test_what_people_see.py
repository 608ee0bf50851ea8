"""The command, the terminal and TensorBoard."""

import contextlib
import functools
import json
import os
import pty
import re
import subprocess
import sys
import time
import urllib.request

import numpy as np
import pytest
import safetensors.torch

import resumable as rs
from resumable.tools.cli import main
from tests.study.support import invoke
from tests.support import toy
from tests.support.errors import raises
from tests.support.ranks import free_port


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*args):
        monkeypatch.setattr(sys, "argv", ["resumable", *map(str, args)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, capsys.readouterr().out

    return run


@pytest.fixture
def replayed(tmp_path):
    """A run that fails after step 11, and replays from step 8."""
    path = tmp_path / "[bold]run"
    with pytest.raises(ZeroDivisionError):
        toy.train(path, save_every=8, before=lambda run: 1 / (11 - run.progress.step))
    toy.train(path)
    return path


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


def test_a_log_file_gets_plain_lines(tmp_path, capsys):
    toy.train_until(tmp_path, 8)
    toy.train(tmp_path, run={"verbose": True})
    out, text = capsys.readouterr()
    assert re.search(r"after step 8: 143 parameters.*\nstep 9/18  epoch 2  loss \d", text)
    assert re.search(r"step 18/18 .* ETA 0:00:00\nstep 18  valid/loss .*\nCompleted at step 18", text)
    assert not out and "\x1b" not in text and "\r" not in text


def test_a_terminal_gets_a_bar_that_starts_at_the_resumed_step(tmp_path, monkeypatch):
    toy.train_until(tmp_path, 8)
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    with open(terminal, "w", encoding="utf-8") as file, contextlib.redirect_stderr(file):
        toy.train(tmp_path, run={"verbose": True}, max_steps=10)
        text = re.sub(r"\x1b\[[\d;?]*\w", "", os.read(screen, 1 << 16).decode())
    os.close(screen)
    assert "━" in text and "ETA" in text
    assert min(map(int, re.findall(r"(\d+)/10", text))) == 8


@pytest.mark.slow
@pytest.mark.parametrize("fast_loader", ["true", "false"])
def test_tensorboard_shows_one_run_with_each_step_once(replayed, fast_loader):
    port, expected = free_port(), [(step, float(np.float32(v))) for step, v in rs.read(replayed).history("train/loss")]
    local = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(route):
        return json.load(local.open(f"http://127.0.0.1:{port}/data/plugin/scalars/{route}", timeout=10))

    options = [f"--logdir={replayed}", "--host=127.0.0.1", f"--port={port}", f"--load_fast={fast_loader}"]
    with subprocess.Popen([sys.executable, "-m", "tensorboard.main", *options]) as server:
        try:
            points, deadline = [], time.monotonic() + 60
            while points != expected and server.poll() is None and time.monotonic() < deadline:
                time.sleep(0.2)
                with contextlib.suppress(OSError):
                    points = [(step, value) for _, step, value in get("scalars?run=tensorboard&tag=train/loss")]
            assert points == expected
            (tags,) = get("tags").values()
        finally:
            server.terminate()
    assert tags.keys() >= {"valid/acc", "train/lr/1", "train/grad_norm", "speed/samples_per_second"}
    assert tags.keys() >= {"time/data_seconds", "time/compute_seconds", "memory/host_peak_gb"}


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
