"""What a loss function returns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import nn

from resumable.errors import ResumableError
from resumable.training.loss_rules import LossRules

Number = torch.Tensor | float


@dataclass(frozen=True)
class Mean:
    """A metric that is a mean over something other than the loss's weight."""

    value: Number
    weight: Number


@dataclass(frozen=True)
class Sum:
    """As a metric, a total to add up. As a loss, the sum over `weight` items in place of their mean."""

    value: Number


@dataclass(frozen=True)
class Output:
    """A batch's mean loss, and the weight behind it: samples (the default), tokens or frames.

    `metrics` are means of the same weight, unless given as `Mean` or `Sum`. `predictions` has one entry for each
    sample, and reaches the `evaluate` function of a validation.
    """

    loss: torch.Tensor | Sum
    weight: Number | None = None
    _: KW_ONLY
    metrics: Mapping[str, Number | Mean | Sum] = field(default_factory=dict)
    predictions: Sequence[Any] | torch.Tensor | None = None


_BARE = Output(Sum(0))  # No metrics, and no predictions.


def understand(
    result: Any, batch: Any, samples: int, rules: LossRules, model: nn.Module | None = None
) -> tuple[torch.Tensor, float, Output]:
    """The mean loss, its weight and the rest, from anything that a loss function may return.

    Args:
        result: What the loss function returned.
        batch: What it was given.
        samples: The number of samples in the batch, which is the default weight.
        rules: The run's rules for the loss of a Hugging Face output.
        model: The model behind the result, where it is known.
    """
    if type(result) is torch.Tensor and not result.ndim:
        return result, samples, _BARE
    if isinstance(result, Output):
        output = result
    elif isinstance(result, torch.Tensor | Sum):
        output = Output(result)
    elif isinstance(getattr(result, "loss", None), torch.Tensor):
        reduction = rules.reduction(result, batch, model)
        output = Output(Sum(result.loss) if reduction.is_sum else result.loss, reduction.weight)
    elif isinstance(result, Mapping) and isinstance(result.get("loss"), torch.Tensor):
        output = Output(result["loss"], result.get("weight"), metrics=_numbers_in(result))
    elif isinstance(result, tuple) and len(result) == 3 and isinstance(result[1], Mapping):
        output = Output(result[0], result[2], metrics=_numbers_in(result[1]))
    else:
        raise ResumableError(
            f"The loss function returned a {type(result).__name__}. Return a loss tensor, "
            "rs.Output(loss, weight=..., metrics=...), (loss, stats, weight), or something that has a loss by name.",
            kind="bad_loss_result",
        )
    weight = samples if output.weight is None else scalar("The weight", output.weight)
    if not 0 <= weight < math.inf:
        raise ResumableError(
            f"The weight is {weight}. It counts samples, tokens or frames: it is finite and from 0.", kind="bad_weight"
        )
    loss = output.loss.value if isinstance(output.loss, Sum) else output.loss
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"has shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else f"is a {type(loss).__name__}"
        raise ResumableError(
            f"The loss {found}. It must be a tensor of one number: the mean, or rs.Sum(total).", kind="loss_not_scalar"
        )
    return loss / (weight or 1) if isinstance(output.loss, Sum) else loss, weight, output


def scalar(what: str, value: Any) -> float:
    try:
        return float(value.item() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)
        raise ResumableError(f"{what} must be one number, not {found}.", kind="not_one_number") from None


def _numbers_in(stats: Mapping[str, Any]) -> dict[str, Any]:
    def is_number(value: Any) -> bool:
        return value.numel() == 1 if isinstance(value, torch.Tensor) else isinstance(value, int | float | Mean | Sum)

    return {name: value for name, value in stats.items() if name not in ("loss", "weight") and is_number(value)}
