"""The schedules, parameter groups and ScaledAdam of `rs.optim`, and clipping."""

import functools
import math

import pytest
import torch
from torch import nn

import resumable as rs
from resumable import optim
from tests.support import toy
from tests.support.errors import all_fail, in_order, raises
from tests.support.ranks import on_ranks
from tests.support.reference import values


def rates(make, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler, seen = make(optimizer), []
    for _ in range(max(steps) + 1):
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    fresh = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    make(fresh).load_state_dict(scheduler.state_dict())
    assert fresh.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"]
    return [seen[step] for step in steps]


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda o: optim.WarmupLR(o, 10), {0: 0.1, 4: 0.5, 9: 1, 39: 0.5}),
        (lambda o: optim.WarmupLR(o, 0), {0: 1, 3: 0.5}),
        (
            lambda o: optim.NoamHoldAnnealing(o, 10, 5, 50, min_lr=0.01),
            {0: 0.090909091, 10: 1, 15: 1, 45: 0.5, 50: 0.471404521, 51: 0.01},
        ),
        (lambda o: optim.Eden(o, 30, 4, 10, epoch_steps=25), {0: 0.492479061, 5: 0.733675848, 60: 0.598139512}),
        (lambda o: optim.LinearWarmup(o, 20, 4), {0: 0, 2: 0.5, 4: 1, 12: 0.5, 20: 0, 25: 0}),
        (lambda o: optim.CosineWarmup(o, 30, 0.1), {0: 0, 3: 1, 12: 0.75, 30: 0, 40: 0}),
    ],
)
def test_schedules(make, expected):
    assert rates(make, expected) == pytest.approx(list(expected.values()), abs=1e-9)


def test_scaled_adam():
    a = (0.5 * torch.arange(1, 7, dtype=torch.float64).sin()).view(2, 3)
    b = torch.tensor([0.3], dtype=torch.float64)
    optimizer = optim.ScaledAdam([a, b])
    for step in range(20):
        a.grad, b.grad = (3 * a + step).cos(), (3 * b + step).cos()
        optimizer.step()
    expected = [0.428506592, 0.461853932, 0.069774439, -0.395203777, -0.501459955, -0.146832751, 0.301390426]
    assert [*a.flatten().tolist(), b.item()] == pytest.approx(expected, abs=1e-9)


def test_scaled_adam_clips_a_spike_everywhere():
    def after(spike, clipping_scale):
        weight = torch.ones(2, dtype=torch.float64)
        optimizer = optim.ScaledAdam([weight], lr=1e-9, clipping_scale=clipping_scale, clipping_update_period=4)
        for size in [1, 1, 1, 1, 1, spike]:
            weight.grad = torch.full_like(weight, size)
            optimizer.step()
        return {key: optimizer.state[weight][key] for key in ("delta", "exp_avg_sq", "size_grads")}

    torch.testing.assert_close(after(1000, 2.0), after(2, None), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {
            "optimizer": lambda model: optim.ScaledAdam(
                model.parameters(), clipping_scale=1.0, clipping_update_period=3
            ),
            "scheduler": lambda optimizer: optim.Eden(optimizer, 30, 1, 4),
        },
        {"scheduler": lambda optimizer: optim.NoamHoldAnnealing(optimizer, 2, 2, 10)},
        {"scheduler": functools.partial(optim.CosineWarmup, warmup=0.2), "norm_type": math.inf, "clip_norm": 0.01},
    ],
    ids=["eden", "noam", "cosine"],
)
def test_a_stop_after_every_step(tmp_path, options):
    toy.train(tmp_path / "unbroken", **options)
    toy.with_stops(toy.train, tmp_path / "stopped", stop_at="every step", **options)
    assert toy.outcome(tmp_path / "stopped") == toy.outcome(tmp_path / "unbroken")


def test_eden_follows_the_runs_epochs(tmp_path):
    toy.train(tmp_path, scheduler=lambda optimizer: optim.Eden(optimizer, 1e9, 1, 0))
    assert values(tmp_path, "train/lr") == pytest.approx(
        [0.02 * (1 + e * e) ** -0.25 for e in (1, 2, 3) for _ in range(6)]
    )


def test_a_schedule_learns_the_runs_length_under_dynamic_batching(tmp_path):
    job = {"scheduler": optim.LinearWarmup, "train": toy.loader(sampler="dynamic")}
    toy.train(tmp_path, **job)
    steps = rs.read(tmp_path).progress.step
    assert values(tmp_path, "train/lr") == pytest.approx([0.02 * (1 - step / steps) for step in range(steps)])
    with raises(rs.SettingsChanged, in_order("scheduler.total_steps", steps)):
        toy.train(tmp_path, epochs=4, **job)
    with raises("unknown_length"):
        toy.train(tmp_path / "endless", epochs=None, early_stop=rs.EarlyStop(), **job)


def test_groups():
    model = nn.ModuleDict({"embed": nn.Embedding(3, 3), "norm": nn.LayerNorm((2, 2)), "head": nn.Linear(3, 3)})
    model["body"] = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3).requires_grad_(False))
    names = {parameter: name for name, parameter in model.named_parameters()}
    groups = optim.groups(model, 0.1, lr={"head": 0.5})
    assert [([names[p] for p in g["params"]], g["weight_decay"], g.get("lr")) for g in groups] == [
        (["body.0.weight"], 0.1, None),
        (["embed.weight", "norm.weight", "norm.bias", "body.0.bias"], 0, None),
        (["head.weight"], 0.1, 0.5),
        (["head.bias"], 0, 0.5),
    ]
    with raises("pattern_matches_nothing", "hea"):
        optim.groups(model, 0.1, lr={"hea": 0.5})


def clipped_step(path, engine, order):
    def model():
        layer = nn.Linear(3, 1, bias=False)
        nn.init.zeros_(layer.weight)
        return layer

    job = {"optimizer": lambda model: torch.optim.SGD(model.parameters(), 1.0), "scheduler": None, "valid": None}
    job |= {"train": rs.Loader(torch.tensor([[1.0, -2, 5]] * 2), batch_size=1), "clip_norm": 1.0, "epochs": 1}
    toy.train(path, run={"engine": engine}, model=model, loss=lambda model, x: model(x).mean(), norm_type=order, **job)


NORMS = {1: 8, math.inf: 5}


def clipped_steps(folder, engine):
    for order in NORMS:
        clipped_step(folder / str(order), engine, order)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ddp", "fsdp", "deepspeed"])
def test_clipping_by_any_norm(tmp_path, engine):
    on_ranks(2, clipped_steps, tmp_path, engine)
    for order, norm in NORMS.items():
        weight = rs.read(tmp_path / str(order)).weights()["weight"]
        torch.testing.assert_close(weight, -torch.tensor([[1.0, -2, 5]]) / norm)


def scaled_adam(model):
    return optim.ScaledAdam(model.parameters())


@pytest.mark.slow
def test_scaled_adam_is_refused_on_shards(tmp_path):
    all_fail(
        1, ["needs_whole_parameters", "ScaledAdam"], toy.train, tmp_path, run={"engine": "fsdp"}, optimizer=scaled_adam
    )
