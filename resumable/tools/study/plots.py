"""A report's figures."""

import contextlib
import io
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from resumable.errors import ResumableError
from resumable.terminal_text import printable
from resumable.tools.study.analysis import Report, Row
from resumable.tools.study.results import FINISHED, Result
from resumable.tools.study.stats import Estimate, critical_t

MOST_CURVES = 10  # As many as there are colours.
_MOST_POINTS, _LONGEST_LABEL, _WIDTH = 250, 40, 10.0
_STYLE: Any = {
    "text.parse_math": False,  # A $ in a name is a dollar.
    "svg.fonttype": "none",
    "svg.hashsalt": "resumable",  # The same report gives the same file.
    "font.size": 10,
    "axes.titlesize": 10.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e6e6",
    "figure.constrained_layout.use": True,
}

Curve = dict[int, float]


@dataclass(frozen=True)
class Break:
    step: int  # That the next start went on from.
    was_saved: bool  # By a preemption. Otherwise the run was killed or failed, and went back to a bundle.


def breaks(result: Result) -> list[Break]:
    # A fork's ledger begins with its parent's starts, up to the one that wrote the bundle.
    inherited = result.parent.get("start", 0)
    starts = [start for start in result.starts if start["start"] > inherited]
    stops = [start["stop"] or {} for start in starts]
    steps = [start["progress"]["step"] for start in starts[1:]] + [result.progress.step]
    return [
        Break(step, stop.get("status") == "preempted")
        for stop, step in zip(stops[:-1] if result.state == "running" else stops, steps, strict=False)
        if stop.get("status") not in (*FINISHED, "pruned")
    ]


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Around both making a figure and writing it."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A browser draws an SVG's text with its own fonts.
        yield


def svg(figure: Figure) -> str:
    figure.savefig(text := io.StringIO(), format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return text.getvalue()[text.getvalue().index("<svg") :]


def image(report: Report, path: Path) -> bytes:
    """The figure of a report's estimates, as the content of a file.

    Args:
        report: What to draw.
        path: The file that it is for, whose ending chooses the format.
    """
    form = path.suffix.lower().removeprefix(".")
    if form not in ("svg", "png", "pdf"):
        raise ResumableError(f"--plot writes .svg, .png or .pdf; not {path.name}.", kind="unknown_format")
    content = io.BytesIO()
    with styled():
        figure = estimates(report, list(report.tables))
        figure.savefig(content, format=form, dpi=130, metadata={"Date": None} if form == "svg" else None)
    return content.getvalue()


def estimates(report: Report, metrics: list[str]) -> Figure:
    """For each metric, each seed's value and its difference from the baseline, with their means and intervals."""
    count = len(report.tables[metrics[0]])
    figure = Figure((_WIDTH, len(metrics) * (0.9 + 0.36 * count)))
    grid = figure.subplots(len(metrics), min(count, 2), sharey=True, squeeze=False)
    for metric, (values, *differences) in zip(metrics, grid, strict=True):
        rows: list[Row] = report.tables[metric]
        values.set_title(f"{_label(metric)}: seeds, mean and {report.confidence * 100:g}% interval")
        values.set_yticks(range(count), [_label(row.variant) for row in rows])
        values.set_ylim(count - 0.4, -0.6)
        for index, row in enumerate(rows):
            _draw_estimate(values, index, list(row.values.values()), row.estimate)
        for axes in differences:
            axes.set_title(f"Paired difference from {_label(rows[0].variant)}")
            axes.axvline(0, color="#444444", linewidth=0.8)
            for index, row in enumerate(rows):
                _draw_estimate(axes, index, list(row.differences.values()), row.difference or Estimate(0))
    return figure


def _draw_estimate(axes: Axes, index: int, values: list[float], estimate: Estimate) -> None:
    colour = f"C{index % MOST_CURVES}"
    axes.grid(True, axis="x")
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.plot(values, [index + 0.25] * len(values), "o", color=colour, alpha=0.45, markersize=4, markeredgewidth=0)
    if estimate.low is not None and estimate.high is not None:
        axes.plot([estimate.low, estimate.high], [index, index], color=colour, linewidth=2)
    if estimate.mean is not None:
        axes.plot(estimate.mean, index, "D", color=colour, markersize=6)


def curves(report: Report) -> Figure | None:
    """The mean of each variant's finished runs, with its interval as a band, as far as all of them went."""
    finished = [result for result in report.results if result.state in FINISHED]
    variants = list(dict.fromkeys(result.variant for result in report.results))[:MOST_CURVES]
    monitors = [result.settings["monitor"] for result in finished[:1]]
    tags = list(dict.fromkeys(["train/loss", *monitors, *report.tables]))
    width = math.ceil(max((result.progress.step for result in finished), default=1) / _MOST_POINTS) or 1
    drawn: dict[str, dict[str, list[Curve]]] = {tag: {} for tag in tags}
    for result in finished:
        if result.view and result.variant in variants:
            for tag, history in result.view.histories(tags).items():
                if len(history) > 1:
                    drawn[tag].setdefault(result.variant, []).append(thinned(history, width))
    if not (tags := [tag for tag in tags if drawn[tag]]):
        return None
    columns = min(2, len(tags))
    figure = Figure((_WIDTH, 3.1 * math.ceil(len(tags) / columns) + 0.25 * math.ceil(len(variants) / 3)))
    handles = {}
    for place, tag in enumerate(tags, 1):
        axes = figure.add_subplot(math.ceil(len(tags) / columns), columns, place, title=_label(tag), xlabel="step")
        axes.grid(True)
        for variant, runs in drawn[tag].items():
            steps, mean, margin = band(runs, report.confidence)
            colour = f"C{variants.index(variant)}"
            (handles[variant],) = axes.plot(steps, mean, color=colour, linewidth=1.3)
            axes.fill_between(steps, mean - margin, mean + margin, color=colour, alpha=0.15, linewidth=0)
    labels = ["\N{ZERO WIDTH SPACE}" + _label(name) for name in handles]  # Legends drop a name that starts with _.
    ncols = max(1, min(5, 110 // (5 + max(map(len, labels)))))
    figure.legend(handles.values(), labels, loc="outside lower center", ncols=ncols, frameon=False)
    return figure


def thinned(history: list[tuple[int, float]], width: int) -> Curve:
    """The mean of each stretch of `width` steps, at its last step."""
    steps, values = np.array(history).T
    firsts = np.flatnonzero(np.diff((steps - 1) // width, prepend=-2))
    ends = np.append(firsts[1:], len(steps))
    means = np.add.reduceat(values, firsts) / (ends - firsts)
    return dict(zip(steps[ends - 1].astype(int).tolist(), means.tolist(), strict=True))


def band(runs: list[Curve], confidence: float) -> tuple[list[int], Any, Any]:
    """The steps that all runs have, and at each the mean and its interval's half-width."""
    steps = sorted(set(runs[0]).intersection(*runs))
    values = np.array([[run[step] for step in steps] for run in runs])
    if len(runs) < 2:
        return steps, values[0], np.zeros(len(steps))
    return steps, values.mean(0), critical_t(len(runs), confidence) * values.std(0, ddof=1) / math.sqrt(len(runs))


def timeline(report: Report) -> Figure | None:
    """Where each run that had a break was preempted or killed."""
    if not (broken := [(result, found) for result in report.results if (found := breaks(result))]):
        return None
    figure = Figure((_WIDTH, 1.1 + 0.2 * len(broken)))
    axes = figure.add_subplot(xlabel="step", ylim=(len(broken) - 0.3, -0.7))
    axes.hlines(range(len(broken)), 0, [result.progress.step for result, _ in broken], color="#d5d9de", linewidth=4)
    for saved, marker, colour, label in (
        (True, "o", "#22577a", "preempted"),
        (False, "X", "#c1121f", "killed or failed"),
    ):
        points = [(one.step, row) for row, (_, found) in enumerate(broken) for one in found if one.was_saved == saved]
        if points:
            axes.plot(*zip(*points, strict=True), marker, color=colour, markersize=5, label=label)
    axes.set_yticks(
        range(len(broken)), [f"{_label(r.variant)}, seed {_label(r.seed)}" for r, _ in broken], fontsize=8.5
    )
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def _label(name: str) -> str:
    text, half = printable(name), _LONGEST_LABEL // 2
    return text if len(text) <= _LONGEST_LABEL else f"{text[: half - 1]}\N{HORIZONTAL ELLIPSIS}{text[-half:]}"
