"""One step's losses and metrics, and the meetings at which the ranks add them up and pool their requests."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from resumable.data.checksum import take_checksum
from resumable.data.source import StepBatches
from resumable.devices.numbers import Number
from resumable.distributed.metric_reduction import Terms, Totals
from resumable.lifecycle.lifecycle import Lifecycle
from resumable.lifecycle.stop_requests import Request
from resumable.training.metrics import Noted, Tally


class StepMetrics:
    """What this rank has seen in a step, and what all ranks have told each other.

    Args:
        lifecycle: Has the ranks, and their requests.
        batches: This rank's share of the step.

    Attributes:
        totals: The sums over all ranks, as of the last meeting.
        requests: What any rank has asked for.
        figures: Each rank's own figures, if there are several ranks.
        data_checksum: Of all ranks' batches.
    """

    def __init__(self, lifecycle: Lifecycle, batches: StepBatches) -> None:
        self.totals: Totals = {}
        self.requests: set[Request] = set()
        self.figures: list[list[float]] = []
        self.data_checksum: str | None = None
        self._lifecycle = lifecycle
        self._world = lifecycle.world
        self._batches = batches
        self._step = lifecycle.progress.step + 1
        self._tally = Tally(self._world.readout)
        self._losses: list[tuple[Noted, Noted, list[int]]] = []  # Each with its weight and its samples.
        self._began = time.perf_counter()
        self._busy_seconds = 0.0
        self._peak_gb = math.nan

    def add_loss(
        self, tags: Sequence[str], loss: torch.Tensor, weight: Number, metrics: Mapping[str, Any], samples: list[int]
    ) -> None:
        """Count one backward pass.

        Args:
            tags: Of the optimizers that it is for.
            loss: Its mean loss.
            weight: What that is the mean of.
            metrics: Those that came with the loss.
            samples: Their indices.
        """
        noted_loss = self._tally.note("The loss", loss)
        noted_weight = self._tally.note_weight(weight)
        for tag in tags:
            self._tally.add(f"{tag}/loss", noted_loss, noted_weight, len(samples))
        self._tally.add_metrics("train", metrics, noted_weight, len(samples))
        self._losses.append((noted_loss, noted_weight, samples))

    def log(self, name: str, value: Any) -> None:
        """Add `value` to the metric `train/name`."""
        self._tally.add_metrics("train", {name: value}, 1.0, 1)

    def end_own_work(self) -> None:
        """Note this rank's figures. From here on it may wait for others, which says nothing of its own speed."""
        if self._world.size > 1 and not self._busy_seconds:
            self._busy_seconds = time.perf_counter() - self._began
            self._peak_gb = self._world.peak_gb()

    def call_roll(self, occasion: str) -> None:
        """Make sure that every rank is alive and at this `occasion`, without waiting for the device."""
        self._lifecycle.reducer.meet(occasion, self._step)

    def meet(self, occasion: str, more_terms: Terms | None = None) -> None:
        """At this `occasion`, add up the metrics so far and any `more_terms` over the ranks, and pool the requests."""
        lifecycle = self._lifecycle
        terms = {**self._tally.drain(), **self._batches.checksum.terms(), **(more_terms or {})}
        meeting = lifecycle.reducer.meet(occasion, self._step, terms, lifecycle.poll(), self._own_figures(terms))
        self.data_checksum = take_checksum(meeting.totals)
        self.requests |= meeting.requests
        self.figures = self.figures or meeting.figures
        for key, amount in meeting.totals.items():
            self.totals[key] = self.totals.get(key, 0.0) + amount

    def own_losses(self) -> list[float]:
        """This rank's losses so far, once the ranks have met."""
        return [float(loss) for loss, _, _ in self._losses]

    def samples_of_nonfinite_losses(self) -> list[int]:
        """The samples of every rank's batches whose loss was NaN or infinite. Every rank calls it."""
        own = []
        for loss, weight, samples in self._losses:
            if float(weight) and not math.isfinite(loss):
                own += samples
        return sorted({index for theirs in self._world.gather(own) for index in theirs})

    def _own_figures(self, terms: Terms) -> list[float]:
        if self._world.size == 1:
            return []
        weight = sum(terms.get(("train/loss", "weight"), ()))
        loss = sum(terms.get(("train/loss", "sum"), ())) / weight if weight else math.nan
        return [loss, self._batches.seconds_waited, self._busy_seconds, self._peak_gb]
