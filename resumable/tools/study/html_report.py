"""A report as one HTML page, which needs no other file, no script and no network."""

import io

import jinja2
from matplotlib.figure import Figure

from resumable.terminal_text import printable
from resumable.tools.study import formats, plots
from resumable.tools.study.analysis import Report
from resumable.tools.study.plot_style import styled


def as_html(report: Report) -> str:
    """The report as a page, with its figures inline.

    Args:
        report: From `analyse`.
    """
    sections = []
    values = {}
    with styled():
        for metric, rows in report.tables.items():
            figure = _inline_svg(plots.estimates(report, [metric]))
            sections.append((formats.caption(report, metric), formats.rounded_table(rows), figure))
            values[metric] = {row.variant: row.values for row in rows}
        curves = _inline_svg(plots.curves(report))
        timeline = _inline_svg(plots.timeline(report))
    return _template().render(
        report=report,
        legend=formats.legend(report),
        sections=sections,
        curves=curves,
        most_curves=plots.MOST_CURVES,
        timeline=timeline,
        values=values,
    )


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("resumable.tools.study", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["printable"] = printable
    return environment.get_template("html_report.html")


def _inline_svg(figure: Figure | None) -> str | None:
    if figure is None:
        return None
    file = io.StringIO()
    no_metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
    figure.savefig(file, format="svg", metadata=no_metadata)
    document = file.getvalue()
    return document[document.index("<svg") :]  # Without the XML declaration, which has no place inside a page.
