"""Collecting the terms of a step's or a validation's metrics."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from resumable.distributed.metric_reduction import Key
from resumable.errors import ResumableError
from resumable.training.loss_output import Mean, Sum, scalar

_RESERVED = ("loss", "lr", "grad_norm", "loss_scale", "nonfinite")


def snapshot(what: str, value: Any) -> Any:
    """A number as it is now, as its tensor may be written to again. On an accelerator this does not wait for it."""
    if isinstance(value, torch.Tensor) and not value.is_cpu:
        return value.detach().clone()
    return value if value is None or type(value) in (int, float) else scalar(what, value)


class Tally:
    """The terms of each metric. They are read and added late, which spares the accelerator a wait for each batch."""

    def __init__(self) -> None:
        self._entries: list[tuple[str, Any, Any, int]] = []

    def add(self, name: str, value: Any, weight: Any, samples: int) -> None:
        """`weight` None makes it a sum. `samples` are counted as left out if the value is not finite."""
        self._entries.append((name, snapshot(name, value), snapshot(f"The weight of {name}", weight), samples))

    def add_metrics(self, prefix: str, metrics: Mapping[str, Any], weight: float, samples: int) -> None:
        for name, metric in metrics.items():
            if name in _RESERVED:
                raise ResumableError(
                    f"The metric name {name!r} is taken: the run records {prefix}/{name} itself.",
                    kind="reserved_metric",
                )
            if isinstance(metric, Mean | Sum):
                self.add(f"{prefix}/{name}", metric.value, metric.weight if isinstance(metric, Mean) else None, samples)
            else:
                self.add(f"{prefix}/{name}", metric, weight, samples)

    def drain(self) -> dict[Key, list[float]]:
        terms: dict[Key, list[float]] = defaultdict(list)
        for name, raw_value, raw_weight, samples in self._entries:
            value = scalar(name, raw_value)
            weight = 1.0 if raw_weight is None else scalar(f"The weight of {name}", raw_weight)
            counts = weight != 0 and math.isfinite(value * weight)
            terms[name, "sum"].append(value * weight if counts else 0.0)
            if raw_weight is not None:
                terms[name, "weight"].append(weight if counts else 0.0)
            if weight != 0 and not counts:
                terms[name, "nonfinite"].append(samples)
        self._entries.clear()
        return terms
