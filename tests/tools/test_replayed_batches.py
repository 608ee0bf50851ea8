"""Replay gives a step's batches again, and leaves no trace."""

import pytest
import torch

import resumable as rs
from tests.support import toy
from tests.support.errors import raises


def recording(seen):
    def loss(model, batch):
        if model.training:
            seen.setdefault(loss.run.progress.step + 1, []).append(rs.bundle.digest(batch))
        return toy.loss(model, batch)

    return {"loss": loss, "before": lambda run: setattr(loss, "run", run)}


@pytest.mark.parametrize("sampler", ["fixed", "dynamic"])
def test_replay_gives_each_steps_batches_whatever_changed_on_the_way(tmp_path, sampler):
    run, seen, size_from = tmp_path / "run", {}, {}
    # The same step in smaller batches; then another step size, which waits for the next epoch; then other seeds.
    stages = [(4, 2, {}, 4), (2, 4, {}, 5), (3, 2, {}, 9), (3, 2, {"order": 7, "augment": 8}, None)]
    for size, micro_batches, seeds, stop in stages:
        size_from[len(seen) + 1] = size
        options = {"train": toy.loader(None, sampler, size), "micro_batches": micro_batches, "epochs": 5}
        with toy.until_preempted():
            changes = {"may_change": ["train", "micro_batches", "seeds"], "seeds": seeds}
            toy.train(run, run=changes, stop_at=stop, **options, **recording(seen))
    assert len(seen) > 12
    rs.fork(run, tmp_path / "fork")
    state = torch.get_rng_state()
    for step, digests in seen.items():
        size = size_from[max(first for first in size_from if first <= step)]
        replayed = rs.replay(tmp_path / "fork", step, loader := toy.loader(None, sampler, size))
        assert [rs.bundle.digest(each.batch) for each in replayed] == digests
        assert loader.dataset.reads == [index for each in replayed for index in each.samples]
    assert torch.equal(state, torch.get_rng_state())


def test_replay_shows_what_caused_a_nan_or_an_error(tmp_path):
    def fail(run):
        assert run.progress.step < 9, "in step 10"

    poisoned = toy.loader(toy.Sequences(poisoned=[5]))
    with pytest.raises(AssertionError, match="in step 10"):
        toy.train(tmp_path, train=poisoned, before=fail)
    skip = rs.read(tmp_path).skips[0]
    culprits = [
        each.samples for each in rs.replay(tmp_path, skip["step"], poisoned) if each.batch["frames"].isnan().any()
    ]
    assert list(map(sorted, culprits)) == [skip["samples"]]
    failed = sorted(index for each in rs.replay(tmp_path, 10, poisoned) for index in each.samples)
    for step, loader, expected in (
        (11, poisoned, ["no_such_step", 9, 11]),
        (0, poisoned, ["no_such_step", 0]),
        (1, toy.loader(batch_size=3), ["other_loader", "batch_size"]),
    ):
        with raises(*expected):
            rs.replay(tmp_path, step, loader)
    toy.train(tmp_path, train=poisoned)
    assert toy.samples_by_step(tmp_path)[9] == failed


class ByEpoch(toy.Sequences):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        index, frames = super().__getitem__(index)
        return index, frames + self.epoch


def test_replaying_with_a_live_runs_loader_leaves_no_trace(tmp_path):
    toy.train(tmp_path / "calm", train=toy.loader(ByEpoch()))
    loader = toy.loader(ByEpoch())
    toy.train(tmp_path / "run", train=loader, before=lambda run: rs.replay(run.path, 1, loader))
    assert toy.outcome(tmp_path / "run") == toy.outcome(tmp_path / "calm")
