"""A report as text. Whatever the user has named stays text in each format."""

import csv
import io
import json
import math
import re
from dataclasses import asdict
from typing import Any

from resumable.terminal_text import printable
from resumable.tools.study.analysis import Report, Row
from resumable.tools.study.stats import Estimate

_NONE = "-"
_WIDEST = 10_000


def caption(report: Report, metric: str) -> str:
    return f"{metric}, {'last value' if report.at == 'last' else 'at the best step'}"


def legend(report: Report) -> str:
    rows = next(iter(report.tables.values()))
    text = f"Intervals are Student's, at {report.confidence * 100:g}%."
    if len(rows) > 1:
        text += f" Differences are from {rows[0].variant}, paired by seed."
    return text + f" Only p is corrected for the {len(rows) - 1} comparisons (Holm)." * (len(rows) > 2)


def cells(rows: list[Row]) -> list[list[str]]:
    """A table for people, with its header first."""
    places = _places([row.estimate for row in rows])
    # Paired differences can be far finer than the spread over seeds.
    finer = max(places, _places([row.difference for row in rows if row.difference], otherwise=places))
    table = [["variant", "n", "mean", "SD", "interval", "pairs", "difference", "interval", "p", "verdict"]]
    for row in rows:
        own, total = row.estimate, row.estimate.n + len(row.left_out)
        line = [printable(row.variant), f"{own.n} of {total}" if row.left_out else str(own.n)]
        line += [_number(own.mean, places), _number(own.sd, places), _interval(own, places)]
        if paired := row.difference:
            line += [str(paired.n), _number(paired.mean, finer, "+"), _interval(paired, finer, "+")]
            line += [_NONE if row.p_holm is None else f"{row.p_holm:#.2g}", row.verdict]
        table.append(line if paired else [*line, "", "", "", "", row.verdict])
    return table if len(rows) > 1 else [line[:5] for line in table]


def _places(estimates: list[Estimate], otherwise: int | None = None) -> int:
    """Decimal places that show two digits of the least spread, or else four of the largest mean."""
    if spreads := [each.sd for each in estimates if each.sd]:
        return max(0, 1 - math.floor(math.log10(min(spreads))))
    largest = max((abs(each.mean) for each in estimates if each.mean), default=1.0)
    return max(0, 3 - math.floor(math.log10(largest))) if otherwise is None else otherwise


def _number(value: float | None, places: int, sign: str = "") -> str:
    if not value:
        return _NONE if value is None else "0"
    return format(value, f"{sign}.{places}f" if places <= 8 and abs(value) < 1e9 else f"{sign}.4g")


def _interval(estimate: Estimate, places: int, sign: str = "") -> str:
    ends = (_number(end, places, sign) for end in (estimate.low, estimate.high))
    return _NONE if estimate.low is None else " to ".join(ends)


def as_text(report: Report) -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    # Never narrowed to the terminal, as that would cut digits off.
    console, parts = Console(file=io.StringIO(), width=_WIDEST, color_system=None), []
    for metric, rows in report.tables.items():
        header, *lines = cells(rows)
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
        for name in header:
            table.add_column(name, justify="left" if name in ("variant", "verdict") else "right")
        for line in lines:
            table.add_row(*map(Text, line))
        with console.capture() as drawn:
            console.print(table)
        parts += [caption(report, metric), *(line.rstrip() for line in drawn.get().splitlines()), ""]
    return "".join(printable(line) + "\n" for line in [*parts, legend(report), *(f"! {note}" for note in report.notes)])


def as_markdown(report: Report) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", printable(text))

    lines = []
    for metric, rows in report.tables.items():
        header, *body = cells(rows)
        rule = ["---" if name in ("variant", "verdict") else "--:" for name in header]
        lines += [f"**{escaped(caption(report, metric).strip())}**", ""]
        lines += [*(f"| {' | '.join(map(escaped, line))} |" for line in (header, rule, *body)), ""]
    notes = ["", *(f"- Note: {escaped(note)}" for note in report.notes)] if report.notes else []
    return "\n".join([*lines, escaped(legend(report)), *notes]) + "\n"


def _figures(row: Row) -> dict[str, Any]:
    paired = row.difference or Estimate(0)
    return {
        "variant": row.variant,
        **asdict(row.estimate),
        "pairs": paired.n if row.difference else None,
        "difference": paired.mean,
        "difference_low": paired.low,
        "difference_high": paired.high,
        "p": paired.p,
        "p_holm": row.p_holm,
        "verdict": row.verdict,
    }


def as_csv(report: Report) -> str:
    def inert(value: Any) -> Any:
        """A spreadsheet runs text that begins as a formula does."""
        if not isinstance(value, str):
            return value
        return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)

    records = [
        {
            "metric": metric,
            "at": report.at,
            "confidence": report.confidence,
            **_figures(row),
            "left_out": "; ".join(f"seed {seed}: {why}" for seed, why in row.left_out.items()),
        }
        for metric, rows in report.tables.items()
        for row in rows
    ]
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerows([list(records[0]), *([inert(value) for value in record.values()] for record in records)])
    return text.getvalue()


def as_json(report: Report) -> str:
    content = {
        "at": report.at,
        "confidence": report.confidence,
        "metrics": {
            metric: [_figures(row) | {"values": row.values, "left_out": row.left_out} for row in rows]
            for metric, rows in report.tables.items()
        },
        "runs": [
            {"variant": each.variant, "seed": each.seed, "path": str(each.path)}
            | {"state": each.state, "cause": each.cause, "step": each.progress.step}
            for each in report.results
        ],
        "notes": report.notes,
    }
    return json.dumps(content, indent=2, allow_nan=False) + "\n"
