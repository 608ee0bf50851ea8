"""A checkpoint is written while the next steps run. Nothing that they do may reach it."""

import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import resumable as rs
from resumable.storage.bundle import tensor_file
from tests.support import toy
from tests.support.ranks import on_ranks


def untracked_alias(tensor):
    """A write to it does not raise the version of `tensor`. On the CPU it goes by way of NumPy, to a new storage."""
    return torch.from_numpy(np.from_dlpack(tensor)) if tensor.is_cpu else tensor.data


def overwriting_its_optimizer(path, steps, fused, after_step_3=lambda: None):
    """Step 3 wipes Adam's moments through an alias that it took before the save, and which autograd does not track."""
    with toy.open_run(path) as run:
        model, optimizer = run.prepare(
            nn.Linear(200, 200), lambda model: torch.optim.Adam(model.parameters(), fused=fused)
        )
        moments = None
        for step in run.steps(rs.Loader(torch.randn(8, 200), batch_size=2), max_steps=steps, save_every=2):
            if step.number == 3:
                moments.zero_()
            for batch in step:
                step.backward(model(batch).square().mean())
            step.update()
            moments = untracked_alias(optimizer.state[model.weight]["exp_avg"])
            if step.number == 3:
                after_step_3()


@pytest.mark.device
@pytest.mark.parametrize("fused", [False, True])
def test_a_checkpoint_holds_its_own_step_however_late_it_is_written(tmp_path, monkeypatch, fused):
    overwriting_its_optimizer(tmp_path / "short", 2, fused)
    overwritten = threading.Event()
    write = tensor_file.write

    def late_write(*args):
        assert overwritten.wait(60)
        return write(*args)

    monkeypatch.setattr(tensor_file, "write", late_write)
    overwriting_its_optimizer(tmp_path / "long", 4, fused, overwritten.set)
    assert rs.read(tmp_path / "long").digest(2) == rs.read(tmp_path / "short").digest()


@pytest.mark.device
def test_saving_goes_on_in_the_background_and_sees_none_of_the_later_steps(tmp_path, monkeypatch):
    expected = toy.train(tmp_path / "short", max_steps=3)
    reached, write = threading.Event(), tensor_file.write

    def late_write(*args):
        assert reached.wait(60)
        return write(*args)

    monkeypatch.setattr(tensor_file, "write", late_write)
    toy.train(tmp_path / "long", max_steps=6, save_every=3, before=lambda run: run.progress.step == 5 and reached.set())
    assert toy.same_bits(rs.read(tmp_path / "long").weights(3), expected)


def peak_memory_by_step(path, steps):
    def peak():
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    peaks, empty = [], peak()
    with toy.open_run(path) as run:
        model, _ = run.prepare(torch.nn.Linear(3000, 3000), lambda model: torch.optim.Adam(model.parameters()))
        for step in run.steps(rs.Loader(torch.ones(100, 3000), batch_size=1), max_steps=steps, save_every=1):
            for batch in step:
                step.backward(model(batch).mean())
            step.update()
            peaks.append(peak() - empty)
    return peaks


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat_over_saves_and_resumes(tmp_path):
    (fresh,), (resumed,) = (on_ranks(1, peak_memory_by_step, tmp_path, steps) for steps in (10, 13))
    one_tensor = 3000 * 3000 * 4
    assert fresh[-1] - fresh[2] < one_tensor / 2
    assert resumed[-1] - fresh[-1] < one_tensor / 2
