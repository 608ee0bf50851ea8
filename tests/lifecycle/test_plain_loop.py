"""The life cycle saves and resumes a plain torch loop, which has no engine and no `Run`."""

import contextlib
import subprocess
import sys

import pytest
import torch
from torch import nn

import resumable as rs
from resumable.data.choose_source import choose_source
from resumable.data.source import Sharing, Training
from resumable.data.step_sizes import MicroBatches
from resumable.distributed.process_group import World
from resumable.history.checkpoints import Checkpoints
from resumable.lifecycle.lifecycle import Lifecycle
from resumable.lifecycle.options import LaunchOptions, Limits, RunPlan, SaveOptions
from resumable.lifecycle.state.models import Models
from resumable.lifecycle.state.schedule import Schedule
from resumable.lifecycle.state.schedules import Schedules
from resumable.lifecycle.step_result import StepResult
from resumable.lifecycle.stop_requests import BY_CALL, Action, Request
from resumable.storage.bundle.reader import Bundle
from tests.support import toy
from tests.support.errors import in_order, raises

STEPS_PER_EPOCH = 4


class PlainLoop:
    """Its own backward, clipping, optimizer and scheduler, with dropout, batch norm and random augmentation."""

    def __init__(self, lifecycle, lr, **saving):
        self.lifecycle = lifecycle
        self.model = toy.Net()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 3, 0.5)

        models = Models(lifecycle.world)
        models.add("model", self.model, {"optimizer": self.optimizer})
        schedule = Schedule("optimizer", "train", self.optimizer, None, "update")
        schedule.scheduler = self.scheduler
        schedule.pace = "user"
        schedules = Schedules()
        schedules.add(schedule)
        lifecycle.register("models", models)
        lifecycle.register("schedules", schedules)

        loader = toy.loader(batch_size=6)
        seeds = lifecycle.launch.settings.seeds
        source = choose_source(loader, Training(lifecycle.world, seeds, MicroBatches(1), Sharing(), past={}))
        self.report = lifecycle.begin(source, RunPlan(limits=Limits(epochs=2), saving=SaveOptions(**saving)))

    def step(self):
        (batch,) = self.lifecycle.next_step()
        torch.manual_seed(self.lifecycle.progress.step)  # For dropout. How it draws is the client's own business.
        self.optimizer.zero_grad()
        loss = nn.functional.cross_entropy(self.model(batch["frames"]), batch["labels"])
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()
        self.scheduler.step()
        self.lifecycle.record_step(StepResult({"train/loss": loss.item()}))
        return loss.item()


@contextlib.contextmanager
def plain_loop(path, lr=0.05, **saving):
    with Lifecycle(path, World("cpu"), LaunchOptions(seed=1, resume=True, verbose=False)) as lifecycle:
        yield PlainLoop(lifecycle, lr, **saving)


def train(path, stop_at=None, **options):
    with plain_loop(path, **options) as loop:
        lifecycle = loop.lifecycle
        while not lifecycle.outcome:
            if lifecycle.progress.step + 1 == stop_at:
                lifecycle.request(Request(Action.PREEMPT, BY_CALL))
            loop.step()
            lifecycle.checkpoint_or_stop()
        lifecycle.finish()
    return loop


@pytest.mark.parametrize("stop_at", [1, STEPS_PER_EPOCH, STEPS_PER_EPOCH + 2])
def test_a_resumed_plain_loop_ends_on_the_same_bits(tmp_path, stop_at):
    whole = train(tmp_path / "whole")
    with toy.preempted():
        train(tmp_path / "cut", stop_at)
    assert rs.read(tmp_path / "cut").progress.step == stop_at
    resumed = train(tmp_path / "cut")

    assert (whole.report.is_resumed, resumed.report.is_resumed) == (False, True)
    assert rs.read(tmp_path / "cut").progress.step == 2 * STEPS_PER_EPOCH
    assert toy.same_bits(whole.model.state_dict(), resumed.model.state_dict())
    assert toy.outcome(tmp_path / "whole") == toy.outcome(tmp_path / "cut")


def test_a_plain_loop_is_refused_other_settings(tmp_path):
    with toy.preempted():
        train(tmp_path, stop_at=2)
    with raises(rs.SettingsChanged, in_order("lr", 0.05, 0.1)):
        train(tmp_path, lr=0.1)


def test_restoring_in_the_same_process_repeats_the_steps_since_the_checkpoint(tmp_path):
    with toy.preempted():
        train(tmp_path, stop_at=2)
    checkpoints = Checkpoints(tmp_path)
    checkpoint = Bundle(checkpoints.path(checkpoints.find(2, None)))

    with plain_loop(tmp_path) as loop:
        first_losses = [loop.step() for _ in range(STEPS_PER_EPOCH)]
        first_state = rs.bundle.digest([loop.model.state_dict(), loop.optimizer.state_dict()])
        loop.lifecycle.restore(checkpoint)
        assert loop.lifecycle.progress.step == 2
        assert [loop.step() for _ in range(STEPS_PER_EPOCH)] == first_losses
        assert rs.bundle.digest([loop.model.state_dict(), loop.optimizer.state_dict()]) == first_state


@pytest.mark.slow
def test_a_plain_loop_imports_no_engine(tmp_path):
    script = (
        "import sys; import resumable.lifecycle.lifecycle, resumable.lifecycle.state.models; "
        "print([name for name in sys.modules if name.startswith(('resumable.engines', 'resumable.training'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
