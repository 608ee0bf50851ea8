"""The optimizer's state is copied while the next step runs. Nothing that this step does may reach the bundle."""

import contextlib
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import resumable as rs
from resumable.storage.bundle.snapshot import Snapshot
from tests.support import toy

WRITES = {
    "none": lambda moment, array: None,
    "in place": lambda moment, array: moment.zero_(),
    "through .data": lambda moment, array: moment.data.zero_(),
    "through a view": lambda moment, array: torch._foreach_zero_([moment[3]]),
    "through a new array": lambda moment, array: moment.numpy().fill(0),
    "through an old array": lambda moment, array: array.fill(0),
    "in shared memory": lambda moment, array: moment.zero_(),
}


def train(path, steps, write, fused, at_step_4=lambda: None):
    held = SimpleNamespace()

    def adam(model):
        held.optimizer = torch.optim.Adam(model.parameters(), fused=fused)
        return held.optimizer

    def loss(model, batch):
        if run.progress.step == 1:
            held.moment = held.optimizer.state[model.weight]["exp_avg"]
            held.array = held.moment.numpy() if write == "through an old array" else None
            if write == "in shared memory":
                held.moment.share_memory_()
            held.address = held.moment.data_ptr()
        if run.progress.step == 2:
            WRITES[write](held.moment, held.array)
        if run.progress.step == 3:
            at_step_4()
        return model(batch).square().mean()

    with toy.open_run(path) as run:
        data = rs.Loader(torch.randn(8, 200), batch_size=2)
        run.fit(nn.Linear(200, 200), loss, optimizer=adam, train=data, max_steps=steps, save_every=2)
    return held.address == held.moment.data_ptr()


def test_an_own_loop_may_do_anything_to_its_optimizer(tmp_path, monkeypatch):
    def loop(path, steps):
        with toy.open_run(path) as run:
            model, optimizer = run.prepare(nn.Linear(200, 200), lambda model: torch.optim.Adam(model.parameters()))
            views = []
            for step in run.steps(rs.Loader(torch.randn(8, 200), batch_size=2), max_steps=steps, save_every=2):
                for view in views:
                    view.fill(0)
                for batch in step:
                    step.backward(model(batch).square().mean())
                step.update()
                views = [np.from_dlpack(optimizer.state[model.weight]["exp_avg"])]
        return rs.read(path).digest(2)

    expected = loop(tmp_path / "short", 2)
    monkeypatch.setattr(Snapshot, "finish", lambda snapshot: None)  # Nothing may be left for it to do.
    assert loop(tmp_path / "long", 3) == expected


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_a_bundle_holds_its_own_step_however_late_the_copy(tmp_path, monkeypatch, write, fused):
    train(tmp_path / "short", 2, write, fused)
    updated, finish = threading.Event(), Snapshot.finish

    def late_finish(snapshot):
        assert threading.current_thread() is threading.main_thread() or updated.wait(60)
        finish(snapshot)

    monkeypatch.setattr(Snapshot, "finish", late_finish)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(updated.set)
        stayed_in_place = train(tmp_path / "long", 4, write, fused, updated.set)
    assert rs.read(tmp_path / "long").digest(2) == rs.read(tmp_path / "short").digest()
    # Only a write that came too soon has made torch copy the tensor.
    assert stayed_in_place == (write in ("none", "through an old array", "in shared memory"))
