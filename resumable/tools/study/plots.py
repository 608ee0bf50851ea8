"""A report's three figures: the estimates, the training curves, and the timeline of preemptions."""

import io
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from resumable.errors import ResumableError
from resumable.tools.study.analysis import Report
from resumable.tools.study.comparison import Row
from resumable.tools.study.plot_style import COLOUR_COUNT, FIGURE_WIDTH, label, styled, variant_colour
from resumable.tools.study.results import FINISHED, Result
from resumable.tools.study.stats import Estimate, critical_t

MOST_CURVES = COLOUR_COUNT
_MOST_POINTS = 250  # On one curve.
_LEGEND_CHARACTERS = 110  # That fit on one line.

Curve = dict[int, float]  # By step.


@dataclass(frozen=True)
class Break:
    """A place where a run was interrupted.

    Args:
        step: The step that the next start went on from.
        was_saved: Whether it was preempted, and saved. Otherwise it was killed or failed, and lost some steps.
    """

    step: int
    was_saved: bool


def image(report: Report, path: Path) -> bytes:
    """The figure of a report's estimates, as the content of a file.

    Args:
        report: What to draw.
        path: The file that it is for, whose ending chooses the format.
    """
    file_format = path.suffix.lower().removeprefix(".")
    if file_format not in ("svg", "png", "pdf"):
        raise ResumableError(
            f"--plot writes .svg, .png or .pdf, but got {path.name}. Use one of these endings.", kind="unknown_format"
        )
    metadata = {"Date": None} if file_format == "svg" else None
    content = io.BytesIO()
    with styled():
        figure = estimates(report, list(report.tables))
        figure.savefig(content, format=file_format, dpi=130, metadata=metadata)
    return content.getvalue()


def estimates(report: Report, metrics: list[str]) -> Figure:
    """Draw each seed's value and its difference from the baseline, with their means and intervals.

    Args:
        report: What to draw.
        metrics: The metrics that get a row of panels each.
    """
    variant_count = len(report.tables[metrics[0]])
    figure = Figure((FIGURE_WIDTH, len(metrics) * (0.9 + 0.36 * variant_count)))
    has_differences = variant_count > 1
    grid = figure.subplots(len(metrics), 2 if has_differences else 1, sharey=True, squeeze=False)
    for metric, panels in zip(metrics, grid, strict=True):
        panels[0].set_title(f"{label(metric)}: seeds, mean and {report.confidence * 100:g}% interval")
        _draw_values(panels[0], report.tables[metric])
        if has_differences:
            _draw_differences(panels[1], report.tables[metric])
    return figure


def _draw_values(axes: Axes, rows: list[Row]) -> None:
    axes.set_yticks(range(len(rows)), [label(row.variant) for row in rows])
    axes.set_ylim(len(rows) - 0.4, -0.6)  # The baseline is at the top.
    for index, row in enumerate(rows):
        _draw_estimate(axes, index, list(row.values.values()), row.estimate)


def _draw_differences(axes: Axes, rows: list[Row]) -> None:
    axes.set_title(f"Paired difference from {label(rows[0].variant)}")
    axes.axvline(0, color="#444444", linewidth=0.8)
    for index, row in enumerate(rows):
        _draw_estimate(axes, index, list(row.differences.values()), row.difference or Estimate(0))


def _draw_estimate(axes: Axes, index: int, values: list[float], estimate: Estimate) -> None:
    colour = variant_colour(index)
    axes.grid(True, axis="x")
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.plot(values, [index + 0.25] * len(values), "o", color=colour, alpha=0.45, markersize=4, markeredgewidth=0)
    if estimate.low is not None and estimate.high is not None:
        axes.plot([estimate.low, estimate.high], [index, index], color=colour, linewidth=2)
    if estimate.mean is not None:
        axes.plot(estimate.mean, index, "D", color=colour, markersize=6)


def curves(report: Report) -> Figure | None:
    """Draw the mean curve of each variant's finished runs, as far as all of them went, with its interval as a band.

    Args:
        report: What to draw. Without a finished run that has a curve, the result is None.
    """
    variants = list(dict.fromkeys(result.variant for result in report.results))[:MOST_CURVES]
    curves_by_tag = _read_curves(report, variants)
    if not curves_by_tag:
        return None
    columns = min(2, len(curves_by_tag))
    rows = math.ceil(len(curves_by_tag) / columns)
    figure = Figure((FIGURE_WIDTH, 3.1 * rows + 0.25 * math.ceil(len(variants) / 3)))
    lines: dict[str, Line2D] = {}
    for place, (tag, curves_by_variant) in enumerate(curves_by_tag.items(), start=1):
        axes = figure.add_subplot(rows, columns, place, title=label(tag), xlabel="step")
        axes.grid(True)
        for variant, runs in curves_by_variant.items():
            steps, mean, margin = band(runs, report.confidence)
            colour = variant_colour(variants.index(variant))
            lines[variant] = axes.plot(steps, mean, color=colour, linewidth=1.3)[0]
            axes.fill_between(steps, mean - margin, mean + margin, color=colour, alpha=0.15, linewidth=0)

    labels = ["\N{ZERO WIDTH SPACE}" + label(variant) for variant in lines]  # Legends drop a name that starts with _.
    entry_width = 5 + max(map(len, labels))
    legend_columns = max(1, min(5, _LEGEND_CHARACTERS // entry_width))
    figure.legend(lines.values(), labels, loc="outside lower center", ncols=legend_columns, frameon=False)
    return figure


def _read_curves(report: Report, variants: list[str]) -> dict[str, dict[str, list[Curve]]]:
    """By tag and variant, the curve of each finished run. Tags without any curve are left out."""
    finished = [result for result in report.results if result.is_finished]
    if not finished:
        return {}
    tags = list(dict.fromkeys(["train/loss", finished[0].settings["monitor"], *report.tables]))
    longest = max(result.progress.step for result in finished)
    steps_per_point = max(1, math.ceil(longest / _MOST_POINTS))
    found: dict[str, dict[str, list[Curve]]] = {tag: {} for tag in tags}
    for result in finished:
        if not result.view or result.variant not in variants:
            continue
        for tag, history in result.view.histories(tags).items():
            if len(history) > 1:
                found[tag].setdefault(result.variant, []).append(thinned(history, steps_per_point))
    return {tag: by_variant for tag, by_variant in found.items() if by_variant}


def thinned(history: list[tuple[int, float]], width: int) -> Curve:
    """Replace each stretch of steps by its mean, placed at the stretch's last step.

    Args:
        history: Pairs of step and value, in order.
        width: How many steps make a stretch.
    """
    steps, values = np.array(history).T
    stretch_numbers = (steps - 1) // width
    # Step 0 is in stretch -1, so with -2 before it the first point always begins a stretch.
    begins = np.flatnonzero(np.diff(stretch_numbers, prepend=-2))
    ends = np.append(begins[1:], len(steps))
    means = np.add.reduceat(values, begins) / (ends - begins)
    last_steps = steps[ends - 1].astype(int)
    return dict(zip(last_steps.tolist(), means.tolist(), strict=True))


def band(runs: list[Curve], confidence: float) -> tuple[list[int], Any, Any]:
    """The steps that all runs have, and two arrays: the mean at each, and the half-width of its interval.

    Args:
        runs: The curves of one variant.
        confidence: The level of the interval, such as 0.95.
    """
    steps = sorted(set(runs[0]).intersection(*runs))
    values = np.array([[run[step] for step in steps] for run in runs])
    if len(runs) < 2:
        return steps, values[0], np.zeros(len(steps))
    margin = critical_t(len(runs), confidence) * values.std(0, ddof=1) / math.sqrt(len(runs))
    return steps, values.mean(0), margin


def timeline(report: Report) -> Figure | None:
    """Draw where each run was preempted or killed.

    Args:
        report: What to draw. If no run was interrupted, the result is None.
    """
    interrupted = [result for result in report.results if breaks(result)]
    if not interrupted:
        return None
    rows = range(len(interrupted))
    figure = Figure((FIGURE_WIDTH, 1.1 + 0.2 * len(rows)))
    axes = figure.add_subplot(xlabel="step", ylim=(len(rows) - 0.3, -0.7))
    axes.hlines(rows, 0, [result.progress.step for result in interrupted], color="#d5d9de", linewidth=4)
    _mark_breaks(axes, interrupted, was_saved=True, marker="o", colour="#22577a", name="preempted")
    _mark_breaks(axes, interrupted, was_saved=False, marker="X", colour="#c1121f", name="killed or failed")
    names = [f"{label(result.variant)}, seed {label(result.seed)}" for result in interrupted]
    axes.set_yticks(rows, names, fontsize=8.5)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def _mark_breaks(axes: Axes, results: list[Result], *, was_saved: bool, marker: str, colour: str, name: str) -> None:
    steps = []
    rows = []
    for row, result in enumerate(results):
        for found in breaks(result):
            if found.was_saved == was_saved:
                steps.append(found.step)
                rows.append(row)
    if steps:
        axes.plot(steps, rows, marker, color=colour, markersize=5, label=name)


def breaks(result: Result) -> list[Break]:
    """Where a run was interrupted, in order.

    Args:
        result: The run.
    """
    # A fork's ledger begins with its parent's starts, up to the one that wrote the checkpoint.
    last_inherited = result.parent.get("start", 0)
    starts = [start for start in result.starts if start["start"] > last_inherited]
    found = []
    for index, start in enumerate(starts):
        is_latest = index == len(starts) - 1
        status = (start["stop"] or {}).get("status")
        if status in (*FINISHED, "pruned") or (is_latest and result.state == "running"):
            continue
        step = result.progress.step if is_latest else starts[index + 1]["progress"]["step"]
        found.append(Break(step, was_saved=status == "preempted"))
    return found
