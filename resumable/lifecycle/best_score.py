"""Which validation was the best, and when to stop early."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from resumable.errors import ResumableError
from resumable.history.progress import Progress
from resumable.storage.bundle.retention import Standing, beats, nonfinite_tags, signed, standing_of


@dataclass(frozen=True)
class EarlyStop:
    """Ends a run when its monitored score has stopped improving. Pass it as `early_stop=`.

    The run then has the status "early_stopped". The wait so far is part of each checkpoint, so a resumed run stops at
    the same step as an unbroken one.

    Args:
        patience: How many validations, or steps, may pass without an improvement. The run only stops after a
            validation that did not improve, so 0 stops at the first of those.
        min_delta: A score is an improvement if it beats the last improvement by more than this.
        unit: What `patience` counts: "validations" or "steps".

    Example:
        >>> with rs.Run("runs/stalled", verbose=False) as run:
        ...     data = rs.Loader(torch.randn(4, 2), batch_size=4)
        ...     model = run.fit(
        ...         nn.Linear(2, 1),
        ...         lambda net, x: net(x).square().mean(),
        ...         train=data,
        ...         valid=data,
        ...         epochs=100,
        ...         early_stop=rs.EarlyStop(patience=2, min_delta=0.5),
        ...     )
        >>> view = rs.read("runs/stalled")
        >>> view.status, view.progress.epoch
        ('early_stopped', 3)
    """

    patience: int = 5
    min_delta: float = 0.0
    unit: Literal["validations", "steps"] = "validations"

    def __post_init__(self) -> None:
        if self.patience < 0:
            raise ResumableError(
                f"EarlyStop.patience must be 0 or greater, but got {self.patience!r}.", kind="bad_early_stop"
            )
        if not self.min_delta >= 0:  # Written this way round to refuse NaN too.
            raise ResumableError(
                f"EarlyStop.min_delta must be 0 or greater, but got {self.min_delta!r}.", kind="bad_early_stop"
            )
        if self.unit not in ("validations", "steps"):
            raise ResumableError(
                f'EarlyStop.unit must be "validations" or "steps", but got {self.unit!r}.', kind="bad_early_stop"
            )

    def has_run_out(self, progress: Progress) -> bool:
        """Say whether the run has waited long enough, and should stop.

        Args:
            progress: The run's counters.
        """
        waited = progress.stale_steps if self.unit == "steps" else progress.stale_validations
        return progress.stale_validations > 0 and waited >= self.patience


class BestScore:
    """Compares each validation with the best so far. All that it remembers is in the run's `Progress`.

    Args:
        monitor: The tag of the score, such as "valid/loss".
        mode: "min" if lower scores are better, or "max".
        early_stop: Its `min_delta` says what counts as an improvement. Without it, any better score does.
    """

    def __init__(self, monitor: str, mode: str, early_stop: EarlyStop | None) -> None:
        self.monitor = monitor
        self.early_stop = early_stop
        self._mode = mode

    def judge(self, progress: Progress, values: Mapping[str, float]) -> Standing | None:
        """Count the score of the step that has just finished.

        Args:
            progress: The run's counters. Those of the best score and of early stopping are updated.
            values: The step's metrics, with the monitored score among them.

        Returns:
            The standing of the score, or None if it is not finite.
        """
        score = values[self.monitor]
        nonfinite = sum(values.get(tag, 0.0) for tag in nonfinite_tags(self.monitor))
        standing = standing_of(score, self._mode, nonfinite)

        def is_better_than(earlier_score: float | None, margin: float) -> bool:
            if not math.isfinite(score):
                return False
            if earlier_score is None:
                return True
            return beats(standing, standing_of(earlier_score, self._mode, progress.best_nonfinite), margin)

        min_delta = self.early_stop.min_delta if self.early_stop else 0.0
        if is_better_than(progress.improved_score, min_delta):
            progress.improved_score = score
            progress.improved_step = progress.step
            progress.stale_validations = 0
        else:
            progress.stale_validations += 1
        progress.stale_steps = progress.step - progress.improved_step

        if is_better_than(progress.best_score, 0.0):
            progress.best_score = score
            progress.best_step = progress.step
            progress.best_nonfinite = nonfinite
        return standing if math.isfinite(score) else None

    def for_scheduler(self, progress: Progress, standing: Standing | None) -> float:
        """Return the score to give a plateau scheduler.

        A score that is not finite, or that leaves out more samples than the best one, must not pass for an
        improvement. It becomes the worst score there is.

        Args:
            progress: The run's counters, after `judge`.
            standing: What `judge` returned.
        """
        if standing is not None:
            nonfinite, signed_score = standing
            if nonfinite <= progress.best_nonfinite:
                return signed(signed_score, self._mode)
        return signed(math.inf, self._mode)


def forget_scores(progress: Progress) -> None:
    """Drop the best score and begin the wait for an improvement anew, for when another score is monitored.

    Args:
        progress: The run's counters, which are changed.
    """
    progress.best_score = None
    progress.best_step = None
    progress.improved_score = None
    progress.improved_step = progress.step
    progress.stale_validations = 0
    progress.stale_steps = 0
