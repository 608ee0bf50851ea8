"""A report's content: each variant's estimate, its paired difference from the baseline, and what to be wary of."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from resumable.errors import ResumableError
from resumable.tools.study import stats
from resumable.tools.study.fairness import unasked_differences
from resumable.tools.study.results import FINISHED, Result

# With four pairs, even a difference of two standard deviations is missed one time in four.
ENOUGH_SEEDS = 5
_USUAL_SKIPS = 0.05


@dataclass
class Row:
    variant: str
    values: dict[str, float]  # By seed, of the runs that count.
    left_out: dict[str, str]  # By seed, why the others do not.
    estimate: stats.Estimate
    differences: dict[str, float]  # From the baseline, by seed.
    difference: stats.Estimate | None = None  # The baseline has none.
    p_holm: float | None = None
    verdict: str = "baseline"


@dataclass
class Report:
    title: str
    at: str
    confidence: float
    results: list[Result]
    tables: dict[str, list[Row]]  # By metric. The baseline's row is the first.
    notes: list[str]


def analyse(title: str, results: list[Result], metrics: Sequence[str], at: str, confidence: float) -> Report:
    if not 0 < confidence < 1:
        raise ResumableError(
            f"--confidence lies between 0 and 1, as in 0.95; not {confidence:g}.", kind="bad_confidence"
        )
    tables = {metric: _rows(results, metric, at, confidence) for metric in metrics or [_monitored(results)]}
    notes = [*_left_out(results), *(note for metric, rows in tables.items() for note in _cautions(metric, rows))]
    notes += [*_blemishes(results, tables), *unasked_differences(results)]
    return Report(title, at, confidence, results, tables, list(dict.fromkeys(notes)))


def _monitored(results: list[Result]) -> str:
    scored = [result for result in results if result.progress.best_step or result.progress.stale_validations]
    monitors = dict.fromkeys(result.settings["monitor"] for result in scored if result.starts)
    if len(monitors) > 1:
        raise ResumableError(
            f"The runs monitor {' and '.join(monitors)}. Choose one with --metric.", kind="several_monitors"
        )
    return next(iter(monitors), "train/loss")


def _rows(results: list[Result], metric: str, at: str, confidence: float) -> list[Row]:
    rows = {result.variant: Row(result.variant, {}, {}, stats.Estimate(0), {}) for result in results}
    found = [(result, result.value(metric, at)) for result in results]
    finished = next((result.view for result in results if result.state in FINISHED), None)
    if finished and all(value is None for _, value in found):
        where = " at its best step" * (at == "best")
        raise ResumableError(
            f"No finished run has {metric!r}{where}. The first has: {', '.join(finished.tags)}.", kind="unknown_metric"
        )
    for result, value in found:
        row = rows[result.variant]
        if result.state not in FINISHED:
            row.left_out[result.seed if result.state != "duplicate" else str(result.path)] = result.state
        elif value is None or not math.isfinite(value):
            row.left_out[result.seed] = "no value" if value is None else "not finite"
        else:
            row.values[result.seed] = value
    base, *others = rows.values()
    for row in rows.values():
        row.estimate = stats.estimate(list(row.values.values()), confidence)
    for row in others:
        pairs = {seed: (value, base.values[seed]) for seed, value in row.values.items() if seed in base.values}
        row.differences = {seed: ours - theirs for seed, (ours, theirs) in pairs.items()}
        row.difference = stats.paired(list(pairs.values()), confidence)
    for row, p in zip(
        others, stats.holm([row.difference.p if row.difference else None for row in others]), strict=True
    ):
        row.p_holm = p
        row.verdict = _verdict(row, confidence)
    return [base, *others]


def _verdict(row: Row, confidence: float) -> str:
    assert row.difference
    if row.difference.n < 2:
        return "too few seeds"
    if not any(row.differences.values()):
        return "identical"
    if row.p_holm is None:
        return "no spread"
    if row.p_holm < 1 - confidence:
        return "higher" if sum(row.differences.values()) > 0 else "lower"
    return "unclear" if row.difference.n >= ENOUGH_SEEDS else "too few seeds"


def _left_out(results: list[Result]) -> Iterator[str]:
    seeds: dict[tuple[str, str], list[str]] = {}
    for result in results:
        if result.state not in FINISHED:
            step = f" at step {result.progress.step:,}" if result.progress.step and result.state != "duplicate" else ""
            why = result.state + step + (f": {result.cause.rstrip('.')}" if result.cause else "")
            seeds.setdefault((result.variant, why), []).append(result.seed)
    for (variant, why), found in seeds.items():
        yield f"Left out: {variant} (seed {', '.join(found)}), {why}."


def _cautions(metric: str, rows: list[Row]) -> Iterator[str]:
    for row in rows:
        for reason, text in (("not finite", f"diverged: its {metric} is not finite"), ("no value", f"has no {metric}")):
            if seeds := [seed for seed, why in row.left_out.items() if why == reason]:
                yield f"Left out: {row.variant} (seed {', '.join(seeds)}), {text}."
        if {"diverged", "not finite", "failed", "pruned"} & set(row.left_out.values()) and row.values:
            yield f"The figures of {row.variant} are those of its surviving runs, and may flatter it."
        if row.estimate.sd == 0:
            yield f"{row.variant} has the same {metric} with every seed, which gives no interval."
        if row.verdict == "no spread":
            yield f"{row.variant} differs in {metric} by the same amount with every seed, which gives no interval or p."
    counts = {row.variant: (row.difference or row.estimate).n for row in rows}
    if few := {variant: n for variant, n in counts.items() if n < ENOUGH_SEEDS}:
        everywhere = len(few) == len(counts) and len(set(few.values())) == 1
        listed = f"only {max(few.values())}" if everywhere else ", ".join(f"{n} for {name}" for name, n in few.items())
        yield (
            f"Too few seeds: {listed}. An interval needs 2, and with fewer than {ENOUGH_SEEDS} all but a large "
            "difference is missed. Pairs need the same seed in a variant and the baseline."
        )


def _blemishes(results: list[Result], tables: dict[str, list[Row]]) -> Iterator[str]:
    """Runs that count, although something in them was not finite."""
    for result in (result for result in results if result.state in FINISHED):
        # A few skips are how fp16 finds its scale.
        if result.progress.skipped_steps > _USUAL_SKIPS * result.progress.step:
            yield f"{result} skipped {result.progress.skipped_steps:,} of its {result.progress.step:,} steps."
        scores = (result.start.get("stop") or {}).get("scores", {})
        for name in dict.fromkeys(metric.partition("/")[0] for metric in tables):
            if count := scores.get(f"{name}/nonfinite"):
                yield f"{result}: its last {name} scores leave out {count:g} samples that were not finite."
