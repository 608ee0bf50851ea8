"""`resumable status` says where the wall time has gone. The clocks are made up, so that the figures are known."""

import time

import pytest
import torch
from torch import nn

import resumable as rs
from resumable.history import writer
from resumable.history.ledger import Ledger
from resumable.history.wall_time import wall_time
from tests.support import toy
from tests.support.faults import Fault, Once, never, without_rescue

HOUR = 3600  # Beside which the real seconds do not count.


class Clocks:
    def __init__(self, monkeypatch):
        self.ahead = 0
        monkeypatch.setattr(time, "time", self.put_forward(time.time))
        monkeypatch.setattr(time, "perf_counter", self.put_forward(time.perf_counter))

    def put_forward(self, clock):
        return lambda: clock() + self.ahead

    def spend(self, hours):
        self.ahead += hours * HOUR


def test_each_hour_is_counted_once(tmp_path, monkeypatch):
    spend = Clocks(monkeypatch).spend

    def launch(fault):
        launched = time.time()
        monkeypatch.setattr(writer, "launch_time", lambda: launched)
        spend(2)

        def loss(model, batch):
            spend(1)
            fault()
            return model(batch).mean()

        with toy.open_run(tmp_path, leave_out=["*fault*", "*spend*"]) as run:
            run.fit(nn.Linear(1, 1), loss, train=rs.Loader(torch.ones(10, 1), batch_size=1), save_every=4)

    with without_rescue(), pytest.raises(Fault):
        launch(Once(8))
    spend(20)
    launch(never)
    hours = {name: round(seconds / HOUR) for name, seconds in wall_time(Ledger(tmp_path))._asdict().items()}
    idle = {"waiting_for_data": 0, "saves": 0}
    assert hours == {"useful_steps": 10, "repeated_steps": 3, "start_up": 4, "down": 20, "other": 1, **idle}
