"""A report's content: a table for each metric, and notes on what to be wary of."""

from collections.abc import Sequence
from dataclasses import dataclass

from resumable.errors import ResumableError
from resumable.tools.study.cautions import cautions
from resumable.tools.study.comparison import Row, compare_variants
from resumable.tools.study.confounds import find_confounds
from resumable.tools.study.results import Result


@dataclass
class Report:
    """All that a report says, in no format yet.

    Args:
        title: Its heading.
        at: Which of a run's values count: the "last", or those of the "best" step.
        confidence: The level of the intervals, such as 0.95.
        results: Every run, whether it counts or not.
        tables: By metric, a row for each variant. The baseline's row is the first.
        notes: What the reader should be wary of, in sentences.
    """

    title: str
    at: str
    confidence: float
    results: list[Result]
    tables: dict[str, list[Row]]
    notes: list[str]


def analyse(title: str, results: list[Result], metrics: Sequence[str], at: str, confidence: float) -> Report:
    """Compare each variant with the baseline, on each metric.

    Args:
        title: The report's heading.
        results: From `results.collect`.
        metrics: The tags to compare. Without any it is the score that the runs monitor, or else "train/loss".
        at: Which of a run's values count: the "last", or those of the "best" step.
        confidence: The level of the intervals, between 0 and 1.
    """
    if not 0 < confidence < 1:
        raise ResumableError(
            f"--confidence must be between 0 and 1, as in 0.95, but got {confidence:g}.", kind="bad_confidence"
        )
    metrics = metrics or [_default_metric(results)]
    tables = {metric: compare_variants(results, metric, at, confidence) for metric in metrics}
    notes = [*cautions(results, tables), *find_confounds(results)]
    distinct_notes = list(dict.fromkeys(notes))  # Several metrics may give the same note.
    return Report(title, at, confidence, results, tables, distinct_notes)


def _default_metric(results: list[Result]) -> str:
    monitors = []
    for result in results:
        was_scored = result.progress.best_step or result.progress.stale_validations
        if was_scored and result.starts and result.settings["monitor"] not in monitors:
            monitors.append(result.settings["monitor"])
    if len(monitors) > 1:
        raise ResumableError(
            f"The runs monitor {' and '.join(monitors)}. Choose one with --metric.", kind="several_monitors"
        )
    return monitors[0] if monitors else "train/loss"
