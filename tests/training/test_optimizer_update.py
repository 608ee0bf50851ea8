"""The decision in an update, which needs no tensor."""

import math
import random

import pytest
import torch

from resumable.training.optimizer_update import Clip, SkipCause, StepNumbers, decide_update


def test_without_clipping_the_sum_becomes_the_mean():
    decision = decide_update(StepNumbers({"optimizer": 4}, {"optimizer": 10}), clip=None)
    assert decision == ({"optimizer": 0.25}, {"optimizer": 2.5}, None)


def test_a_gradient_within_the_limit_is_only_averaged():
    assert decide_update(StepNumbers({"a": 4}, {"a": 10}), Clip(3)).factors == {"a": 0.25}


def test_an_optimizer_with_nothing_to_learn_from_takes_no_step():
    decision = decide_update(StepNumbers({"a": 2, "b": 0}, {"a": 1, "b": 0}), Clip(1))
    assert list(decision.factors) == ["a"]
    assert decision.skip is None


@pytest.mark.parametrize("norm", [math.nan, math.inf])
def test_one_gradient_that_is_not_finite_skips_every_optimizer(norm):
    assert decide_update(StepNumbers({"a": 1, "b": 1}, {"a": 1, "b": norm}), None) == ({}, {}, SkipCause.GRADIENT)


def test_a_loss_that_is_not_finite_is_named_before_its_gradient():
    numbers = StepNumbers({"a": 1}, {"a": math.nan}, has_nonfinite_loss=True)
    assert decide_update(numbers, None) == ({}, {}, SkipCause.LOSS)


def test_other_norms_are_left_to_the_engine():
    assert decide_update(StepNumbers({"a": 2}, {"a": 100}), Clip(1, order=math.inf)).factors == {"a": 0.5}


@pytest.mark.parametrize("seed", range(20))
def test_several_optimizers_are_clipped_together_as_torch_clips_them(seed):
    draw = random.Random(seed)
    sums = {name: draw.uniform(0, 30) for name in "abc"}
    weights = {name: draw.randint(1, 9) for name in sums}
    limit = draw.uniform(0.1, 10)
    parameters = {name: torch.zeros((), dtype=torch.float64, requires_grad=True) for name in sums}
    for name, parameter in parameters.items():
        parameter.grad = torch.tensor(sums[name] / weights[name], dtype=torch.float64)
    torch.nn.utils.clip_grad_norm_(parameters.values(), limit)

    factors = decide_update(StepNumbers(weights, sums), Clip(limit)).factors
    for name, parameter in parameters.items():
        assert sums[name] * factors[name] == pytest.approx(parameter.grad.item(), rel=1e-12)
