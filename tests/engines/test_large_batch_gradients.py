"""A step's gradient is that of one large batch, and a step that is not finite leaves no trace."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import resumable as rs
from tests.support import reference, toy
from tests.support.cases import exhaustive, on_devices, slow
from tests.support.constants import several_buckets
from tests.support.devices import DEVICE
from tests.support.errors import all_fail, raises
from tests.support.ranks import on_ranks
from tests.support.reference import values


def exact_net():
    return toy.Net(plain=True).double()


def in_float64(model, batch):
    return toy.loss(model, {**batch, "frames": batch["frames"].double()})


def train_plainly(path, batch_size=2, sampler="fixed", **options):
    train = toy.loader(toy.Sequences(augment=False), sampler, batch_size)
    return toy.train(
        path, **{"model": exact_net, "loss": in_float64, "train": train, "epochs": 2, "valid": None} | options
    )


def train_in_buckets(path, bucket_bytes, **options):
    with several_buckets(bucket_bytes):
        return rs.bundle.digest(dict(train_plainly(path, **options)))


def assert_agrees_with_torch(path, model=exact_net):
    reference.assert_agrees_with_torch(path, model, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("sampler", on_devices(["fixed", "dynamic"], "dynamic"))
@pytest.mark.parametrize(("batch_size", "micro_batches"), [(6, 1), (3, 2), (2, 5)])
def test_any_split_gives_the_gradient_of_one_large_batch(tmp_path, sampler, batch_size, micro_batches):
    train_plainly(tmp_path, batch_size, sampler, micro_batches=micro_batches, epochs=4)
    assert_agrees_with_torch(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "micro_batches"), on_devices([exhaustive(2, 2), (2, 3), (3, 2), (3, 4)], (2, 3)))
def test_ranks_give_the_gradient_of_one_large_batch(tmp_path, ranks, micro_batches):
    digests = on_ranks(ranks, train_in_buckets, tmp_path, 100, micro_batches=micro_batches, epochs=4)
    assert_agrees_with_torch(tmp_path)
    assert len(set(digests)) == 1
    assert any("idle" in note for note in rs.read(tmp_path).starts[0]["notes"]) == (micro_batches < ranks)


def summed(model, batch):
    output = in_float64(model, batch)
    return rs.Output(
        rs.Sum(output.loss * output.weight), torch.tensor(output.weight, device=DEVICE), metrics=output.metrics
    )


@pytest.mark.device
def test_a_summed_loss(tmp_path):
    train_plainly(tmp_path, loss=summed)
    assert_agrees_with_torch(tmp_path)


def checkpointed_twice(model, batch):
    """Reentrant checkpointing delivers a shared parameter's gradient twice in one backward."""
    hidden = model.first(batch["frames"].double()).tanh()
    hidden = checkpoint(model.tied, checkpoint(model.second, hidden, use_reentrant=True).tanh(), use_reentrant=True)
    return in_float64(lambda _: model.head(hidden), batch)


@pytest.mark.device
@pytest.mark.slow
def test_activation_checkpointing_of_tied_weights(tmp_path):
    on_ranks(2, train_in_buckets, tmp_path, 1, loss=checkpointed_twice)
    assert_agrees_with_torch(tmp_path)


@pytest.mark.device
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("weights", [(1, 100_000, 0), (100_000, 0, 3), (0, 1, 1)])
def test_weights_from_nothing_to_very_many(tmp_path, precision, weights):
    slopes, turns = (1.0, 2.0, 4.0), iter(range(3))

    def loss(model, batch):
        turn = next(turns)
        return rs.Output(model(batch * slopes[turn]).mean() * (1 if weights[turn] else math.nan), weights[turn])

    run = {"precision": precision, "loss_scale": rs.LossScale(initial=1024)}
    data = rs.Loader(torch.ones(3, 1), batch_size=1)
    toy.train(
        tmp_path,
        run=run,
        model=lambda: nn.Linear(1, 1, bias=False),
        loss=loss,
        train=data,
        valid=None,
        micro_batches=3,
        epochs=1,
    )
    expected = sum(slope * weight for slope, weight in zip(slopes, weights, strict=True)) / sum(weights)
    assert values(tmp_path, "train/grad_norm") == [pytest.approx(expected, rel=1e-3 if precision == "fp16" else 1e-6)]
    assert rs.read(tmp_path).progress.weight == sum(weights)


@pytest.mark.device
def test_a_step_without_weight_changes_nothing_and_is_no_skip(tmp_path):
    toy.train(tmp_path, loss=lambda model, batch: rs.Output(toy.loss(model, batch).loss * math.nan, 0), max_skips=1)
    progress = rs.read(tmp_path).progress
    assert (progress.step, progress.updates, progress.skipped_steps) == (18, 0, 0)


def test_fp16_gradients_are_unscaled_before_they_are_clipped(tmp_path):
    sgd = {"optimizer": lambda model: torch.optim.SGD(model.parameters(), 1.0), "scheduler": None, "clip_norm": 0.1}
    half, full = (
        toy.train(tmp_path / name, run={"precision": name, "loss_scale": rs.LossScale(initial=512)}, max_steps=1, **sgd)
        for name in ("fp16", "fp32")
    )
    assert values(tmp_path / "fp16", "train/grad_norm") == pytest.approx(
        values(tmp_path / "fp32", "train/grad_norm"), 1e-2
    )
    torch.testing.assert_close(half, full, rtol=0, atol=1e-3)
    assert not toy.same_bits(half, full)


@pytest.mark.device
def test_the_rate_moves_only_on_an_update(tmp_path):
    toy.train(tmp_path, run={"precision": "fp16"})
    skipped, rates = {skip["step"] for skip in rs.read(tmp_path).skips}, values(tmp_path, "train/lr")
    assert skipped
    assert [rates[step] == rates[step - 1] for step in range(1, 18)] == [step in skipped for step in range(1, 18)]


def spoiled(path, how):
    """Step 3 goes wrong on the last rank alone. Returns the state before and after it."""
    with toy.open_run(path) as run:
        model, optimizer = run.prepare(toy.Net(), toy.adamw, lambda optimizer: rs.optim.WarmupLR(optimizer, 4))
        states, ids = [], []
        for step in run.steps(toy.loader(), max_steps=5):
            for batch in step:
                loss = toy.loss(model, batch).loss
                if step.number == 3 and run.rank == run.ranks - 1:
                    ids = batch["ids"].tolist()
                    if how == "gradient":
                        loss.register_hook(lambda grad: grad * math.inf)
                    else:
                        loss = loss + float(how)  # The gradient stays finite.
                step.backward(loss)
            assert step.update() != step.skipped
            states.append(rs.bundle.digest([model.state_dict(), optimizer.state_dict()["state"]]))
    return states, ids


@pytest.mark.parametrize("how", on_devices(["nan", "inf", "gradient"], "nan", "gradient"))
@pytest.mark.parametrize("ranks", [1, slow(3 if DEVICE == "cpu" else 2)])
def test_one_rank_that_is_not_finite_makes_all_skip_without_a_trace(tmp_path, ranks, how):
    results = on_ranks(ranks, spoiled, tmp_path, how) if ranks > 1 else [spoiled(tmp_path, how)]
    states, ids = results[-1]
    assert all(theirs == states for theirs, _ in results)
    assert states[0] != states[1] == states[2] != states[3]
    (skip,) = rs.read(tmp_path).skips
    assert skip["step"] == 3
    assert set(ids) <= set(skip["samples"]) if how == "gradient" else sorted(ids) == skip["samples"]
    assert math.isnan(values(tmp_path, "train/grad_norm" if how == "gradient" else "train/loss")[2])


@pytest.mark.device
def test_resuming_after_skips_is_exact(tmp_path):
    train = toy.loader(toy.Sequences(poisoned={4, 9}))
    weights = toy.train(tmp_path / "unbroken", train=train)
    toy.with_stops(toy.train, tmp_path / "stopped", train=train, stop_at="every step")
    assert toy.outcome(tmp_path / "stopped") == toy.outcome(tmp_path / "unbroken")
    assert rs.read(tmp_path / "stopped").progress.skipped_steps >= 3
    assert all(tensor.isfinite().all() for tensor in weights.values())


def diverge(path, **options):
    toy.train(path, train=toy.loader(toy.Sequences(poisoned=range(23))), max_skips=4, **options)


@pytest.mark.device
def test_skips_in_a_row_end_the_run_also_across_resumes(tmp_path):
    with raises(rs.Diverged, 4, "max_skips"):
        toy.with_stops(diverge, tmp_path, stop_at="every step")
    assert (rs.read(tmp_path).status, rs.read(tmp_path).progress.step) == ("failed", 4)


def test_divergence_leaves_a_bundle_from_before_it(tmp_path):
    def optimizer(model):
        return torch.optim.SGD(model.parameters(), 0.1)

    def spike(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: math.inf if step == 5 else 1)

    with pytest.raises(rs.Diverged):
        toy.train(tmp_path, optimizer=optimizer, scheduler=spike, valid=None, save_every=2, max_skips=10)
    assert all(tensor.isfinite().all() for tensor in rs.read(tmp_path).weights(4).values())


@pytest.mark.slow
def test_all_ranks_hear_of_divergence(tmp_path):
    all_fail(2, [rs.Diverged], diverge, tmp_path)


COLLECTIVES = ["all_reduce", "all_gather", "all_gather_object", "broadcast", "barrier", "_broadcast_coalesced"]


def collectives_of_step_2(path, micro_batches):
    calls = []
    calls_before_step = {}

    def noting(name):
        real = getattr(dist, name)

        def collective(*args, **kwargs):
            calls.append(name)
            return real(*args, **kwargs)

        return collective

    def before(run):
        calls_before_step.setdefault(run.progress.step + 1, len(calls))

    with mock.patch.multiple(dist, **{name: noting(name) for name in COLLECTIVES}):
        train_plainly(path, 1, micro_batches=micro_batches, before=before, max_steps=3)
    return calls[calls_before_step[2] : calls_before_step[3]]


def collectives_by_micro_batches(folder):
    return [collectives_of_step_2(folder / str(count), count) for count in (2, 6)]


@pytest.mark.slow
def test_more_micro_batches_take_no_more_collectives(tmp_path):
    for few, many in on_ranks(2, collectives_by_micro_batches, tmp_path):
        assert few == many
        assert "all_reduce" in many


def with_many_metrics(path):
    def loss(model, batch):
        ids = batch["ids"].sum().item()
        metrics = {f"m{number}": rs.Sum(math.pi**number * (ids - 20.1)) for number in range(60)}
        return rs.Output(toy.loss(model, batch).loss, metrics=metrics)

    toy.train(path, model=lambda: toy.Net(plain=True), loss=loss, valid=None, micro_batches=3, epochs=1)


@pytest.mark.slow
def test_metrics_are_summed_exactly_over_the_ranks(tmp_path):
    on_ranks(3, with_many_metrics, tmp_path / "three")
    with_many_metrics(tmp_path / "one")
    tags = [f"train/m{number}" for number in range(60)]
    histories = rs.read(tmp_path / "three").histories(tags)
    assert all(histories.values())
    assert histories == rs.read(tmp_path / "one").histories(tags)
