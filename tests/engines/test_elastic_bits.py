"""The elastic engine gives the same bits on any number of ranks, or refuses."""

import contextlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import resumable as rs
from resumable.distributed.process_group import slots_of
from resumable.engines.elastic import _Tree
from tests.support import toy
from tests.support.cases import exhaustive, on_devices
from tests.support.constants import several_buckets
from tests.support.errors import raises
from tests.support.ranks import on_ranks

slow = pytest.mark.slow


@given(st.integers(1, 70), st.integers(1, 20))
def test_the_summation_tree_is_the_same_for_any_ranks(count, ranks):
    def shape(ranks):
        whole = _Tree(lambda left, right: (left, right))
        for each in range(ranks):
            own = _Tree(lambda left, right: (left, right))
            for slot in slots_of(each, ranks, count):
                own.push(slot, 1, slot)
                assert len(own.nodes) <= 2 * count.bit_length()
            for node in own.nodes:
                whole.push(*node)
        return whole.total()

    assert shape(ranks) == shape(1)


def elastic(path, precision, micro_batches, stop_at=None):
    train = toy.loader(toy.Sequences(45, poisoned={4}), "dynamic")
    options = {"early_stop": rs.EarlyStop(2, min_delta=0.05), "validate_every": 3, "epochs": 20, "stop_at": stop_at}
    run = {"engine": "elastic", "precision": precision}
    with several_buckets(100), toy.preempted() if stop_at else contextlib.nullcontext():
        toy.train(path, run=run, train=train, micro_batches=micro_batches, **options)


@slow
@pytest.mark.parametrize(
    ("precision", "micro_batches"), on_devices([("fp32", 7), exhaustive("bf16", 3), ("fp16", 5)], ("bf16", 3))
)
def test_elastic_gives_the_same_bits_on_any_ranks(tmp_path, precision, micro_batches):
    on_ranks(1, elastic, tmp_path / "stayed", precision, micro_batches)
    for ranks, stop_at in (3, 2), (1, 4), (2, 7):
        on_ranks(ranks, elastic, tmp_path / "moved", precision, micro_batches, stop_at)
    on_ranks(4, elastic, tmp_path / "moved", precision, micro_batches)
    assert toy.outcome(tmp_path / "moved") == toy.outcome(tmp_path / "stayed")
    view = rs.read(tmp_path / "moved")
    assert [start["environment"]["ranks"] for start in view.starts] == [3, 1, 2, 4]
    assert view.status == "early_stopped" and view.weights()["norm.num_batches_tracked"] == view.progress.updates
    assert not any("changed" in note for start in view.starts for note in start["notes"])


def queue_in_batches(run, step, model):
    for batch in step:
        model.queue.append(len(batch))


def two_passes(run, step, model):
    for _ in range(2):
        for batch in step:
            step.backward(toy.loss(model, batch))


@pytest.mark.parametrize(
    ("body", "options", "expected"),
    [
        (None, {"micro_batches": None}, ["elastic_needs_micro_batches"]),
        (None, {"equal_shares": True}, ["depends_on_ranks", "equal_shares"]),
        (queue_in_batches, {}, ["depends_on_ranks", "tracked"]),
        (two_passes, {}, ["depends_on_ranks", "passes"]),
        (
            lambda run, step, model: step.backward(model.head.bias.sum()),
            {},
            ["depends_on_ranks", "outside", "for batch in step"],
        ),
    ],
)
def test_elastic_refuses_what_depends_on_the_ranks(tmp_path, body, options, expected):
    with raises(*expected), toy.open_run(tmp_path, engine="elastic") as run:
        model, _ = run.prepare(toy.Net(), toy.adamw)
        model.queue = run.track("queue", [])
        for step in run.steps(toy.loader(), **{"micro_batches": 2} | options):
            body(run, step, model)


def test_elastic_refuses_sync_batch_norm(tmp_path):
    with raises("depends_on_ranks", "norm", "SyncBatchNorm"):
        toy.train(tmp_path, run={"engine": "elastic"}, model=lambda: nn.SyncBatchNorm.convert_sync_batchnorm(toy.Net()))


class Caching(toy.Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(1), persistent=False)

    def forward(self, frames):
        if len(frames) > len(self.cache):
            self.cache = torch.arange(len(frames), device=frames.device) / 10
        return super().forward(frames + self.cache[: len(frames), None])


@slow
def test_elastic_with_a_buffer_that_grows(tmp_path):
    for ranks in 1, 3:
        on_ranks(ranks, toy.train, tmp_path / str(ranks), run={"engine": "elastic"}, model=Caching, micro_batches=3)
    assert toy.outcome(tmp_path / "1") == toy.outcome(tmp_path / "3")
