"""A report as one HTML page, which needs no other file, no script and no network."""

import jinja2

from resumable.terminal_text import printable
from resumable.tools.study import formats, plots
from resumable.tools.study.analysis import Report


def as_html(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("resumable.tools.study", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["printable"] = printable
    with plots.styled():
        sections = [
            (formats.caption(report, metric), formats.cells(rows), plots.svg(plots.estimates(report, [metric])))
            for metric, rows in report.tables.items()
        ]
        curves, timeline = (figure and plots.svg(figure) for figure in (plots.curves(report), plots.timeline(report)))
    return environment.get_template("page.html").render(
        report=report,
        legend=formats.legend(report),
        sections=sections,
        curves=curves,
        most_curves=plots.MOST_CURVES,
        timeline=timeline,
        values={metric: {row.variant: row.values for row in rows} for metric, rows in report.tables.items()},
    )
