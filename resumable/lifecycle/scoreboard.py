"""The scores of a run's present weights, and how they rank."""

from collections.abc import Iterable, Mapping

from resumable.history.progress import Progress
from resumable.lifecycle.best_score import BestScore
from resumable.lifecycle.options import ScoreOptions
from resumable.storage.bundle.retention import Standing


class Scoreboard:
    """Keeps what validations have said of the weights as they are now.

    Args:
        options: Which score is monitored, and what depends on it.
        keeps_best: Whether the run keeps a best checkpoint.
    """

    def __init__(self, options: ScoreOptions, keeps_best: bool) -> None:
        self.scores: dict[str, float] = {}
        self.standing: Standing | None = None  # Of the monitored score, if this step has a finite one.
        self._monitor = options.monitor
        self._best = BestScore(options.monitor, options.mode, options.early_stop)
        self._is_needed = bool(keeps_best or options.early_stop or options.is_fed_back) and not options.is_optional

    def clear(self) -> None:
        """Forget the scores, as a step is about to change the weights."""
        self.scores = {}
        self.standing = None

    def weigh(self, values: Mapping[str, float], progress: Progress) -> float | None:
        """If `values` have the monitored score, count it in `progress`.

        Returns:
            What to give to a scheduler that follows the score, or None if there is no score.
        """
        if self._monitor not in values:
            return None
        standing = self._best.judge(progress, values)
        self.standing = standing or self.standing
        return self._best.for_scheduler(progress, standing)

    def is_upset_by(self, changed: Iterable[str]) -> bool:
        """Whether scores cannot be compared across a change of the settings in `changed`."""
        monitored_set = self._monitor.partition("/")[0]
        return not {"monitor", "mode", f"data.{monitored_set}", f"data.{monitored_set}.samples"}.isdisjoint(changed)

    def complaint(self, progress: Progress) -> str | None:
        """Say if `progress` shows that no validation has the monitored score, which would pass in silence."""
        was_ever_scored = progress.best_step is not None or progress.stale_validations > 0
        if self._is_needed and self.scores and not was_ever_scored:
            return (
                f"monitor is {self._monitor!r}, but validation gave only {', '.join(self.scores)}. "
                "Give monitor= one of these."
            )
        return None
