"""A loss's weight stays on the device until the update, and must give the gradient that a Python number gives."""

import dataclasses
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import resumable as rs
from resumable.devices import traits
from samplers import StatefulDistributedSampler
from tests.devices import jobs
from tests.support import simulated_device, toy
from tests.support.errors import raises
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.accelerator

# With four micro-batches: growing weights, an empty one first, last and twice, and a whole step without any weight.
COUNTS = [1, 3, 8, 2, 0, 1, 8, 3, 5, 2, 1, 0, 0, 0, 3, 7, 0, 0, 0, 0, 4, 4, 4, 4]
SETUPS = {
    "ddp": ({}, {}),
    "one micro-batch for each rank": ({}, {"micro_batches": None}),
    "fp16": ({"precision": "fp16"}, {}),
    "elastic": ({"engine": "elastic"}, {}),
    "fsdp": ({"engine": "fsdp"}, {}),
    "fsdp in fp16": ({"engine": "fsdp", "precision": "fp16"}, {}),
    "compressed": ({"engine": rs.DDP(compress="fp16")}, {}),
    "equal shares": ({}, {"equal_shares": True}),
}


def in_order(data, batch_size=1):
    return rs.Loader(data, StatefulDistributedSampler(data, batch_size, shuffle=False))


def train(path, loss, ranks=1, run=None, counts=COUNTS, **options):
    with jobs.open_run(path, ranks, **run or {}) as opened:
        data = in_order(jobs.rows(counts))
        opened.fit(jobs.model, loss, train=data, valid=data, optimizer=jobs.sgd, **{"micro_batches": 4} | options)


def read_at_once(model, batch):
    output = jobs.masked_loss(model, batch)
    return dataclasses.replace(output, weight=output.weight.item())


def train_both_ways(path, names, ranks=1, **more):
    for name in names:
        run, options = SETUPS[name]
        train(path / name / "device", jobs.masked_loss, ranks, run, **options | more)
        train(path / name / "host", read_at_once, ranks, run, **options | more)


def assert_same_both_ways(path):
    assert toy.outcome(path / "device") == toy.outcome(path / "host"), path.name
    progress = rs.read(path / "device").progress
    assert progress.updates > 0 and progress.skipped_steps == 0


@pytest.mark.parametrize("name", SETUPS)
def test_on_one_rank(tmp_path, name):
    train_both_ways(tmp_path, [name])
    assert_same_both_ways(tmp_path / name)


@pytest.mark.slow
def test_on_two_ranks(tmp_path):
    on_ranks(2, train_both_ways, tmp_path, list(SETUPS), 2)
    for name in SETUPS:
        assert_same_both_ways(tmp_path / name)


@pytest.mark.parametrize("seed", range(3))
def test_with_any_weights(tmp_path, seed):
    choices = random.Random(seed)
    counts = choices.choices([0, 0, 1, 2, 3, 7, 8], k=30)
    train_both_ways(tmp_path, ["ddp"], counts=counts, micro_batches=choices.randint(2, 6))
    assert_same_both_ways(tmp_path / "ddp")


def test_a_summed_loss(tmp_path):
    def summed(model, batch):
        values, is_used = batch
        return rs.Output(rs.Sum((model(values)[..., 0].square() * is_used).sum()), is_used.sum())

    def mean(model, batch):
        output = summed(model, batch)
        return rs.Output(output.loss.value / output.weight, output.weight)

    train(tmp_path / "device", summed)
    train(tmp_path / "host", mean)
    assert_same_both_ways(tmp_path)


def test_a_nan_that_has_weight_still_skips_the_step_and_is_blamed_alone(tmp_path):
    def loss(model, batch):
        output = jobs.masked_loss(model, batch)
        return dataclasses.replace(output, loss=output.loss * torch.where(output.weight == 7, math.nan, 1))

    train(tmp_path, loss)
    assert [(skip["step"], skip["samples"]) for skip in rs.read(tmp_path).skips] == [(4, [15])]


@pytest.mark.parametrize("bad", [-1.0, math.nan, math.inf])
def test_a_weight_that_is_no_count_is_refused(tmp_path, bad):
    with raises("bad_weight", bad):
        train(tmp_path, lambda model, batch: rs.Output(model(batch[0]).mean(), batch[0].new_full((), bad)))
    assert rs.read(tmp_path).progress.updates == 0


@dataclasses.dataclass
class CausalLMOutputWithPast:
    loss: torch.Tensor
    logits: torch.Tensor


@pytest.mark.device
@pytest.mark.parametrize("labels", ["added", "replaced", "written to"])
def test_labels_are_counted_as_the_loss_has_seen_them(tmp_path, labels):
    tokens = [torch.tensor([1] * length + [0] * (6 - length)) for length in (2, 6, 3, 4)]
    data = [{"ids": ids} if labels == "added" else {"ids": ids, "labels": ids.clone()} for ids in tokens]

    def loss(model, batch):
        if labels == "written to":
            batch["labels"].masked_fill_(batch["ids"] == 0, -100)
        else:
            batch["labels"] = batch["ids"].masked_fill(batch["ids"] == 0, -100)
        logits = model(batch["ids"])
        return CausalLMOutputWithPast(F.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:]), logits)

    with jobs.open_run(tmp_path) as run:
        run.fit(nn.Embedding(2, 2), loss, train=in_order(data, 2), micro_batches=2)
    assert run.progress.weight == 1 + 5 + 2 + 3


class InSameMemory(torch.autograd.Function):
    """As a CUDA graph does, this writes each gradient over the one before."""

    @staticmethod
    def forward(context, weight, memory):
        context.memory = memory
        return weight.clone()

    @staticmethod
    def backward(context, grad):
        return context.memory.copy_(grad).detach(), None


@pytest.mark.parametrize("engine", ["ddp", "elastic"])
def test_outputs_and_gradients_whose_memory_is_reused(tmp_path, engine):
    def run_with(path, reuses):
        with jobs.open_run(path, engine=engine) as run:
            gradient_memory = torch.empty(1, 4, device=run.device)
            metric_memory = torch.empty((), device=run.device)

            def loss(model, batch):
                weight = InSameMemory.apply(model.weight, gradient_memory) if reuses else model.weight
                value = F.linear(batch[0], weight).square().mean()
                return rs.Output(value, metrics={"copy": metric_memory.copy_(value.detach()) if reuses else value})

            run.fit(nn.Linear(4, 1, bias=False), loss, train=in_order(jobs.rows(COUNTS)), micro_batches=3)
        return toy.outcome(path)

    assert run_with(tmp_path / "reused", True) == run_with(tmp_path / "fresh", False)


def train_under_graphs(path, way, stop_at=None):
    with jobs.open_run(path) as run:
        model, _ = run.prepare(jobs.model, jobs.sgd)
        forward = model
        if way == "compiled":
            forward = torch.compile(model, backend="cudagraphs")
        if way == "captured":
            forward = torch.cuda.make_graphed_callables(model, (torch.zeros(1, 8, 4, device=run.device),))
        for step in run.steps(in_order(jobs.rows([1, 3, 8] * 7)), micro_batches=3):
            for batch in step:
                step.backward(jobs.masked_loss(forward, batch))
            step.update()
            if step.number == stop_at:
                run.preempt()


def train_under_graphs_each_way(path):
    for way in "eager", "captured", "compiled":
        toy.with_stops(train_under_graphs, path / way, way, stop_at=4)


@pytest.mark.gpu
def test_accumulating_under_cuda_graphs(tmp_path):
    on_ranks(1, train_under_graphs_each_way, tmp_path)
    assert toy.outcome(tmp_path / "captured") == toy.outcome(tmp_path / "eager")
    assert toy.outcome(tmp_path / "compiled") == toy.outcome(tmp_path / "eager")


def train_like_on_mps(path):
    traits._BASIC_TYPES.add(simulated_device.NAME)
    simulated_device.refuse_float64(True)
    for name in "Stream", "Event", "stream", "current_stream", "get_device_properties":
        delattr(torch.sim, name)
    train(path, jobs.masked_loss, clip_norm=0.1, norm_type=1, save_every=2)


@pytest.mark.simulated
def test_a_device_without_streams_or_float64(tmp_path):
    on_ranks(1, train_like_on_mps, tmp_path)
    assert rs.read(tmp_path).progress.updates == 5
