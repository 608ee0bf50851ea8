"""Scores, the best bundles, and early stopping."""

import math

import pytest
import torch
from torch import nn

import resumable as rs
from samplers import StatefulDistributedSampler
from tests.support import toy
from tests.support.cases import cross, on_devices
from tests.support.devices import DEVICE
from tests.support.errors import all_fail, raises
from tests.support.ranks import on_ranks


def indices_as_scores(path, equal_shares=False):
    """Sample i has the loss i, so every score can be worked out by hand."""

    def loss(model, ids):
        mean = ids.double().mean() + 0 * model.weight.sum()
        odd = ids[ids % 2 == 1].double()
        metrics = {"count": rs.Sum(len(ids)), "odd": rs.Mean(odd.mean(), len(odd))}
        return rs.Output(mean, metrics=metrics, predictions=ids)

    def evaluate(predictions):
        return {"in_order": [int(index) for index in predictions] == list(range(len(predictions)))}

    tail_dropped = rs.Loader(torch.arange(11), StatefulDistributedSampler(range(11), 2, drop_last=True))
    sets = {"near": tail_dropped, "tiny": rs.Loader(torch.arange(2), batch_size=4)}
    with toy.open_run(path) as run:
        train = rs.Loader(torch.arange(6), batch_size=2)
        run.fit(nn.Linear(1, 1), loss, train=train, valid=sets, evaluate=evaluate, equal_shares=equal_shares)
        return run.scores


BY_HAND = {"near/loss": 5, "near/count": 11, "near/odd": 5, "near/in_order": 1, "near/nonfinite": 0}
BY_HAND |= {"tiny/loss": 0.5, "tiny/count": 2, "tiny/odd": 1, "tiny/in_order": 1, "tiny/nonfinite": 0}


@pytest.mark.device
def test_each_sample_counts_once(tmp_path):
    assert indices_as_scores(tmp_path) == BY_HAND


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "equal_shares"),
    on_devices(cross([2, 3], [False, True], always=[(3, False), (2, True), (3, True)]), (2, False), (2, True)),
)
def test_each_sample_counts_once_on_any_number_of_ranks(tmp_path, ranks, equal_shares):
    assert on_ranks(ranks, indices_as_scores, tmp_path, equal_shares) == [BY_HAND] * ranks


def scripted(path, scores, **options):
    """Validation after step n scores `scores[n - 1]`: a number, or one for each of two samples."""
    now = []

    def loss(model, batch):
        if model.training:
            return toy.loss(model, batch)
        score = scores[now[-1]]
        return torch.tensor(score[batch] if isinstance(score, tuple) else score, dtype=torch.float64, device=DEVICE)

    options = {"valid": rs.Loader(range(2), batch_size=1), "validate_every": 1, "max_steps": len(scores), **options}
    toy.train(path, loss=loss, before=lambda run: now.append(run.progress.step), **options)


@pytest.mark.parametrize("stop_at", on_devices([None, "every step"], "every step"))
@pytest.mark.parametrize(
    ("early_stop", "options", "last", "best"),
    [
        (rs.EarlyStop(2), {}, 7, 5),
        (rs.EarlyStop(3, min_delta=0.5), {}, 5, 5),
        (rs.EarlyStop(2), {"mode": "max"}, 3, 1),
        (rs.EarlyStop(3, unit="steps"), {"validate_every": 2}, 8, 4),
    ],
)
def test_early_stopping(tmp_path, early_stop, options, last, best, stop_at):
    scores = [9, 5, 5, 4.9, 4.8, 6, 6, 6, 6, 1]
    toy.with_stops(scripted, tmp_path, scores, early_stop=early_stop, stop_at=stop_at, **options)
    view = rs.read(tmp_path)
    assert (view.status, view.progress.step, view.progress.best_step) == ("early_stopped", last, best)
    assert view.progress.best_score == scores[best - 1]
    before = toy.outcome(tmp_path), len(view.starts)
    scripted(tmp_path, scores, early_stop=early_stop, **options)
    assert (toy.outcome(tmp_path), len(view.starts)) == before


def test_more_patience_continues_a_run_that_stopped_early(tmp_path):
    scores = [3, 4, 4, 1, 2, 2, 2, 2]
    for name, patience in ("extended", 2), ("extended", 3), ("unbroken", 3):
        scripted(tmp_path / name, scores, early_stop=rs.EarlyStop(patience))
    assert rs.read(tmp_path / "extended").progress.step == 7
    assert toy.outcome(tmp_path / "extended") == toy.outcome(tmp_path / "unbroken")


@pytest.mark.parametrize("stop_at", on_devices([None, "every step"], "every step"))
def test_the_kept_bundles_are_the_true_best_and_last(tmp_path, stop_at):
    toy.with_stops(scripted, tmp_path, [5, 2, 7, 1, 8, 3, 9, 4, 6, 9], keep_best=3, keep_last=1, stop_at=stop_at)
    assert [int(path.name.split("-")[1]) for path in sorted(tmp_path.glob("bundles/*"))] == [2, 4, 6, 10]
    assert rs.read(tmp_path).state("best")["run"]["progress"]["step"] == 4


@pytest.mark.device
def test_a_broken_model_cannot_be_the_best(tmp_path):
    scripted(tmp_path, [3, (0.1, math.nan), -math.inf, math.nan, 4])
    view = rs.read(tmp_path)
    assert (view.progress.best_step, view.state("best")["run"]["progress"]["step"]) == (1, 1)
    assert view.history("valid/nonfinite") == [(1, 0), (2, 1), (3, 2), (4, 2), (5, 0)]
    assert view.history("valid/loss")[1] == (2, 0.1)


@pytest.mark.device
def test_a_validation_that_is_cut_short_is_done_again_in_full(tmp_path):
    calls = iter(range(100))

    def loss(model, batch):
        if not model.training and next(calls) == 6:
            raise KeyboardInterrupt
        return toy.loss(model, batch)

    with pytest.raises(KeyboardInterrupt):
        toy.train(tmp_path / "cut", loss=loss, save_every=1)
    assert rs.read(tmp_path / "cut").status == "interrupted"
    for name in "cut", "unbroken":
        toy.train(tmp_path / name)
    assert toy.outcome(tmp_path / "cut") == toy.outcome(tmp_path / "unbroken")
    assert rs.read(tmp_path / "cut").history("valid/ids") == [(step, 2**11 - 1) for step in (6, 12, 18)]


@pytest.mark.device
def test_a_finished_run_is_scored_and_can_be_extended_as_if_it_had_never_ended(tmp_path):
    toy.train(tmp_path / "extended", max_steps=8)
    view = rs.read(tmp_path / "extended")
    assert [step for step, _ in view.history("valid/loss")] == [6, 8]
    assert toy.same_bits(view.weights("best"), view.weights(view.progress.best_step))
    for name in "extended", "unbroken":
        toy.train(tmp_path / name)
    assert toy.outcome(tmp_path / "extended") == toy.outcome(tmp_path / "unbroken")


def test_a_misspelt_monitor_is_named_and_loses_nothing(tmp_path):
    with raises("unknown_score", "valid/accuracy", "valid/loss", "valid/acc"):
        toy.train(tmp_path, monitor="valid/accuracy", mode="max")
    toy.train(tmp_path, monitor="valid/acc", mode="max")
    view = rs.read(tmp_path)
    assert view.starts[-1]["progress"]["step"] == 6
    assert view.progress.best_score == max(score for _, score in view.history("valid/acc")[1:])


def stop_at_a_target(path, stop_at=None):
    runs = []

    def evaluate(predictions):
        if runs[-1].progress.step == 6:
            runs[-1].stop()
        return {}

    toy.train(path, evaluate=evaluate, before=runs.append, stop_at=stop_at)


@pytest.mark.device
def test_evaluate_can_stop_the_run(tmp_path):
    toy.with_stops(stop_at_a_target, tmp_path, "every step")
    assert (rs.read(tmp_path).status, rs.read(tmp_path).progress.step) == ("early_stopped", 6)


def with_a_mistake(path, where=None):
    def loss(model, batch):
        if where == "loss" and not model.training and 4 in batch["ids"]:
            raise KeyError("a mistake")
        return toy.loss(model, batch)

    toy.train(path, loss=loss, evaluate=lambda predictions: {}["a mistake"] if where == "evaluate" else {})


@pytest.mark.slow
@pytest.mark.parametrize("where", on_devices(["loss", "evaluate"], "loss"))
@pytest.mark.parametrize("ranks", [1, 2])
def test_an_error_in_a_validation_loses_no_step(tmp_path, ranks, where):
    all_fail(ranks, [Exception, "a mistake"], with_a_mistake, tmp_path / "mended", where)
    for name in "mended", "unbroken":
        on_ranks(ranks, with_a_mistake, tmp_path / name)
    assert rs.read(tmp_path / "mended").starts[-1]["progress"]["step"] == 6
    assert toy.outcome(tmp_path / "mended") == toy.outcome(tmp_path / "unbroken")


def best_as_read_at_once(path, test=False):
    with toy.open_run(path) as run:
        model = run.fit(toy.Net(), toy.loss, train=toy.loader(), valid=toy.loader(), max_steps=7, validate_every=5)
        if test:
            run.validate(model, toy.loss, {"test": toy.loader()})
        return rs.read(path).state("best")["run"]["progress"]["step"], run.progress.best_step


def test_a_closing_score_can_be_read_at_once_even_from_an_object_store(tmp_path):
    assert best_as_read_at_once(f"memory://{tmp_path.name}") == (7, 7)


@pytest.mark.device
def test_a_finished_run_can_be_scored_later(tmp_path):
    for test in False, True, True:
        best_as_read_at_once(tmp_path, test)
    view = rs.read(tmp_path)
    assert [[step for step, _ in view.history(f"{name}/loss")] for name in ("valid", "test")] == [[5, 7], [7]]
    assert (view.status, len(view.starts)) == ("completed", 2)


def test_another_validation_set_starts_the_best_score_afresh(tmp_path):
    scripted(tmp_path, [1, 2])
    scripted(tmp_path, [1, 2, 9, 8], valid=rs.Loader(range(3), batch_size=1), run={"may_change": ["valid"]})
    assert rs.read(tmp_path).progress.best_step == 4


def test_a_plateau_scheduler_agrees_with_the_run_and_keeps_its_cuts(tmp_path):
    plateau = {
        "scheduler": lambda optimizer: torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    }
    with raises("plateau_mode", "min", "max"):
        scripted(tmp_path, [1], mode="max", **plateau)
    scripted(tmp_path, [1, 2], **plateau)
    for scores in [1, 2, 2], [1, 2, 2, 2]:
        scripted(tmp_path, scores, optimizer=lambda model: toy.adamw(model, 1.0), run={"may_change": ["lr"]}, **plateau)
    assert [rate for _, rate in rs.read(tmp_path).history("train/lr")] == [0.02, 0.02, 0.5, 0.25]


@pytest.mark.device
def test_one_loader_can_train_and_validate(tmp_path):
    shared = toy.loader(num_workers=1, persistent_workers=True)
    weights = toy.train(tmp_path / "shared", train=shared, valid=shared, validate_every=4, epochs=1)
    assert toy.same_bits(weights, toy.train(tmp_path / "apart", epochs=1))
