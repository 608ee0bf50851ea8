"""What a loss function may return, and how each form becomes a mean loss and its weight."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import nn

from resumable.devices.numbers import Number, as_number, or_one
from resumable.errors import ResumableError
from resumable.training.loss_rules import LossRules


@dataclass(frozen=True)
class Mean:
    """A metric that is a mean over something other than what the loss is a mean over.

    The run records the weighted mean over all batches and ranks.

    Args:
        value: The metric's mean in this batch, as one number.
        weight: How many items that is the mean of. With 0, the batch does not count.

    Example:
        A loss for each token, beside an accuracy for each sentence:

        >>> token_losses = torch.rand(30)
        >>> is_correct = torch.tensor([1.0, 0.0, 1.0, 1.0])
        >>> accuracy = rs.Mean(is_correct.mean(), weight=len(is_correct))
        >>> output = rs.Output(token_losses.mean(), weight=30, metrics={"sentence_accuracy": accuracy})
    """

    value: Number
    weight: Number


@dataclass(frozen=True)
class Sum:
    """Marks a loss or a metric as a total, where a mean is otherwise assumed.

    As a metric, it is added up over all batches and ranks. As a loss, it is the sum over the output's `weight` items,
    and the run divides by that weight.

    Args:
        value: The total in this batch, as one number. For a loss, it must be a tensor.

    Example:
        >>> token_losses = torch.rand(30)
        >>> output = rs.Output(rs.Sum(token_losses.sum()), weight=30, metrics={"tokens": rs.Sum(30)})
    """

    value: Number


@dataclass(frozen=True)
class Output:
    """A batch's loss, together with its weight and its metrics.

    Return it from a loss function, or pass it to `step.backward`. A step's gradient is the weighted mean of its
    batches' gradients. With the right weight, it therefore does not depend on how the step is split into batches.

    Args:
        loss: The batch's mean loss, as a tensor of one number; or `rs.Sum(total)`.
        weight: How many items the loss is the mean or the sum of, such as tokens or frames. None is the number of
            samples in the batch.
        metrics: Numbers to record, by name. Each is a mean with the loss's weight, unless it is an `rs.Mean` or an
            `rs.Sum`.
        predictions: One entry for each sample, for the `evaluate` function of a validation.

    Example:
        >>> def loss(model, batch):
        ...     errors = model(batch) - batch.sum(dim=1, keepdim=True)
        ...     metrics = {"absolute_error": errors.abs().mean(), "values": rs.Sum(batch.numel())}
        ...     return rs.Output(errors.square().mean(), weight=len(errors), metrics=metrics)
        >>> with rs.Run("runs/output", seed=1, verbose=False) as run:
        ...     model, optimizer = run.prepare(nn.Linear(4, 1), lambda model: torch.optim.SGD(model.parameters(), 0.1))
        ...     for step in run.steps(rs.Loader(torch.rand(8, 4), batch_size=8)):
        ...         for batch in step:
        ...             step.backward(loss(model, batch))
        ...         _ = step.update()
        >>> rs.read("runs/output").history("train/values")
        [(1, 32.0)]
    """

    loss: torch.Tensor | Sum
    weight: Number | None = None
    _: KW_ONLY
    metrics: Mapping[str, Number | Mean | Sum] = field(default_factory=dict)
    predictions: Sequence[Any] | torch.Tensor | None = None


_NO_EXTRAS = Output(Sum(0))  # No metrics, and no predictions.


def normalize_loss(
    result: Any, batch: Any, samples: int, rules: LossRules, model: nn.Module | None = None
) -> tuple[torch.Tensor, Number, Output]:
    """Bring anything that a loss function may return into one form.

    Args:
        result: What the loss function returned.
        batch: What it was given.
        samples: The number of samples in the batch, which is the default weight.
        rules: The run's rules for the loss of a Hugging Face output.
        model: The model behind the result, where it is known.

    Returns:
        The mean loss, its weight, and an `Output` from which to take only the metrics and predictions. A weight on
        the accelerator stays there, and the caller must give it to `check_weight` once it has been read.

    Raises:
        ResumableError: The result has no loss, the loss is not one number, or the weight is not a count.
    """
    if type(result) is torch.Tensor and not result.ndim:  # The most common case is kept fast.
        return result, samples, _NO_EXTRAS
    output = result if isinstance(result, Output) else _as_output(result, batch, rules, model)

    weight: Number = samples
    if isinstance(output.weight, torch.Tensor):
        weight = as_number(one_element("The weight", output.weight))
    elif output.weight is not None:
        weight = scalar("The weight", output.weight)
    if not isinstance(weight, torch.Tensor):
        check_weight(weight)

    loss = output.loss.value if isinstance(output.loss, Sum) else output.loss
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"has shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else f"is a {type(loss).__name__}"
        raise ResumableError(
            f"The loss {found}. It must be a tensor of one number: the mean, or rs.Sum(total).", kind="loss_not_scalar"
        )
    if isinstance(output.loss, Sum):
        count = or_one(weight)  # A batch with no items counts for nothing, but must not give NaN.
        if isinstance(count, torch.Tensor):
            count = count.to(loss.device, torch.promote_types(loss.dtype, torch.float32))
        loss = loss / count
    return loss, weight, output


def require_loss_is_optional(needs_lockstep: bool, ranks: int) -> None:
    """Refuse a loss of None on an engine that `needs_lockstep` among several `ranks`, which would wait for ever."""
    if needs_lockstep and ranks > 1:
        raise ResumableError(
            "The loss function returned None, but on a sharded engine every rank must run the model on every batch. "
            "Run it on a stand-in, and return rs.Output(loss, weight=0).",
            kind="loss_is_none",
        )


def check_weight(weight: float) -> None:
    """Raise a ResumableError unless a loss's `weight` is a count."""
    if not 0 <= weight < math.inf:
        raise ResumableError(
            f"The weight is {weight}, but it must be finite and 0 or greater. Pass the number of samples, tokens or "
            "frames that the loss is the mean of.",
            kind="bad_weight",
        )


def one_element(what: str, tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor` if it holds one real number, which shows without waiting for it. The error calls it `what`."""
    if tensor.numel() != 1 or tensor.is_complex():
        raise _not_one_number(what, f"a tensor of shape {tuple(tensor.shape)} and type {tensor.dtype}")
    return tensor


def scalar(what: str, value: Any) -> float:
    """One number as a Python float. For a tensor on an accelerator, this waits for it.

    Args:
        what: What to call the value in the error, such as "The weight".
        value: A number, or a tensor that holds one.

    Raises:
        ResumableError: The value is not one number.
    """
    if isinstance(value, torch.Tensor):
        return float(one_element(what, value).item())
    try:
        return float(value)
    except (TypeError, ValueError):
        raise _not_one_number(what, repr(value)) from None


def _not_one_number(what: str, found: str) -> ResumableError:
    return ResumableError(
        f"{what} must be one number, not {found}. Reduce several numbers to one, as with .mean() or .sum().",
        kind="not_one_number",
    )


def _as_output(result: Any, batch: Any, rules: LossRules, model: nn.Module | None) -> Output:
    if isinstance(result, torch.Tensor | Sum):
        return Output(result)
    if isinstance(getattr(result, "loss", None), torch.Tensor):  # As from a Hugging Face model.
        reduction = rules.reduction(result, batch, model)
        loss = Sum(result.loss) if reduction.is_sum else result.loss
        return Output(loss, reduction.weight)
    if isinstance(result, Mapping) and isinstance(result.get("loss"), torch.Tensor):
        return Output(result["loss"], result.get("weight"), metrics=_metrics_in(result))
    if isinstance(result, tuple) and len(result) == 3 and isinstance(result[1], Mapping):
        loss, stats, weight = result
        return Output(loss, weight, metrics=_metrics_in(stats))
    raise ResumableError(
        f"The loss function returned a {type(result).__name__}. Return a loss tensor, "
        'rs.Output(loss, weight=..., metrics=...), a tuple (loss, stats, weight), a dict with a "loss", '
        "or an object with a .loss.",
        kind="bad_loss_result",
    )


def _metrics_in(stats: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that are single numbers. Models also return logits and the like, which are passed over."""
    return {name: value for name, value in stats.items() if name not in ("loss", "weight") and _is_metric(value)}


def _is_metric(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    return isinstance(value, int | float | Mean | Sum)
