"""A report's table for one metric: each variant's estimate, and its paired difference from the baseline."""

import math
from dataclasses import dataclass, field

from resumable.errors import ResumableError
from resumable.tools.study import stats
from resumable.tools.study.results import Result

# With four pairs, even a difference of two standard deviations is missed one time in four.
ENOUGH_SEEDS = 5


@dataclass
class Row:
    """One variant's figures for one metric.

    Args:
        variant: The variant's name.
        values: By seed, the value of each run that counts.
        left_out: By seed, why the other runs do not count: their state, "no value" or "not finite".
        estimate: The mean and spread of `values`.
        differences: By seed, the value minus the baseline's, where both have one.
        difference: The mean and spread of `differences`. The baseline has none.
        p_holm: The p-value of the difference, corrected for the number of variants.
        verdict: "baseline", "higher", "lower", "unclear", "identical", "no spread" or "too few seeds".
    """

    variant: str
    values: dict[str, float] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    estimate: stats.Estimate = field(default_factory=lambda: stats.Estimate(0))
    differences: dict[str, float] = field(default_factory=dict)
    difference: stats.Estimate | None = None
    p_holm: float | None = None
    verdict: str = "baseline"


def compare_variants(results: list[Result], metric: str, at: str, confidence: float) -> list[Row]:
    """A row for each variant, with the baseline's first.

    Args:
        results: From `results.collect`.
        metric: A tag, such as "valid/loss".
        at: Which of a run's values counts: the "last", or that of the "best" step.
        confidence: The level of the intervals.

    Raises:
        ResumableError: Some runs have finished, but none has the metric.
    """
    rows = _rows_with_values(results, metric, at)
    for row in rows:
        row.estimate = stats.estimate(list(row.values.values()), confidence)

    baseline, *others = rows
    p_values = []
    for row in others:
        pairs = []
        for seed, value in row.values.items():
            if seed in baseline.values:
                pairs.append((value, baseline.values[seed]))
                row.differences[seed] = value - baseline.values[seed]
        row.difference = stats.paired(pairs, confidence)
        p_values.append(row.difference.p)
    for row, p_holm in zip(others, stats.holm(p_values), strict=True):
        row.p_holm = p_holm
        row.verdict = _verdict(row, confidence)
    return rows


def _rows_with_values(results: list[Result], metric: str, at: str) -> list[Row]:
    values = [result.value(metric, at) for result in results]
    first_finished = next((result.view for result in results if result.is_finished), None)
    if first_finished and all(value is None for value in values):
        where = " at its best step" if at == "best" else ""
        raise ResumableError(
            f"No finished run has {metric!r}{where}. The first has: {', '.join(first_finished.tags)}. "
            "Name one with --metric.",
            kind="unknown_metric",
        )

    rows = {result.variant: Row(result.variant) for result in results}
    for result, value in zip(results, values, strict=True):
        row = rows[result.variant]
        if result.state == "duplicate":  # Its seed stands for the run that it repeats.
            row.left_out[str(result.path)] = result.state
        elif not result.is_finished:
            row.left_out[result.seed] = result.state
        elif value is None:
            row.left_out[result.seed] = "no value"
        elif not math.isfinite(value):
            row.left_out[result.seed] = "not finite"
        else:
            row.values[result.seed] = value
    return list(rows.values())


def _verdict(row: Row, confidence: float) -> str:
    pair_count = len(row.differences)
    if pair_count < 2:
        return "too few seeds"
    if not any(row.differences.values()):
        return "identical"
    if row.p_holm is None:
        return "no spread"
    if row.p_holm < 1 - confidence:
        return "higher" if sum(row.differences.values()) > 0 else "lower"
    return "unclear" if pair_count >= ENOUGH_SEEDS else "too few seeds"
