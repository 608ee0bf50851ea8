"""One suite for every engine. The model has prime-sized, tied, frozen and unused parameters, in two groups."""

import math
import os
import signal

import pytest
import torch
from torch import nn

import resumable as rs
from tests.support import toy
from tests.support.cases import cross, exhaustive, on_devices
from tests.support.devices import DEVICE, needs_deepspeed
from tests.support.ranks import KILLED, attempt, die_at_call, on_ranks, rank
from tests.support.reference import assert_agrees_with_torch, values

pytestmark = pytest.mark.slow

SMALL_BLOCKS = {"zero_optimization": {"stage3_param_persistence_threshold": 10, "sub_group_size": 20}}
ENGINES = {
    "ddp": "ddp",
    "elastic": "elastic",
    "fsdp": rs.FSDP(units=nn.Linear),
    "zero0": rs.DeepSpeed(stage=0),
    "zero1": rs.DeepSpeed(stage=1),
    "zero2": "deepspeed",
    "zero3": rs.DeepSpeed(stage=3, config=SMALL_BLOCKS),
}
VARIANTS = {
    "fsdp, root only": "fsdp",
    "fsdp, gradients, offload": rs.FSDP(shard="gradients", units=lambda m: isinstance(m, nn.Linear), offload=True),
    "fsdp, checkpoints": rs.FSDP(units=nn.Linear, checkpoint=True),
    "zero1, offload": rs.DeepSpeed(stage=1, offload=True),
    "zero2, offload": rs.DeepSpeed(stage=2, offload=True),
    "zero3, offload": rs.DeepSpeed(
        stage=3, config={"zero_optimization": {"offload_param": {"device": "cpu"}}}, offload=True
    ),
}


def run_on(engine, **more):
    return {"engine": (ENGINES | VARIANTS).get(engine, engine), **more}


def conform(folder, engine, precision):
    """Four micro-batches, and three or two in an epoch's last step, so that ranks have unequal shares or none."""
    train = toy.loader(toy.Sequences(poisoned={4}), "dynamic" if precision == "bf16" else "fixed")
    job = {"run": run_on(engine, precision=precision), "train": train, "micro_batches": 4, "max_steps": 8}
    toy.train(folder / "unbroken", **job)
    toy.with_stops(toy.train, folder / "stopped", stop_at="every step", **job)
    plain = {"model": lambda: toy.Net(plain=True), "train": toy.loader(toy.Sequences(21, augment=False))}
    toy.train(folder / "plain", run=run_on(engine), micro_batches=4, epochs=4, **plain)


def assert_conforms(folder, engine, ranks, precision):
    if engine.startswith("zero"):
        needs_deepspeed()
    on_ranks(ranks, conform, folder, engine, precision)
    outcome = toy.outcome(folder / "stopped")
    assert outcome == toy.outcome(folder / "unbroken")
    assert outcome["progress"].skipped_steps and outcome["progress"].updates
    assert set(values(folder / "stopped", "valid/ids")) == {2**11 - 1}
    assert_agrees_with_torch(folder / "plain", lambda: toy.Net(plain=True), rtol=1e-4, atol=1e-5)
    assert "unused.weight" not in rs.read(folder / "plain").state()["optimizer"]["state"]


PRECISION_BY_RANKS = {1: "bf16", 2: "fp16", 3: "fp32"}
ALWAYS = [("ddp", 2), ("elastic", 3), ("fsdp", 2), ("fsdp", 3), ("zero0", 1), ("zero1", 2), ("zero2", 3), ("zero3", 2)]
ON_DEVICES = [(engine, ranks) for engine in ("ddp", "elastic", "fsdp") for ranks in (1, 2)]
ON_DEVICES += [("zero0", 1), ("zero1", 2), ("zero2", 1), ("zero3", 2)]


@pytest.mark.parametrize(
    ("engine", "ranks"), on_devices(cross(ENGINES, PRECISION_BY_RANKS, always=ALWAYS), *ON_DEVICES)
)
def test_exact_resume_and_agreement_with_plain_torch(tmp_path, engine, ranks):
    assert_conforms(tmp_path, engine, ranks, PRECISION_BY_RANKS[ranks])


@pytest.mark.parametrize(
    "engine", on_devices(VARIANTS, "fsdp, gradients, offload", "fsdp, checkpoints", "zero2, offload")
)
def test_variants(tmp_path, engine):
    assert_conforms(tmp_path, engine, 2, "bf16")


def interrupted(path, engine, how=None):
    armed = []

    def before(run):
        if rank() == 1 and run.progress.step == {"kill": 3, "signal": 5}.get(how) and not armed:
            armed.append(die_at_call(3000) if how == "kill" else os.kill(os.getpid(), signal.SIGTERM))

    toy.train(path, run=run_on(engine), before=before, micro_batches=3, save_every=2, epochs=2)


@pytest.mark.parametrize("engine", on_devices(["elastic", "fsdp", exhaustive("zero2"), "zero3"], "fsdp"))
def test_sigkill_and_sigterm(tmp_path, engine):
    assert attempt(2, interrupted, tmp_path / "run", engine, "kill")[1] == KILLED
    assert [error.code for error in attempt(2, interrupted, tmp_path / "run", engine, "signal")] == [75, 75]
    for name in "run", "unbroken":
        on_ranks(2, interrupted, tmp_path / name, engine)
    assert toy.outcome(tmp_path / "run") == toy.outcome(tmp_path / "unbroken")


def awkward_steps(path, engine):
    """In fp16: weights from 0 to 100,000; a gradient, and then a loss, not finite on one rank; a step left undone."""
    weights = {0: 100_000, 1: 0, 2: 3}
    with toy.open_run(path, **run_on(engine, precision="fp16", loss_scale=rs.LossScale(initial=1024))) as run:
        slopes = torch.tensor([[1.0], [2.0], [4.0]], device=DEVICE)
        model, _ = run.prepare(nn.Linear(1, 1, bias=False), lambda model: torch.optim.SGD(model.parameters(), 0.125))
        for step in run.steps(rs.Loader(range(3), batch_size=1), epochs=5, micro_batches=3, save_every=1, keep_last=5):
            for batch in step:
                index = int(batch)
                loss = model(slopes[batch]).mean() * (1 if weights[index] else torch.zeros(()) / 0 * 0 + 1)
                if index == 2 and step.number == 2:
                    loss.register_hook(lambda grad: grad * math.inf)
                step.backward(rs.Output(loss + (math.inf if index == 2 and step.number == 3 else 0), weights[index]))
            if step.number != 4:
                step.update()


@pytest.mark.parametrize("engine", on_devices(ENGINES, "ddp", "elastic", "fsdp"))
def test_weights_skips_and_continue(tmp_path, engine):
    on_ranks(2, awkward_steps, tmp_path, engine)
    view, gradient = rs.read(tmp_path), (100_000 + 4 * 3) / 100_003
    assert [skip["step"] for skip in view.skips] == [2, 3, 4]
    assert [values(tmp_path, "train/grad_norm")[at] for at in (0, -1)] == pytest.approx([gradient] * 2, rel=1e-6)
    first, *skipped, last = (view.weights(step)["weight"].item() for step in range(1, 6))
    assert skipped == [first] * 3 and last == pytest.approx(first - gradient / 8, abs=1e-6)


def hand_over(path, engine, resume, stop_at):
    toy.train(path, run=run_on(engine, resume=resume), micro_batches=3, epochs=2, stop_at=stop_at, keep_last=9)


def test_a_run_moves_between_engines_and_ranks_with_its_state_intact(tmp_path):
    legs, resume = [("zero3", 2, 1), ("fsdp", 3, 3), ("ddp", 1, 5), ("zero1", 3, 6), ("elastic", 2, None)], True
    for start, (engine, ranks, stop_at) in enumerate(legs, 1):
        results = attempt(ranks, hand_over, tmp_path, engine, resume, stop_at)
        assert [result and result.code for result in results] == [stop_at and 75] * ranks, results
        if start > 1:  # Going back to a named bundle saves what was loaded, before any step.
            written, rewritten = (rs.read(tmp_path).digest(f"step-{resume:08d}-start-{n}") for n in (start - 1, start))
            assert written == rewritten
        resume = stop_at
    steps = toy.samples_by_step(tmp_path)
    assert all(sorted(index for step in epoch for index in step) == list(range(23)) for epoch in (steps[:4], steps[4:]))
    assert "engine changed from deepspeed stage 3 to fsdp" in " ".join(rs.read(tmp_path).starts[1]["notes"])
    toy.Net().load_state_dict(rs.read(tmp_path).weights(1))


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(23, 5), nn.BatchNorm1d(5)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(5, 1, 7) for _ in range(2))
        self.head = nn.Linear(5, 23)
        self.head.weight = self.embed.weight

    def reset_parameters(self):
        nn.init.constant_(self.head.bias, 0.25)

    def forward(self, ids):
        hidden = self.norm(self.embed(ids.repeat(2)))
        for layer in self.layers:
            hidden = layer(hidden)
        return self.head(hidden)


def on_meta():
    with torch.device("meta"):
        return Deep()


def from_meta(path, engine):
    def loss(model, batch):
        return model(batch["ids"]).square().mean()

    with toy.open_run(path, **run_on(engine)) as run:
        model, _ = run.prepare(on_meta, toy.adamw)
        valid = rs.Validation(model, loss, toy.loader(), every=1)
        for step in run.steps(toy.loader(), validation=valid, max_steps=3, micro_batches=2, save_every=1, keep_last=3):
            for batch in step if step.number > 1 else ():
                step.backward(loss(model, batch))
            step.update()
        run.load_weights(2)
        return run.validate(model, loss, toy.loader())["valid/loss"]


@pytest.mark.parametrize(
    ("engine", "ranks"), on_devices([("fsdp, root only", 3), ("zero2", 2), ("zero3", 2)], ("fsdp, root only", 3))
)
def test_a_model_built_on_meta_starts_alike_everywhere_and_takes_weights_back(tmp_path, engine, ranks):
    score = on_ranks(ranks, from_meta, tmp_path / "sharded", engine)[0]
    from_meta(tmp_path / "whole", "ddp")
    first = rs.read(tmp_path / "sharded").weights(1)
    assert toy.same_bits(first, rs.read(tmp_path / "whole").weights(1))
    assert (first["head.bias"] == 0.25).all() and not first["layers.1.self_attn.out_proj.bias"].any()
    assert first["layers.0.linear1.weight"].std() > 0.1
    assert not torch.equal(first["layers.0.linear1.weight"], first["layers.1.linear1.weight"])
    scores = values(tmp_path / "sharded", "valid/loss")
    assert score == scores[1] != scores[2]
