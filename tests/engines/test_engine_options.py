"""What is particular to each engine."""

import pytest
import torch
import torch.distributed.nn.functional as collectives
from torch import nn

import resumable as rs
from tests.support import toy
from tests.support.cases import exhaustive, on_devices
from tests.support.devices import DEVICE
from tests.support.errors import all_fail, raises
from tests.support.ranks import on_ranks, rank
from tests.support.reference import values

slow = pytest.mark.slow


def two_models(path, engine, stops=False):
    with toy.open_run(path, engine=engine) as run:
        generator, generator_optimizer = run.prepare(nn.Linear(2, 5), toy.adamw, name="generator")
        critic, critic_optimizer = run.prepare(toy.Net(), toy.adamw, name="critic")
        for step in run.steps(toy.loader(), max_steps=5, micro_batches=3):
            for batch in step:
                fake = generator(torch.randn(4, 2, device=DEVICE))
                step.backward(critic(fake).mean() - critic(batch["frames"]).mean(), critic_optimizer)
            step.update(critic_optimizer)
            for _ in step:
                score = critic(generator(torch.randn(4, 2, device=DEVICE))).mean()
                step.backward(-score / (step.number != 3), generator_optimizer)
                step.log("score", score)
            step.update(generator_optimizer)
            step.log("tenth", 0.1 * step.number)
            if stops:
                run.preempt()


@pytest.mark.device
@slow
def test_two_optimizers_are_elastic_too(tmp_path):
    for ranks in 1, 3:
        on_ranks(ranks, two_models, tmp_path / str(ranks), "elastic")
    assert toy.outcome(tmp_path / "1") == toy.outcome(tmp_path / "3")


@slow
def test_two_optimizers_under_fsdp(tmp_path):
    on_ranks(2, toy.with_stops, two_models, tmp_path / "stopped", "fsdp", stops=True)
    for engine in "fsdp", "ddp":
        on_ranks(2, two_models, tmp_path / engine, engine)
    assert toy.outcome(tmp_path / "stopped") == toy.outcome(tmp_path / "fsdp")
    weights = [rs.read(tmp_path / engine).weights(model="generator") for engine in ("fsdp", "ddp")]
    torch.testing.assert_close(*weights)
    all_fail(1, ["deepspeed_one_optimizer"], two_models, tmp_path / "deepspeed", "deepspeed")


def heavy_weights(model, batch):
    output = toy.loss(model, batch)
    return rs.Output(output.loss, output.weight * 100_000, metrics=output.metrics)


def with_less_precise_traffic(folder, run):
    job = {"run": run, "model": lambda: toy.Net(plain=True), "loss": heavy_weights, "micro_batches": 3}
    job["train"] = toy.loader(toy.Sequences(augment=False))
    toy.train(folder / "unbroken", **job)
    toy.with_stops(toy.train, folder / "stopped", stop_at=5, **job)
    toy.train(folder / "precise", **job | {"run": {**run, "engine": "ddp"}})


@slow
@pytest.mark.parametrize(
    "run",
    [
        pytest.param({"engine": rs.DDP(compress="bf16")}, marks=pytest.mark.device),
        {"engine": rs.DDP(compress="fp16")},
        pytest.param({"engine": rs.FSDP(gather_in_bf16=True), "precision": "bf16"}, marks=pytest.mark.device),
    ],
    ids=["bf16", "fp16", "fsdp"],
)
def test_compressed_traffic(tmp_path, run):
    on_ranks(3, with_less_precise_traffic, tmp_path, run)
    assert toy.outcome(tmp_path / "stopped") == toy.outcome(tmp_path / "unbroken")
    norms, precise = (values(tmp_path / name, "train/grad_norm") for name in ("unbroken", "precise"))
    assert norms != precise and norms == pytest.approx(precise, rel=0.05)


def mixing_ranks(path, engine, precision, whole):
    """Each sample's loss depends on the other rank's samples, and the ranks' weights differ."""

    def model():
        normalising = engine == rs.DDP(sync_batch_norm=True)
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4) if normalising else nn.Identity(), nn.Linear(4, 1))

    def loss(model, batch):
        outputs, weights = model(batch[:, :3])[:, 0].float(), batch[:, 3]
        everyones = outputs if whole else torch.cat(collectives.all_gather(outputs))
        return rs.Output(rs.Sum(((outputs - 2 * everyones.mean()).square() * weights).sum()), weights.sum())

    rows = torch.cat([torch.linspace(-1, 1, 36).view(12, 3).sin(), 1 + torch.arange(12.0)[:, None] ** 2], 1)
    run = {"engine": "ddp" if whole else engine, "precision": precision, "loss_scale": rs.LossScale(initial=64)}
    job = {"optimizer": lambda model: torch.optim.SGD(model.parameters(), 0.1), "micro_batches": 1 if whole else 2}
    train = rs.Loader(rows, batch_size=4 if whole else 2)
    toy.train(path, run=run, model=model, loss=loss, train=train, valid=None, epochs=1, equal_shares=True, **job)


@slow
@pytest.mark.parametrize(
    ("engine", "precision"),
    on_devices(
        [(rs.DDP(sync_batch_norm=True), "fp32"), ("ddp", "fp32"), ("fsdp", "fp16"), ("deepspeed", "fp32")],
        (rs.DDP(sync_batch_norm=True), "fp32"),
    ),
)
def test_collectives_in_the_pass_give_the_gradient_of_one_large_batch(tmp_path, engine, precision):
    on_ranks(2, mixing_ranks, tmp_path / "two", engine, precision, whole=False)
    mixing_ranks(tmp_path / "one", engine, precision, whole=True)
    two, one = (
        (rs.read(path).weights(), values(path, "train/grad_norm")) for path in (tmp_path / "two", tmp_path / "one")
    )
    tolerance = 3e-3 if precision == "fp16" else 1e-5
    torch.testing.assert_close(two, one, rtol=tolerance, atol=tolerance)


class Branching(toy.Net):
    def __init__(self):
        super().__init__(plain=True)
        self.other = nn.Linear(3, 3)

    def forward(self, frames):
        return (self.unused if rank() else self.other)(super().forward(frames))


def branching(path, engine):
    toy.train(path, run={"engine": engine}, model=Branching, max_steps=2, valid=None)


@slow
def test_ranks_that_use_different_parameters(tmp_path):
    for name, engine in ("ddp", "ddp"), ("fsdp", "fsdp"), ("zero0", rs.DeepSpeed(stage=0)):
        on_ranks(2, branching, tmp_path / name, engine)
        torch.testing.assert_close(rs.read(tmp_path / name).weights(), rs.read(tmp_path / "ddp").weights())
    all_fail(2, ["deepspeed_unequal_use"], branching, tmp_path / "zero2", "deepspeed")


def with_optimizer(path, engine, name):
    def optimizer(model):
        return getattr(torch.optim, name)([p for p in model.parameters() if p.ndim == 2 or name != "Muon"], lr=0.01)

    toy.with_stops(toy.train, path, run={"engine": engine}, optimizer=optimizer, max_steps=3, stop_at="every step")


@slow
@pytest.mark.parametrize("name", ["Adagrad", "NAdam", exhaustive("RMSprop")])
def test_optimizers_that_treat_each_element_alone_can_be_sharded(tmp_path, name):
    for engine in "ddp", "deepspeed":
        on_ranks(2, with_optimizer, tmp_path / engine, engine, name)
    torch.testing.assert_close(*(rs.read(tmp_path / e).weights()["head.weight"] for e in ("ddp", "deepspeed")))


@slow
@pytest.mark.parametrize("name", on_devices(["Adafactor", "Muon", "LBFGS"], "Adafactor"))
def test_other_optimizers_are_refused(tmp_path, name):
    all_fail(1, ["needs_whole_parameters", name], with_optimizer, tmp_path, "fsdp", name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_a_meta_tensor_that_nothing_initialises_is_named(tmp_path, dtype):
    def model():
        net = toy.Net()
        net.register_buffer("gain", torch.ones(3, dtype=dtype, device="meta"))
        return net

    with raises("uninitialised_tensor", "gain", "Net.reset_parameters"):
        toy.train(tmp_path, model=model)


class HalfWhole(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"] if group.get("normalises") else ():
                parameter.grad /= parameter.grad.norm()
        super().step()


def with_a_later_group_that_needs_whole_tensors(path):
    def optimizer(model):
        return HalfWhole([{"params": [model.head.bias]}, {"params": [model.head.weight], "normalises": True}])

    toy.train(path, run={"engine": "fsdp"}, optimizer=optimizer)


@slow
def test_every_group_of_an_optimizer_is_tried(tmp_path):
    all_fail(1, ["needs_whole_parameters", "HalfWhole"], with_a_later_group_that_needs_whole_tensors, tmp_path)


def convolving(path, engine, dtype=torch.float32, stop_at=None):
    def model():
        block = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3))
        return nn.Sequential(block, nn.Flatten(), nn.Linear(12, 1)).to(dtype, memory_format=torch.channels_last)

    run = {"engine": engine, "precision": "bf16" if getattr(engine, "gather_in_bf16", False) else "fp32"}
    train = rs.Loader(torch.linspace(0, 99, 216).sin().view(12, 2, 3, 3).to(dtype), batch_size=2)
    job = {"optimizer": lambda model: torch.optim.Adam(model.parameters(), eps=1e-3), "valid": None, "stop_at": stop_at}
    toy.train(path, run=run, model=model, loss=lambda model, x: model(x).square().mean(), train=train, epochs=1, **job)


@slow
@pytest.mark.parametrize(
    "engine",
    [
        rs.FSDP(units=nn.Sequential, checkpoint=True),
        rs.FSDP(gather_in_bf16=True),
        rs.DeepSpeed(config={"zero_optimization": {"round_robin_gradients": True, "offload_param": None}}),
    ],
    ids=["checkpoint", "bf16", "round robin"],
)
def test_a_channels_last_network_with_batch_norm(tmp_path, engine):
    for name, each in ("sharded", engine), ("whole", "ddp"):
        on_ranks(2, convolving, tmp_path / name, each)
    tolerance = 2e-2 if getattr(engine, "gather_in_bf16", False) else 1e-5
    torch.testing.assert_close(*(rs.read(tmp_path / n).weights() for n in ("sharded", "whole")), rtol=0, atol=tolerance)


@slow
def test_weights_in_bf16_move_between_engines(tmp_path):
    for engine, stop_at in ("deepspeed", 1), ("ddp", 2):
        with toy.preempted():
            on_ranks(2, convolving, tmp_path, engine, torch.bfloat16, stop_at)
    on_ranks(2, convolving, tmp_path, "deepspeed", torch.bfloat16)
    assert rs.read(tmp_path).progress.updates == 3


def test_an_embedding_that_rewrites_its_weights_is_refused(tmp_path):
    with raises("embedding_max_norm", "max_norm"):
        toy.train(
            tmp_path,
            run={"engine": "elastic"},
            model=lambda: nn.Embedding(3, 3, max_norm=1),
            optimizer=lambda m: torch.optim.SGD(m.parameters()),
        )


def thawing(path, engine):
    with toy.open_run(path, engine=engine) as run:
        model, _ = run.prepare(toy.Net(plain=True), lambda model: torch.optim.SGD(model.parameters(), 0.1))
        for step in run.steps(toy.loader(toy.Sequences(augment=False)), max_steps=4):
            model.head.weight.requires_grad_(step.number > 2)
            for batch in step:
                step.backward(toy.loss(model, batch))
            step.update()


@slow
def test_a_parameter_that_thaws_in_mid_run_is_trained_under_fsdp(tmp_path):
    for engine in "ddp", "fsdp":
        on_ranks(2, thawing, tmp_path / engine, engine)
    torch.testing.assert_close(*(rs.read(tmp_path / engine).weights() for engine in ("ddp", "fsdp")))
