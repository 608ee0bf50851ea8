"""Collecting the terms of a step's or a validation's metrics on one rank."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from resumable.devices.numbers import Number
from resumable.devices.readout import Reading, Readout
from resumable.distributed.metric_reduction import Key
from resumable.errors import ResumableError
from resumable.training.loss_output import Mean, Sum, check_weight, one_element, scalar

_RESERVED = ("loss", "lr", "grad_norm", "loss_scale", "nonfinite")


# A number as it was when it was given, which may still be on its way from the accelerator.
Noted = float | Reading


class _Term(NamedTuple):
    name: str
    value: Noted
    weight: Noted | None
    samples: int


class Tally:
    """The terms of each metric. They are read and added late, which spares the accelerator a wait for each batch.

    Args:
        readout: Brings them to the host.
    """

    def __init__(self, readout: Readout) -> None:
        self._readout = readout
        self._terms: list[_Term] = []
        self._unchecked_weights: list[Reading] = []
        self._sums: dict[Key, list[float]] = defaultdict(list)

    def note(self, what: str, value: Any) -> Noted:
        """Keep one number as it is now, since its tensor may be written to again. An error calls the `value` `what`."""
        if type(value) in (int, float, Reading):
            return value
        if isinstance(value, torch.Tensor):
            return self._readout.number(one_element(what, value))
        return scalar(what, value)

    def note_weight(self, weight: Number) -> Noted:
        """Like `note`, for a loss's `weight`. One on the accelerator is checked when it arrives."""
        noted = self._readout.number(weight)
        if isinstance(noted, Reading):
            self._unchecked_weights.append(noted)
        return noted

    def add(self, name: str, value: Any, weight: Any, samples: int) -> None:
        """Add one term.

        Args:
            name: The metric's tag.
            value: One number, which may be a tensor.
            weight: Its weight in the mean. None makes the metric a sum.
            samples: How many to count as left out if the value is not finite.
        """
        noted_weight = None if weight is None else self.note(f"The weight of {name}", weight)
        self._terms.append(_Term(name, self.note(name, value), noted_weight, samples))

    def add_metrics(self, prefix: str, metrics: Mapping[str, Any], weight: Noted, samples: int) -> None:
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

    def read(self) -> None:
        """Wait for the terms so far, which frees the memory that they travel in."""
        for reading in self._unchecked_weights:
            check_weight(float(reading))
        self._unchecked_weights.clear()
        sums = self._sums
        for name, noted_value, noted_weight, samples in self._terms:
            value = float(noted_value)
            weight = 1.0 if noted_weight is None else float(noted_weight)
            counts = weight != 0 and math.isfinite(value * weight)
            sums[name, "sum"].append(value * weight if counts else 0.0)
            if noted_weight is not None:
                sums[name, "weight"].append(weight if counts else 0.0)
            if weight != 0 and not counts:
                sums[name, "nonfinite"].append(samples)
        self._terms.clear()

    def drain(self) -> dict[Key, list[float]]:
        """Take out all terms so far, as the numbers to add up over the ranks."""
        self.read()
        sums = self._sums
        self._sums = defaultdict(list)
        return sums
