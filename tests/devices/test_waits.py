"""The host waits for the device once in each update, and a few times a second in a validation."""

import collections
import time

import pytest
import torch

import resumable as rs
from tests.devices import jobs
from tests.support.devices import DEVICE, waits
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.accelerator

# The first steps also look for leftovers of a plain loop, and take the memory for saves.
STEADY_STEPS = [5, 6, 7]
SETUPS = {
    "ddp": ({}, {}),
    "elastic": ({"engine": "elastic"}, {}),
    "fsdp": ({"engine": "fsdp"}, {}),
    "fp16": ({"precision": "fp16"}, {}),
    "fsdp in fp16": ({"engine": "fsdp", "precision": "fp16"}, {}),
    "compressed": ({"engine": rs.DDP(compress="fp16")}, {}),
    "equal shares": ({}, {"equal_shares": True}),
    "largest value": ({}, {"norm_type": float("inf")}),
    "fsdp by largest value": ({"engine": "fsdp"}, {"norm_type": float("inf")}),
}


def waits_in_fit(path, ranks=1, run=None, loss=jobs.masked_loss, **options):
    """For each steady step, the waits from its first forward pass until the next step's."""
    marks = {}
    with jobs.open_run(path, ranks, **run or {}) as opened, waits() as found:

        def marking(model, batch):
            marks.setdefault(opened.progress.step + 1, len(found))
            return loss(model, batch)

        data = rs.Loader(jobs.rows([1, 5, 8, 2] * 32), batch_size=2)
        defaults = {"max_steps": 8, "micro_batches": 4 * ranks, "clip_norm": 0.1}
        opened.fit(rs.Model(jobs.model, average=0.9), marking, train=data, **defaults | options)
    return [found[marks[step] : marks[step + 1]] for step in STEADY_STEPS]


def assert_one_in_each(steps):
    assert [len(found) for found in steps] == [1] * len(STEADY_STEPS), steps


@pytest.mark.parametrize("name", SETUPS)
def test_a_step_of_fit_waits_once(tmp_path, name):
    run, options = SETUPS[name]
    assert_one_in_each(waits_in_fit(tmp_path, run=run, **options))


def waits_in_every_setup(path, ranks):
    return {name: waits_in_fit(path / name, ranks, run, **options) for name, (run, options) in SETUPS.items()}


@pytest.mark.slow
def test_each_of_two_ranks_waits_once(tmp_path):
    for by_setup in on_ranks(2, waits_in_every_setup, tmp_path, 2):
        for steps in by_setup.values():
            assert_one_in_each(steps)


def test_a_wait_of_the_scripts_own_is_counted(tmp_path):
    def reading(model, batch):
        batch[0].sum().item()
        return jobs.masked_loss(model, batch)

    assert [len(found) for found in waits_in_fit(tmp_path, loss=reading)] == [5, 5, 5]


@pytest.mark.parametrize("engine", ["ddp", "elastic", "fsdp"])
def test_an_own_loop_waits_in_its_update_and_nowhere_else(tmp_path, engine):
    counts = {}
    with jobs.open_run(tmp_path, engine=engine) as run, waits() as found:
        model, _ = run.prepare(jobs.model, jobs.sgd)
        after_last_update = 0
        for step in run.steps(rs.Loader(jobs.rows([1, 5, 8, 2] * 16), batch_size=2), micro_batches=4):
            for batch in step:
                step.backward(jobs.masked_loss(model, batch))
                step.log("largest", batch[0].max())
            before_update = len(found)
            step.update(clip_norm=1.0)
            counts[step.number] = (before_update - after_last_update, len(found) - before_update)
            after_last_update = len(found)
    assert [counts[step] for step in STEADY_STEPS] == [(0, 1)] * 3, found


@pytest.mark.parametrize("name", ["NAdam", "AdamW", "RAdam", "ASGD"])
@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_a_resumed_optimizer_has_its_state_where_it_was(tmp_path, engine, name):
    def devices(steps):
        with jobs.open_run(tmp_path, engine=engine) as run:
            model, optimizer = run.prepare(jobs.model, lambda model: getattr(torch.optim, name)(model.parameters()))
            for step in run.steps(rs.Loader(jobs.rows([3] * 8), batch_size=2), max_steps=steps):
                for batch in step:
                    step.backward(jobs.masked_loss(model, batch))
                step.update()
        return [{key: value.device for key, value in entries.items()} for entries in optimizer.state.values()]

    assert devices(1) == devices(2)


class ReadsNothing(torch.optim.SGD):
    """As a fused or a compiled optimizer does, it uses a learning rate that is on the device."""

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter -= group["lr"] * parameter.grad


def test_a_learning_rate_on_the_device_adds_no_wait(tmp_path):
    def optimizer(model):
        return ReadsNothing(model.parameters(), lr=torch.tensor(0.125, device=DEVICE))

    assert_one_in_each(waits_in_fit(tmp_path, optimizer=optimizer))
    assert rs.read(tmp_path).latest("train/lr") == (8, 0.125)


def test_the_scaled_adam_adds_no_wait(tmp_path):
    assert_one_in_each(waits_in_fit(tmp_path, optimizer=lambda model: rs.optim.ScaledAdam(model.parameters())))


@pytest.mark.parametrize("as_rows", [False, True])
def test_a_validation_waits_by_the_clock_and_not_by_the_batch(tmp_path, as_rows):
    data = jobs.rows([1 + index % 8 for index in range(200)])
    reused = []

    def loss(model, batch):
        output = jobs.masked_loss(model, batch)
        # As under a CUDA graph, every batch's output is in the same memory.
        reused[:] = reused or [torch.empty_like(batch[0])]
        predictions = reused[0].copy_(batch[0])
        rows = [{"row": row} for row in predictions] if as_rows else predictions
        return rs.Output(output.loss, output.weight, metrics=output.metrics, predictions=rows)

    def evaluate(predictions):
        rows = [each["row"] for each in predictions] if as_rows else predictions
        return {"is_whole": torch.equal(torch.stack(rows), data.tensors[0])}

    with jobs.open_run(tmp_path) as run:
        model, _ = run.prepare(jobs.model)
        began = time.monotonic()
        with waits() as found:
            scores = run.validate(model, loss, rs.Loader(data, batch_size=2), evaluate)
        seconds = time.monotonic() - began
    assert scores["valid/is_whole"] == 1
    assert scores["valid/rows"] == data.tensors[1].sum()
    assert 1 <= len(found) <= 1 + 4 * seconds, collections.Counter(found)
