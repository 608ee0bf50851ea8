"""Collecting the terms of a step's or a validation's metrics on one rank."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from resumable.distributed.metric_reduction import Key
from resumable.errors import ResumableError
from resumable.training.loss_output import Mean, Sum, scalar

_RESERVED = ("loss", "lr", "grad_norm", "loss_scale", "nonfinite")


class _Term(NamedTuple):
    name: str
    value: Any
    weight: Any
    samples: int


class Tally:
    """The terms of each metric. They are read and added late, which spares the accelerator a wait for each batch."""

    def __init__(self) -> None:
        self._terms: list[_Term] = []

    def add(self, name: str, value: Any, weight: Any, samples: int) -> None:
        """Add one term.

        Args:
            name: The metric's tag.
            value: One number, which may be a tensor.
            weight: Its weight in the mean. None makes the metric a sum.
            samples: How many to count as left out if the value is not finite.
        """
        self._terms.append(_Term(name, snapshot(name, value), snapshot(f"The weight of {name}", weight), samples))

    def add_metrics(self, prefix: str, metrics: Mapping[str, Any], weight: float, samples: int) -> None:
        """Add a batch's metrics.

        Args:
            prefix: What their tags begin with, such as "train".
            metrics: By name, numbers or an `rs.Mean` or `rs.Sum`.
            weight: For the plain numbers.
            samples: In the batch.
        """
        for name, metric in metrics.items():
            tag = f"{prefix}/{name}"
            if name in _RESERVED:
                raise ResumableError(
                    f"The metric name {name!r} is taken, as the run records {tag} itself. Choose another name.",
                    kind="reserved_metric",
                )
            if isinstance(metric, Mean):
                self.add(tag, metric.value, metric.weight, samples)
            elif isinstance(metric, Sum):
                self.add(tag, metric.value, None, samples)
            else:
                self.add(tag, metric, weight, samples)

    def drain(self) -> dict[Key, list[float]]:
        """Take out all terms so far, as the numbers to add up over the ranks."""
        sums: dict[Key, list[float]] = defaultdict(list)
        for name, raw_value, raw_weight, samples in self._terms:
            value = scalar(name, raw_value)
            weight = 1.0 if raw_weight is None else scalar(f"The weight of {name}", raw_weight)
            counts = weight != 0 and math.isfinite(value * weight)
            sums[name, "sum"].append(value * weight if counts else 0.0)
            if raw_weight is not None:
                sums[name, "weight"].append(weight if counts else 0.0)
            if weight != 0 and not counts:
                sums[name, "nonfinite"].append(samples)
        self._terms.clear()
        return sums


def snapshot(what: str, value: Any) -> Any:
    """Keep a number as it is now, since its tensor may be written to again. This does not wait for an accelerator.

    Args:
        what: Names it in an error.
        value: The number, or None.
    """
    if value is None or type(value) in (int, float):
        return value
    if isinstance(value, torch.Tensor) and not value.is_cpu:
        return value.detach().clone()
    return scalar(what, value)
