"""A checkpoint is written while the next steps run. Nothing that they do may reach it."""

import threading

import numpy as np
import pytest
import torch
from torch import nn

import resumable as rs
from resumable.storage.bundle import tensor_file
from tests.support import toy


def overwriting_its_optimizer(path, steps, fused, after_step_3=lambda: None):
    """Step 3 wipes Adam's moments through an array that it took before the save, and which torch knows nothing of."""
    with toy.open_run(path) as run:
        model, optimizer = run.prepare(
            nn.Linear(200, 200), lambda model: torch.optim.Adam(model.parameters(), fused=fused)
        )
        moments = None
        for step in run.steps(rs.Loader(torch.randn(8, 200), batch_size=2), max_steps=steps, save_every=2):
            if step.number == 3:
                moments.fill(0)
            for batch in step:
                step.backward(model(batch).square().mean())
            step.update()
            moments = np.from_dlpack(optimizer.state[model.weight]["exp_avg"])
            if step.number == 3:
                after_step_3()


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
