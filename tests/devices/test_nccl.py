"""Each engine over real NCCL, which on one GPU needs a trick that the other tests do without."""

import pytest
import torch

import resumable as rs
from tests.devices import jobs
from tests.support import toy
from tests.support.ranks import on_ranks
from tests.support.reference import values

ENGINES = {name: name for name in ("ddp", "elastic", "fsdp", "deepspeed")} | {"zero3": rs.DeepSpeed(stage=3)}


def train_with_stops(path, engine, stop_at):
    with toy.until_preempted(), jobs.open_run(path, 2, engine=engine) as run:
        model, _ = run.prepare(toy.Net, toy.adamw)
        for step in run.steps(toy.loader(), micro_batches=3, epochs=2):
            for batch in step:
                step.backward(toy.loss(model, batch))
            step.update(clip_norm=0.5)
            if step.number == stop_at:
                run.preempt()


def train_on_each_engine(path):
    for name, engine in ENGINES.items():
        train_with_stops(path / name / "unbroken", engine, None)
        for stop_at in 2, 5, None:
            train_with_stops(path / name / "stopped", engine, stop_at)
    return torch.distributed.get_backend()


@pytest.mark.gpu
def test_two_ranks_resume_exactly_over_nccl(tmp_path):
    assert on_ranks(2, train_on_each_engine, tmp_path) == ["nccl", "nccl"]
    norms = {name: values(tmp_path / name / "unbroken", "train/grad_norm") for name in ENGINES}
    for name in ENGINES:
        assert toy.outcome(tmp_path / name / "stopped") == toy.outcome(tmp_path / name / "unbroken")
        assert norms[name] == pytest.approx(norms["ddp"], rel=1e-3)  # Each engine adds in its own order.
