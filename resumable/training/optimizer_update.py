"""The decision in an update: whether to skip the step, and how to scale each gradient. It touches no tensor."""

import enum
import math
from collections.abc import Mapping
from typing import NamedTuple

from resumable.errors import ResumableError


class SkipCause(enum.Enum):
    """Why a step changes nothing. The ledger stores these words."""

    LOSS = "the loss is not finite"
    GRADIENT = "the gradient is not finite"
    SPIKE = "the loss or the gradient's norm is a spike"
    NO_UPDATE = "step.update() was not called"


class Clip(NamedTuple):
    """A limit to the norm of an update's gradient.

    Args:
        limit: The largest norm.
        order: Which norm: from 1 up to math.inf.
    """

    limit: float
    order: float = 2


class StepNumbers(NamedTuple):
    """What all ranks know once the gradients are summed, by each optimizer's name.

    Args:
        weights: The samples, tokens or frames behind each optimizer's losses.
        summed_norms: The 2-norm of the sum of weight x gradient.
        has_nonfinite_loss: Whether any of these optimizers' losses was NaN or infinite.
    """

    weights: Mapping[str, float]
    summed_norms: Mapping[str, float]
    has_nonfinite_loss: bool = False


class UpdateDecision(NamedTuple):
    """What to do with the summed gradients, by each optimizer's name.

    Args:
        factors: What turns the sum into the clipped mean. An optimizer that is left out takes no step.
        norms: The 2-norm of the mean gradient, before clipping.
        skip: Why the whole step is skipped, if it is.
    """

    factors: dict[str, float]
    norms: dict[str, float]
    skip: SkipCause | None = None


def decide_update(numbers: StepNumbers, clip: Clip | None) -> UpdateDecision:
    """Check, average and clip.

    Args:
        numbers: The step's sums over all ranks.
        clip: The limit to the gradient's norm. One other than the 2-norm needs the tensors, and is left to the engine.
    """
    if numbers.has_nonfinite_loss:
        return UpdateDecision({}, {}, SkipCause.LOSS)
    if not all(map(math.isfinite, numbers.summed_norms.values())):
        return UpdateDecision({}, {}, SkipCause.GRADIENT)
    norms = {name: numbers.summed_norms[name] / weight for name, weight in numbers.weights.items() if weight}
    shrink = 1.0
    if clip and clip.order == 2:
        shrink = min(1.0, clip.limit / (math.hypot(*norms.values()) + 1e-6))  # As in torch's clip_grad_norm_.
    return UpdateDecision({name: shrink / numbers.weights[name] for name in norms}, norms)


def check_clipping(clip_norm: float | None, norm_type: float) -> None:
    """Refuse a `clip_norm` or a `norm_type` that makes no sense."""
    if not norm_type >= 1:
        raise ResumableError(f"norm_type must be from 1 up to math.inf, but got {norm_type}.", kind="bad_norm_type")
    if clip_norm is not None and not clip_norm > 0:
        raise ResumableError(
            f"clip_norm must be above 0, but got {clip_norm}. To turn clipping off, pass None.", kind="bad_clip_norm"
        )
