"""What a resumed run shows in a log file, a terminal and TensorBoard."""

import contextlib
import json
import logging
import os
import pty
import re
import subprocess
import sys
import time
import urllib.request

import numpy as np
import pytest

import resumable as rs
from tests.support import toy
from tests.support.ranks import free_port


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


def test_a_handler_of_the_users_gets_each_line_once(tmp_path):
    logger = logging.getLogger("resumable")
    handler = logging.FileHandler(tmp_path / "log.txt")
    logger.addHandler(handler)
    try:
        toy.train(tmp_path / "run", max_steps=2)
    finally:
        logger.removeHandler(handler)
        handler.close()
    lines = (tmp_path / "log.txt").read_text().splitlines()
    assert str(tmp_path / "run") in lines[0]
    assert sum("max_steps=2" in line for line in lines) == 1
