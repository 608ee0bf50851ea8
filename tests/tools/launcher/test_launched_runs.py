"""Real runs under the launcher on one node, which end on the bits of an unbroken run."""

import re
import signal
import sys

import pytest

import resumable as rs
from tests.support import toy
from tests.support.cases import exhaustive
from tests.support.command import RESUMABLE, finished
from tests.support.ranks import wait_until
from tests.tools.launcher.launching import JOB, assert_job_ends_as_unbroken, launch, launched

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("ranks", "faults", "more"),
    [
        (2, ["kill:1:3", "error:1:8", "kill:0:14", "exit:0:22"], []),
        exhaustive(2, ["freeze:1:8", "freeze:0:14"], ["--timeout=5s"]),
        exhaustive(2, ["hang:1:8", "stick:1:13", "stick:0:22"], ["--timeout=5s"]),
        exhaustive(1, ["error:0:8", "hang:0:14"], ["--timeout=5s"]),
    ],
)
def test_faults_lose_no_finished_step_and_change_no_bit(tmp_path, ranks, faults, more):
    path = tmp_path / "run"
    code, output = launch(tmp_path, f"--nproc-per-node={ranks}", "--", *JOB, path, *more, "--faults", *faults)
    assert code == 0
    assert output.count("Starting again") == len(faults)
    assert re.findall(r"Resuming .* after step (\d+)", output) == [fault.rpartition(":")[2] for fault in faults]
    assert "anew" not in output  # The warm process has taken all of torch and of this library.
    assert_job_ends_as_unbroken(path, ranks)


@pytest.mark.exhaustive
def test_the_exit_code_is_the_failing_ranks(tmp_path):
    flags = ["--nproc-per-node=2", "--max-restarts=0"]
    assert launch(tmp_path, *flags, "--", *JOB, tmp_path / "run", "--faults", "exit:1:3")[0] == 3


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", ["SIGTERM to every process", "Ctrl-C", "resumable stop"])
def test_a_preempted_run_saves_and_is_not_restarted(tmp_path, how):
    path = tmp_path / "run"
    (tmp_path / "slow").touch()
    words = ["--nproc-per-node=2", "--", *JOB, path, "--slow-while", tmp_path / "slow"]
    with launched(tmp_path, *words, prefix=["env", "--default-signal"]) as launcher:
        wait_until(lambda: rs.read(path).progress.step >= 2)
        if how == "resumable stop":
            finished("stop", path)
        elif how == "Ctrl-C":
            launcher.process.send_signal(signal.SIGINT)
        else:
            launcher.signal_all(signal.SIGTERM)
        assert launcher.wait() == 75
    view = rs.read(path)
    assert (view.status, len(view.starts)) == ("preempted", 1)
    assert view.state()["run"]["progress"]["step"] == view.progress.step


@pytest.mark.exhaustive
def test_a_folder_that_holds_a_run_is_refused_and_not_resumed_by_a_restart(tmp_path):
    toy.train_until(tmp_path / "run", 2)
    code, output = launch(tmp_path, "--nproc-per-node=2", "--", *JOB, tmp_path / "run")
    assert (code, len(rs.read(tmp_path / "run").starts)) == (1, 1)
    assert "resume=True" in output
    assert "Starting again" not in output


PROTECTED = """
import os, signal, sys
from pathlib import Path
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
import resumable as rs

def main(out, *kills):
    dist.init_process_group("gloo", init_method="env://")
    run = rs.protect(out, seed=1, save_every=4)
    data = TensorDataset(torch.arange(192.0).reshape(64, 3).sin())
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=4, sampler=sampler)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.2), nn.Linear(8, 3)))
    optimizer = torch.optim.AdamW(model.parameters())
    steps = 0
    for epoch in run.loop(range(3)):
        sampler.set_epoch(epoch)
        for (x,) in run.loop(loader):
            if f"{dist.get_rank()}:{steps}" in kills and not os.path.exists(f"{out}.{steps}"):
                Path(f"{out}.{steps}").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            optimizer.zero_grad()
            (model(x) - x).square().mean().backward()
            optimizer.step()
            steps += 1
    Path(f"{out}.rank-{dist.get_rank()}").write_text(f"{steps} {rs.bundle.digest(model.state_dict())}")

main(*sys.argv[1:])
"""


@pytest.mark.exhaustive
def test_a_protected_script_that_makes_its_own_process_group(tmp_path):
    (tmp_path / "train.py").write_text(PROTECTED)
    words = ["--nproc-per-node=2", "--", sys.executable, tmp_path / "train.py"]
    assert launch(tmp_path, *words, tmp_path / "unbroken")[0] == 0
    code, output = launch(tmp_path, *words, tmp_path / "broken", "1:6", "0:13", "1:19")
    assert (code, output.count("Starting again")) == (0, 3)
    results = [file.read_text() for file in tmp_path.glob("*.rank-*")]
    assert results == [results[0]] * 4


@pytest.mark.exhaustive
def test_a_studys_cells_recover_by_themselves(tmp_path):
    cell = [*RESUMABLE, "run", "--nproc-per-node=2", "--", *JOB, "{out}", "--seed={seed}", "--faults", "{fault}"]
    variants = "fault=kill:1:8,kill:1:999"
    code, output = finished("ablate", tmp_path, "--seeds=1", "--vary", variants, "--jobs=2", "--", *cell)
    assert code == 0, output
    runs = sorted((file.parent for file in tmp_path.rglob("run.json")), key=lambda run: len(rs.read(run).starts))
    assert [len(rs.read(run).starts) for run in runs] == [1, 2]
    assert toy.outcome(runs[0]) == toy.outcome(runs[1])
