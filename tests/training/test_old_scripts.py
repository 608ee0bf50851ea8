"""What is left over from a script's earlier life is obeyed or refused, and never changes training in silence."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import resumable as rs
from tests.support import toy
from tests.support.errors import raises
from tests.support.ranks import on_ranks, rank

SCHEDULERS = {
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 8),
    "restarts": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3),
    "chained": lambda optimizer: lr_scheduler.ChainedScheduler([lr_scheduler.StepLR(optimizer, 2)]),
    "plateau": lr_scheduler.ReduceLROnPlateau,
}


def loop(path, after=lambda run, step, model: None, wrap=lambda loss: loss, run=None, scheduler=None, **options):
    with toy.open_run(path, **run or {}) as opened:
        model, _ = opened.prepare(toy.Net(), toy.adamw, scheduler)
        for step in opened.steps(toy.loader(), **{"max_steps": 6, "micro_batches": 2} | options):
            for batch in step:
                step.backward(wrap(toy.loss(model, batch).loss))
            step.update()
            after(opened, step, model)


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_second_scheduler_step_is_refused_before_it_is_saved(tmp_path, kind):
    made = []

    def extra(run, step, model):
        if step.number == 3:
            made[0].step(1.0) if kind == "plateau" else made[0].step()

    with raises("extra_scheduler_step"):
        loop(
            tmp_path,
            extra,
            scheduler=lambda optimizer: made.append(SCHEDULERS[kind](optimizer)) or made[0],
            save_every=1,
        )
    assert rs.read(tmp_path).info()["step"] == 2


@pytest.mark.parametrize(
    "use",
    [lambda scale, loss: scale(loss), lambda scale, loss: scale(loss / 2) / 2, lambda scale, loss: rs.Sum(scale(loss))],
)
def test_a_loss_that_a_gradscaler_has_scaled_is_refused(tmp_path, use):
    scale = torch.amp.GradScaler("cpu").scale
    with raises("scaled_loss", 65536):
        loop(tmp_path, wrap=lambda loss: use(scale, loss))


def test_an_idle_gradscaler_and_an_ordinary_factor_are_fine(tmp_path):
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    loop(tmp_path, wrap=lambda loss: scaler.scale(loss) * torch.tensor(4.0))
    assert rs.read(tmp_path).progress.updates == 6


def test_zero_grad_in_a_loss_function_is_refused_where_it_would_drop_a_batch(tmp_path):
    def loss(model, batch):
        model.zero_grad()
        return toy.loss(model, batch)

    with raises("gradients_changed", "zero_grad"):
        toy.train(tmp_path / "two", loss=loss, micro_batches=2)
    toy.train(tmp_path / "one", loss=loss, micro_batches=1, max_steps=2)


def clip_by_hand(path):
    for engine in "ddp", "elastic", "fsdp", "deepspeed":
        for uniform in False, True:
            folder = path / f"{engine}-{uniform}"
            with raises("gradients_changed", "clip_norm="), toy.open_run(folder, engine=engine) as run:
                model, _ = run.prepare(toy.Net(), toy.adamw)
                for step in run.steps(toy.loader(), uniform=uniform, micro_batches=2, max_steps=1):
                    for batch in step:
                        step.backward(toy.loss(model, batch))
                    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
                    step.update()


@pytest.mark.slow
def test_clipping_by_hand_is_refused_on_every_engine(tmp_path):
    assert on_ranks(1, clip_by_hand, tmp_path) == [None]


def test_clamping_a_gradients_data_is_refused(tmp_path):
    """A write through `.data` leaves the tensor's version counter as it was."""
    with raises("gradients_changed", "clip_norm="), toy.open_run(tmp_path) as run:
        model, _ = run.prepare(toy.Net(), toy.adamw)
        for step in run.steps(toy.loader(), max_steps=1):
            for batch in step:
                step.backward(toy.loss(model, batch))
            model.head.weight.grad.data.clamp_(-0.001, 0.001)
            step.update()


def late_requests(path):
    def after(run, step, model):
        step.log("late", step.number)
        if rank() == run.ranks - 1:
            {2: run.save, 3: run.preempt, 5: run.stop}.get(step.number, lambda: None)()

    toy.with_stops(loop, path, after, uniform=True, keep_last=9)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_requests_after_a_uniform_update_act_in_their_own_step(tmp_path, ranks):
    late_requests(tmp_path) if ranks == 1 else on_ranks(ranks, late_requests, tmp_path)
    view = rs.read(tmp_path)
    assert view.bundles == ["step-00000002-start-1", "step-00000003-start-1", "step-00000005-start-2"]
    assert view.history("train/late") == [(step, step) for step in range(1, 6)]


@pytest.mark.parametrize("order", [1, 2, 3, math.inf])
def test_clipping_covers_all_of_an_updates_optimizers_by_any_norm(tmp_path, order):
    with toy.open_run(tmp_path) as run:
        model = nn.Linear(1, 1)
        before = nn.utils.parameters_to_vector(model.parameters()).detach()
        run.fit(
            model,
            lambda model, x: 100 * model(x).mean(),
            optimizer=lambda model: [torch.optim.SGD([parameter], 1.0) for parameter in model.parameters()],
            train=rs.Loader(torch.full((2, 1), 2.0), batch_size=2),
            clip_norm=1.0,
            norm_type=order,
        )
    gradient = torch.tensor([200.0, 100.0])
    torch.testing.assert_close(
        before - nn.utils.parameters_to_vector(model.parameters()), gradient / gradient.norm(order)
    )


def test_values_that_are_written_in_place_are_read_as_they_were(tmp_path):
    tensor, array, weight, rows = torch.zeros(()), np.zeros(()), torch.zeros(()), np.zeros((2, 1))

    def loss(model, x):
        array[...] = tensor.copy_(x.mean()).item()
        rows[...] = x.numpy()
        metrics = {"tensor": tensor, "array": array, "weighted": rs.Mean(1 / x.mean(), weight.copy_(x.mean()))}
        return rs.Output(model(x).mean() if model.training else tensor, metrics=metrics, predictions=rows)

    with toy.open_run(tmp_path) as run:
        data = rs.Loader(torch.arange(8.0)[:, None], batch_size=2)
        evaluate = lambda predictions: {"predicted": np.mean(predictions)}  # noqa: E731
        run.fit(nn.Linear(1, 1), loss, train=data, valid=data, evaluate=evaluate, micro_batches=4)
    last = {tag: points[-1][1] for tag, points in rs.read(tmp_path).histories().items()}
    for tag in "train/tensor", "train/array", "valid/tensor", "valid/array", "valid/loss", "valid/predicted":
        assert last[tag] == 3.5, tag
    assert last["valid/weighted"] == pytest.approx(4 / 14)


def thawing(path, stop_at=None, lr=0.05, kind=torch.optim.AdamW, scheduler=None, **options):
    with toy.until_preempted(), toy.open_run(path, **options) as run:
        model, optimizer = run.prepare(toy.Net(), lambda model: kind(model.head.parameters(), lr), scheduler)
        for step in run.steps(toy.loader(), max_steps=8):
            if step.number == 3:
                optimizer.add_param_group({"params": model.second.parameters(), "lr": 0.001, "weight_decay": 0.5})
            for batch in step:
                step.backward(toy.loss(model, batch))
            step.update()
            if step.number == stop_at:
                run.preempt()


HALVING = {"scheduler": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5)}


@pytest.mark.parametrize("schedule", [{}, HALVING], ids=["constant", "halving"])
@pytest.mark.parametrize("change", [{}, {"lr": 0.04}, {"kind": torch.optim.SGD}], ids=["none", "lr", "class"])
def test_a_group_added_in_mid_run_keeps_its_own_values(tmp_path, schedule, change):
    thawing(tmp_path / "unbroken", **schedule)
    thawing(tmp_path / "changed", 5, **schedule)
    thawing(tmp_path / "changed", may_change=["optimizer"], **schedule, **change)
    unbroken, changed = rs.read(tmp_path / "unbroken"), rs.read(tmp_path / "changed")
    assert changed.history("train/lr/1") == unbroken.history("train/lr/1")
    assert changed.state()["run"]["schedules"]["optimizer"]["groups"][1]["weight_decay"] == 0.5
    assert changed.history("train/lr")[-1][1] == pytest.approx(
        unbroken.history("train/lr")[-1][1] * change.get("lr", 0.05) / 0.05
    )
    assert (changed.digest() == unbroken.digest()) == (not change)


def poisoned_from(first):
    def loss(model, batch):
        is_poisoned = model.training and steps[-1] >= first
        return toy.loss(model, batch).loss * (math.nan if is_poisoned else 1)

    steps = []
    return {"loss": loss, "before": lambda run: steps.append(run.progress.step + 1)}


@pytest.mark.parametrize(("steps", "first"), [(12, 8), (2, 1)])
def test_a_run_that_ends_while_skipping_has_diverged_at_every_launch(tmp_path, steps, first):
    for _ in range(2):
        with raises(rs.Diverged, steps - first + 1):
            toy.train(tmp_path, max_steps=steps, **poisoned_from(first))
        assert (rs.read(tmp_path).status, rs.read(tmp_path).info()["step"]) == ("failed", steps)


def test_a_few_skips_at_the_end_are_said(tmp_path, capsys):
    toy.train(tmp_path, max_steps=12, **poisoned_from(11))
    assert rs.read(tmp_path).cause == "it reached max_steps=12, but its last 2 steps were skipped"
    assert "last 2 steps were skipped" in capsys.readouterr().err


@pytest.mark.slow
def test_a_pruned_optuna_trial_is_not_a_failure(tmp_path):
    import optuna

    def objective(trial):
        def report(scores):
            trial.report(scores["valid/loss"], step=1)
            if trial.should_prune():
                raise optuna.TrialPruned

        toy.train(tmp_path, after_validation=report)

    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=0))
    study.optimize(objective, n_trials=1)
    assert study.trials[0].state == optuna.trial.TrialState.PRUNED
    assert rs.read(tmp_path).status == "pruned" and rs.read(tmp_path).weights()
