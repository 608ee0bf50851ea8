"""Skipping spikes, and going back after a divergence, on the same bits wherever the run is stopped."""

from unittest import mock

import pytest
import torch

import resumable as rs
from resumable.lifecycle.start import Start
from tests.recovery import jobs
from tests.support import toy
from tests.support.cases import exhaustive, on_devices, slow
from tests.support.errors import raises
from tests.support.faults import Fault, Once, without_rescue
from tests.support.ranks import on_ranks

GUARD = rs.SpikeGuard(window=8, patience=3, go_back=4, deviations=20)


def train(path, spikes=(), poisons=(), stops=False, data="indexed", run=None, **options):
    """The data of a step in `spikes` has a huge loss. That of one in `poisons` looks harmless, and spoils the model."""
    with toy.open_run(path, leave_out=jobs.LEAVE_OUT, **run or {}) as opened:

        def loss(model, batch):
            step = opened.progress.step + 1
            value = model(batch).mean() + 10
            is_spike = model.training and (step in spikes or getattr(model, "spoilt_in", step) < step)
            if model.training and stops:
                opened.preempt()
            if model.training and step in poisons:
                model.spoilt_in = step
            return value * 1000 if is_spike else value

        defaults = {
            "valid": rs.Loader(jobs.rows(6), batch_size=3),
            "max_steps": 24,
            "micro_batches": 2,
            "optimizer": jobs.adam,
            "scheduler": lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9),
            "spike_guard": GUARD,
        }
        opened.fit(jobs.Restless(), loss, train=jobs.data_of(data, opened.ranks), **defaults | options)


def passed_over(path):
    return rs.read(path).state()["run"]["spike_guard"]["passed_over"]


def test_a_spike_is_skipped_and_named(tmp_path):
    train(tmp_path, spikes={10, 12})
    view = rs.read(tmp_path)
    assert [(skip["step"], len(skip["samples"])) for skip in view.skips] == [(10, 6), (12, 6)]
    assert "spike" in view.skips[0]["cause"]
    assert dict(view.history("train/grad_norm"))[10] > 100
    assert len(view.starts) == 1


def test_a_guard_that_never_acts_changes_no_weight(tmp_path):
    train(tmp_path / "guarded")
    train(tmp_path / "plain", spike_guard=None)
    assert toy.same_bits(rs.read(tmp_path / "guarded").weights(), rs.read(tmp_path / "plain").weights())


def test_a_lasting_rise_becomes_the_usual_if_the_run_may_not_go_back(tmp_path):
    train(
        tmp_path,
        spikes=range(10, 99),
        spike_guard=rs.SpikeGuard(window=8, deviations=20, max_rollbacks=0),
        max_steps=40,
    )
    view = rs.read(tmp_path)
    assert view.skips[0]["step"] == 10
    assert view.progress.skips_in_a_row == 0


def test_a_divergence_is_undone_and_its_data_passed_over(tmp_path):
    train(tmp_path, poisons={12})
    view = rs.read(tmp_path)
    assert [step for step, _ in view.history("train/loss")] == [*range(1, 9), *range(16, 25)]
    assert (view.status, view.skips) == ("completed", [])
    assert view.starts[1]["notes"] == ["Training diverged, so the run passes over the data of steps 9 to 15."]


def three_ways(folder, **options):
    train(folder / "rare saves", save_every=None, **options)
    train(folder / "many saves", save_every=3, keep_last=1, **options)
    toy.with_stops(train, folder / "stopped", stops=True, **options)


CASES = [
    ("indexed", "ddp", 1),
    slow("stream", "ddp", 1),
    exhaustive("sampler", "ddp", 1),
    exhaustive("stream", "ddp", 2),
    exhaustive("indexed", "elastic", 2),
    exhaustive("indexed", "fsdp", 2),
    exhaustive("indexed", "deepspeed", 2),
]


@pytest.mark.parametrize(("data", "engine", "ranks"), on_devices(CASES, ("indexed", "ddp", 1)))
def test_rollbacks_depend_on_neither_the_checkpoints_nor_the_process(tmp_path, data, engine, ranks):
    options = {"poisons": {11, 19}, "data": data, "run": {"engine": engine}, "max_steps": 26}
    on_ranks(ranks, three_ways, tmp_path, **options) if ranks > 1 else three_ways(tmp_path, **options)
    assert passed_over(tmp_path / "stopped") == [[8, 14], [16, 22]]
    assert toy.outcome(tmp_path / "rare saves") == toy.outcome(tmp_path / "stopped")
    assert toy.outcome(tmp_path / "many saves") == toy.outcome(tmp_path / "stopped")
    for path in tmp_path.iterdir():
        assert not [note for start in rs.read(path).starts for note in start["notes"] if "NOT EXACT" in note]


@pytest.mark.parametrize(("method", "call"), [("close", 1), ("open_history", 2), ("save", 5), ("wait_for_save", 3)])
def test_a_kill_during_the_rollback(tmp_path, method, call):
    options = {"poisons": {12}, "save_every": 4, "valid": None, "keep_best": 0}
    train(tmp_path / "unbroken", **options)
    fault = Once(call)
    original = getattr(Start, method)
    failing = mock.patch.object(Start, method, lambda *args: fault() or original(*args))
    with failing, without_rescue(), pytest.raises(Fault) as caught:
        train(tmp_path / "killed", **options)
    assert "go_back" in [entry.name for entry in caught.traceback]
    train(tmp_path / "killed", **options)
    assert toy.outcome(tmp_path / "killed") == toy.outcome(tmp_path / "unbroken")


def test_the_rollbacks_are_bounded(tmp_path):
    guard = rs.SpikeGuard(window=8, patience=3, go_back=4, deviations=20, max_rollbacks=1)
    with raises(rs.Diverged, "used up max_rollbacks=1"):
        train(tmp_path, poisons={11, 19}, spike_guard=guard)


def test_the_guard_can_be_turned_on_at_a_resume(tmp_path):
    train(tmp_path, spike_guard=None, max_steps=4)
    with raises(rs.SettingsChanged, "spike_guard"):
        train(tmp_path, poisons={12})
    train(tmp_path, poisons={12}, run={"may_change": ["spike_guard"]})
    assert passed_over(tmp_path) == [[9, 15]]
