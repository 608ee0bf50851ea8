"""Which validation was the best, and when to stop early."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from resumable.errors import ResumableError
from resumable.history.progress import Progress

# (samples left out as non-finite, the score with lower being better). A model that fails on more samples is worse,
# however well it does on the rest.
Standing = tuple[float, float]


@dataclass(frozen=True)
class EarlyStop:
    """Stop once `patience` validations, or steps, have passed without a score better by more than `min_delta`."""

    patience: int = 5
    min_delta: float = 0.0
    unit: Literal["validations", "steps"] = "validations"

    def __post_init__(self) -> None:
        if self.patience < 0 or not self.min_delta >= 0 or self.unit not in ("validations", "steps"):
            raise ResumableError(
                f"{self}: patience and min_delta are from 0, and unit is 'validations' or 'steps'.",
                kind="bad_early_stop",
            )

    def has_run_out(self, progress: Progress) -> bool:
        waited = progress.stale_steps if self.unit == "steps" else progress.stale_validations
        return progress.stale_validations > 0 and waited >= self.patience


class BestScore:
    def __init__(self, monitor: str, mode: str, early_stop: EarlyStop | None) -> None:
        self.monitor, self.early_stop = monitor, early_stop
        self._sign = 1 if mode == "min" else -1

    def judge(self, progress: Progress, values: Mapping[str, float]) -> Standing | None:
        """Count the score of the step just finished. One that is not finite has no standing."""
        score = values[self.monitor]
        counters = {f"{self.monitor.partition('/')[0]}/nonfinite", f"{self.monitor}/nonfinite"}
        standing = (sum(values.get(name, 0.0) for name in counters), self._sign * score)

        def beats(other: float | None, margin: float) -> bool:
            return math.isfinite(score) and (
                other is None or standing < (progress.best_nonfinite, self._sign * other - margin)
            )

        if beats(progress.improved_score, self.early_stop.min_delta if self.early_stop else 0.0):
            progress.improved_score, progress.improved_step, progress.stale_validations = score, progress.step, 0
        else:
            progress.stale_validations += 1
        progress.stale_steps = progress.step - progress.improved_step
        if beats(progress.best_score, 0.0):
            progress.best_score, progress.best_step, progress.best_nonfinite = score, progress.step, standing[0]
        return standing if math.isfinite(score) else None

    def for_scheduler(self, progress: Progress, standing: Standing | None) -> float:
        """The score, or the worst there is if a plateau scheduler must not take it for an improvement."""
        trusted = standing is not None and standing[0] <= progress.best_nonfinite
        return self._sign * (standing[1] if standing and trusted else math.inf)


def forget_scores(progress: Progress) -> None:
    """For when the monitored score becomes another one."""
    progress.best_score = progress.best_step = progress.improved_score = None
    progress.improved_step, progress.stale_validations, progress.stale_steps = progress.step, 0, 0
