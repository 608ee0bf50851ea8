"""Computing a step twice finds a machine that computes wrongly, and changes nothing on a sound one."""

import math

import pytest
import torch
from torch import nn

import resumable as rs
from tests.recovery import jobs
from tests.support import toy
from tests.support.cases import exhaustive, on_devices
from tests.support.errors import raises
from tests.support.faults import Once, never
from tests.support.ranks import attempt, on_ranks


def train_twice(folder, **options):
    def loss(model, batch):
        batch["frames"].mul_(2)  # A second pass must not see this twice.
        return toy.loss(model, batch)

    for name, every in ("plain", None), ("checked", 2):
        train = toy.loader(toy.Sequences(poisoned={4}))
        toy.train(folder / f"toy {name}", loss=loss, train=train, epochs=2, spot_check_every=every, **options)
        jobs.fitting(folder / f"restless {name}", spot_check_every=every, **options)


CASES = [
    ("ddp", "fp16", 1),
    exhaustive("ddp", "fp32", 2),
    exhaustive("elastic", "bf16", 2),
    exhaustive("fsdp", "fp32", 2),
    exhaustive("deepspeed", "fp32", 2),
]


@pytest.mark.parametrize(("engine", "precision", "ranks"), on_devices(CASES, ("ddp", "fp16", 1)))
def test_checks_change_no_bit(tmp_path, engine, precision, ranks):
    run = {"engine": engine, "precision": precision}
    on_ranks(ranks, train_twice, tmp_path, run=run) if ranks > 1 else train_twice(tmp_path, run=run)
    for job in "toy", "restless":
        assert toy.outcome(tmp_path / f"{job} checked") == toy.outcome(tmp_path / f"{job} plain")


def with_faulty_backward(path, call=None, on_rank=0, value=None, every=3):
    """In one backward pass, one number of one gradient gets a `value`, or else has its lowest bit flipped."""
    fault = Once(call, lambda: True, on_rank) if call else never

    def spoil(gradient):
        if fault():
            gradient = gradient.clone()
            gradient.view(torch.int32)[0] ^= 1
            gradient[0] = gradient[0] if value is None else value
        return gradient

    def loss(model, batch):
        bias = model.bias * 1
        bias.register_hook(spoil)
        return (batch @ model.weight.T + bias).square().mean()

    with toy.open_run(path, leave_out=jobs.LEAVE_OUT) as run:
        data = rs.Loader(jobs.rows(48), batch_size=3)
        run.fit(nn.Linear(4, 2), loss, train=data, micro_batches=run.ranks, max_steps=8, spot_check_every=every)


@pytest.mark.slow
def test_one_flipped_bit_names_its_rank_and_is_not_trained_on(tmp_path):
    # Steps 2 and 3 have had two passes each, so the eighth is the first of step 6.
    for error in attempt(2, with_faulty_backward, tmp_path / "run", call=8, on_rank=1):
        assert error.kind == "faulty_hardware"
        assert "Step 6 was computed twice, and gave other bits in rank 1 (" in str(error)
        assert "rank 0" not in str(error)
    assert rs.read(tmp_path / "run").bundles == ["step-00000005-start-1"]
    on_ranks(2, with_faulty_backward, tmp_path / "run")
    on_ranks(2, with_faulty_backward, tmp_path / "sound", every=None)
    assert toy.outcome(tmp_path / "run") == toy.outcome(tmp_path / "sound")


def test_a_step_that_would_be_skipped_is_checked_too(tmp_path):
    with raises("faulty_hardware", "Step 4", "rank 0"):
        with_faulty_backward(tmp_path, call=5, value=math.nan, every=1000)


def test_a_step_that_cannot_be_repeated_is_refused_at_the_start(tmp_path):
    bank = torch.zeros(10**5)

    def loss(model, batch):
        bank.add_(1)
        return model(batch).mean() * bank[0]

    with raises("cannot_repeat_step", "Step 2", "loss.bank"), toy.open_run(tmp_path) as run:
        run.fit(nn.Linear(4, 1), loss, train=rs.Loader(jobs.rows(), batch_size=3), spot_check_every=100)
