"""A report as plain text, Markdown, CSV or JSON. Whatever the user has named stays text in each format."""

import csv
import io
import json
import math
import re
from dataclasses import asdict
from typing import Any

from resumable.terminal_text import printable
from resumable.tools.study.analysis import Report
from resumable.tools.study.comparison import Row
from resumable.tools.study.results import Result
from resumable.tools.study.stats import Estimate

_NO_VALUE = "-"
_ESTIMATE_COLUMNS = ["variant", "n", "mean", "SD", "interval"]
_DIFFERENCE_COLUMNS = ["pairs", "difference", "interval", "p", "verdict"]
_LEFT_ALIGNED = ("variant", "verdict")
_CONSOLE_WIDTH = 10_000  # A table is never narrowed to the terminal, as that would cut digits off.


def as_text(report: Report) -> str:
    """The report for a terminal.

    Args:
        report: From `analyse`.
    """
    lines = []
    for metric, rows in report.tables.items():
        lines += [caption(report, metric), *_text_table(rows), ""]
    lines.append(legend(report))
    lines += [f"! {note}" for note in report.notes]
    return "".join(printable(line) + "\n" for line in lines)


def as_markdown(report: Report) -> str:
    """The report in Markdown.

    Args:
        report: From `analyse`.
    """
    lines = []
    for metric, rows in report.tables.items():
        heading = _escape_markdown(caption(report, metric).strip())
        lines += [f"**{heading}**", "", *_markdown_table(rows), ""]
    lines.append(_escape_markdown(legend(report)))
    if report.notes:
        lines.append("")
        lines += [f"- Note: {_escape_markdown(note)}" for note in report.notes]
    return "\n".join(lines) + "\n"


def as_csv(report: Report) -> str:
    """The report's figures, unrounded, with a line for each metric and variant. It has no place for the notes.

    Args:
        report: From `analyse`.
    """
    records = []
    for metric, rows in report.tables.items():
        for row in rows:
            record = {"metric": metric, "at": report.at, "confidence": report.confidence, **_figures(row)}
            record["left_out"] = "; ".join(f"seed {seed}: {reason}" for seed, reason in row.left_out.items())
            records.append(record)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(records[0].keys())
    for record in records:
        writer.writerow([_escape_csv(value) for value in record.values()])
    return text.getvalue()


def as_json(report: Report) -> str:
    """The report for programs, with each seed's value and each run's state.

    Args:
        report: From `analyse`.
    """
    metrics = {}
    for metric, rows in report.tables.items():
        metrics[metric] = [_figures(row) | {"values": row.values, "left_out": row.left_out} for row in rows]
    content = {
        "at": report.at,
        "confidence": report.confidence,
        "metrics": metrics,
        "runs": [_run_summary(result) for result in report.results],
        "notes": report.notes,
    }
    return json.dumps(content, indent=2, allow_nan=False) + "\n"


def caption(report: Report, metric: str) -> str:
    """The line above a metric's table.

    Args:
        report: From `analyse`.
        metric: One of its metrics.
    """
    which = "last value" if report.at == "last" else "at the best step"
    return f"{metric}, {which}"


def legend(report: Report) -> str:
    """The sentences that say how to read the tables.

    Args:
        report: From `analyse`.
    """
    baseline, *others = next(iter(report.tables.values()))
    text = f"Intervals are Student's, at {report.confidence * 100:g}%."
    if others:
        text += f" Differences are from {baseline.variant}, paired by seed."
    if len(others) > 1:
        text += f" Only p is corrected for the {len(others)} comparisons (Holm)."
    return text


def rounded_table(rows: list[Row]) -> list[list[str]]:
    """A metric's table for people, as lines of texts with the header first.

    Args:
        rows: A row for each variant. With only one, the columns of differences are left out.
    """
    places = _decimal_places([row.estimate for row in rows])
    if len(rows) == 1:
        return [list(_ESTIMATE_COLUMNS), _estimate_texts(rows[0], places)]
    # Paired differences can be far finer than the spread over seeds.
    differences = [row.difference for row in rows if row.difference]
    difference_places = max(places, _places_for_spread(differences) or 0)
    table = [_ESTIMATE_COLUMNS + _DIFFERENCE_COLUMNS]
    for row in rows:
        table.append(_estimate_texts(row, places) + _difference_texts(row, difference_places))
    return table


def _estimate_texts(row: Row, places: int) -> list[str]:
    estimate = row.estimate
    count = str(estimate.n)
    if row.left_out:
        count += f" of {estimate.n + len(row.left_out)}"
    mean = _number(estimate.mean, places)
    sd = _number(estimate.sd, places)
    return [printable(row.variant), count, mean, sd, _interval(estimate, places)]


def _difference_texts(row: Row, places: int) -> list[str]:
    difference = row.difference
    if not difference:
        return ["", "", "", "", row.verdict]
    mean = _number(difference.mean, places, sign="+")
    interval = _interval(difference, places, sign="+")
    p = _NO_VALUE if row.p_holm is None else f"{row.p_holm:#.2g}"
    return [str(difference.n), mean, interval, p, row.verdict]


def _decimal_places(estimates: list[Estimate]) -> int:
    """Enough places to show two digits of the least spread, or else four of the largest mean."""
    places = _places_for_spread(estimates)
    if places is not None:
        return places
    largest_mean = max((abs(estimate.mean) for estimate in estimates if estimate.mean), default=1.0)
    return _places_to_show(largest_mean, digits=4)


def _places_for_spread(estimates: list[Estimate]) -> int | None:
    spreads = [estimate.sd for estimate in estimates if estimate.sd]
    return _places_to_show(min(spreads), digits=2) if spreads else None


def _places_to_show(value: float, digits: int) -> int:
    return max(0, digits - 1 - math.floor(math.log10(value)))


def _number(value: float | None, places: int, sign: str = "") -> str:
    if value is None:
        return _NO_VALUE
    if value == 0:
        return "0"
    if places <= 8 and abs(value) < 1e9:
        return format(value, f"{sign}.{places}f")
    return format(value, f"{sign}.4g")


def _interval(estimate: Estimate, places: int, sign: str = "") -> str:
    if estimate.low is None:
        return _NO_VALUE
    return f"{_number(estimate.low, places, sign)} to {_number(estimate.high, places, sign)}"


def _text_table(rows: list[Row]) -> list[str]:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    header, *body = rounded_table(rows)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for name in header:
        table.add_column(name, justify="left" if name in _LEFT_ALIGNED else "right")
    for texts in body:
        table.add_row(*map(Text, texts))  # rich would read a plain string as markup.
    console = Console(file=io.StringIO(), width=_CONSOLE_WIDTH, color_system=None)
    with console.capture() as drawn:
        console.print(table)
    return [line.rstrip() for line in drawn.get().splitlines()]


def _markdown_table(rows: list[Row]) -> list[str]:
    header, *body = rounded_table(rows)
    alignments = ["---" if name in _LEFT_ALIGNED else "--:" for name in header]
    return [f"| {' | '.join(map(_escape_markdown, texts))} |" for texts in [header, alignments, *body]]


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", printable(text))


def _escape_csv(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(("=", "+", "-", "@")):  # A spreadsheet would run it as a formula.
        return "'" + printable(value)
    return printable(value)


def _figures(row: Row) -> dict[str, Any]:
    difference = row.difference or Estimate(0)
    return {
        "variant": row.variant,
        **asdict(row.estimate),
        "pairs": difference.n if row.difference else None,
        "difference": difference.mean,
        "difference_low": difference.low,
        "difference_high": difference.high,
        "p": difference.p,
        "p_holm": row.p_holm,
        "verdict": row.verdict,
    }


def _run_summary(result: Result) -> dict[str, Any]:
    return {
        "variant": result.variant,
        "seed": result.seed,
        "path": str(result.path),
        "state": result.state,
        "cause": result.cause,
        "step": result.progress.step,
    }
