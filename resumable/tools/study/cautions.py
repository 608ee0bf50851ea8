"""A report's notes on the runs that its figures leave out, and on figures that say less than they seem to."""

from collections.abc import Iterator

from resumable.tools.study.comparison import ENOUGH_SEEDS, Row
from resumable.tools.study.results import Result

_USUAL_SKIPS = 0.05  # The share of steps. A few skips are how fp16 finds its loss scale.
# Leaving out a run for one of these reasons removes a bad result, and not a random one.
_BIASED_REASONS = {"diverged", "not finite", "failed", "pruned"}


def cautions(results: list[Result], tables: dict[str, list[Row]]) -> Iterator[str]:
    """The notes, in the order in which a report shows them. Several metrics may repeat a note.

    Args:
        results: Every run, whether it counts or not.
        tables: By metric, a row for each variant.
    """
    yield from _unfinished_runs(results)
    for metric, rows in tables.items():
        for row in rows:
            yield from _cautions_for_row(metric, row)
        yield from _too_few_seeds(rows)
    for result in results:
        if result.is_finished:
            yield from _not_finite_on_the_way(result, list(tables))


def _unfinished_runs(results: list[Result]) -> Iterator[str]:
    seeds_by_reason: dict[tuple[str, str], list[str]] = {}
    for result in results:
        if result.is_finished:
            continue
        reason = result.state
        if result.progress.step and result.state != "duplicate":
            reason += f" at step {result.progress.step:,}"
        if result.cause:
            reason += f": {result.cause.rstrip('.')}"
        seeds_by_reason.setdefault((result.variant, reason), []).append(result.seed)
    for (variant, reason), seeds in seeds_by_reason.items():
        yield _left_out(variant, seeds, reason)


def _cautions_for_row(metric: str, row: Row) -> Iterator[str]:
    explanations = {"not finite": f"diverged: its {metric} is not finite", "no value": f"has no {metric}"}
    for reason, explanation in explanations.items():
        seeds = [seed for seed in row.left_out if row.left_out[seed] == reason]
        if seeds:
            yield _left_out(row.variant, seeds, explanation)
    if row.values and _BIASED_REASONS.intersection(row.left_out.values()):
        yield f"The figures of {row.variant} are those of its surviving runs, and may flatter it."
    if row.estimate.sd == 0:
        yield f"{row.variant} has the same {metric} with every seed, which gives no interval."
    if row.verdict == "no spread":
        yield f"{row.variant} differs in {metric} by the same amount with every seed, which gives no interval or p."


def _left_out(variant: str, seeds: list[str], reason: str) -> str:
    return f"Left out: {variant} (seed {', '.join(seeds)}), {reason}."


def _too_few_seeds(rows: list[Row]) -> Iterator[str]:
    # For the baseline its runs count, and for any other variant its pairs.
    counts = {row.variant: (row.difference or row.estimate).n for row in rows}
    too_few = {variant: count for variant, count in counts.items() if count < ENOUGH_SEEDS}
    if not too_few:
        return
    if len(set(counts.values())) == 1:
        listed = f"only {max(too_few.values())}"
    else:
        listed = ", ".join(f"{count} for {variant}" for variant, count in too_few.items())
    yield (
        f"Too few seeds: {listed}. An interval needs 2, and with fewer than {ENOUGH_SEEDS} all but a large "
        "difference is missed. Pairs need the same seed in a variant and the baseline."
    )


def _not_finite_on_the_way(result: Result, metrics: list[str]) -> Iterator[str]:
    """Notes on a run that counts, although something in it was not finite."""
    progress = result.progress
    if progress.skipped_steps > _USUAL_SKIPS * progress.step:
        yield f"{result} skipped {progress.skipped_steps:,} of its {progress.step:,} steps."
    for metric in metrics:
        data_name = metric.partition("/")[0]
        if count := result.final_scores.get(f"{data_name}/nonfinite"):
            yield f"{result}: its last {data_name} scores leave out {count:g} samples that were not finite."
