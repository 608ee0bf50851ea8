"""`resumable report`: compare the variants of a study, or any runs."""

import enum
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from resumable.errors import ResumableError
from resumable.terminal_text import printable

if TYPE_CHECKING:
    from resumable.tools.study.analysis import Report


class Format(enum.StrEnum):
    """The choices of --format."""

    text = "text"
    csv = "csv"
    json = "json"
    markdown = "markdown"
    html = "html"


class At(enum.StrEnum):
    """The choices of --at."""

    last = "last"
    best = "best"


_FORMAT_BY_SUFFIX = {
    ".txt": Format.text,
    ".csv": Format.csv,
    ".json": Format.json,
    ".md": Format.markdown,
    ".html": Format.html,
}


def report(
    paths: Annotated[list[str], typer.Argument(help="A study's folder, or runs' folders with the baseline's first.")],
    metric: Annotated[list[str] | None, typer.Option(help="By default the monitored one. May be repeated.")] = None,
    at: Annotated[At, typer.Option(help="The last value, or that at the monitored score's best step.")] = At.last,
    confidence: Annotated[float, typer.Option(help="Of the intervals.")] = 0.95,
    form: Annotated[Format | None, typer.Option("--format", help="By default text, or what --output ends in.")] = None,
    output: Annotated[Path | None, typer.Option(help="A file to write, in place of standard output.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Also draw the estimates, as .svg, .png or .pdf.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace files that are not earlier reports.")] = False,
) -> None:
    """Compare variants over seeds: means, paired differences from the baseline, their intervals and p-values."""
    from resumable.tools.study import analysis, report_files, results

    form = form or _default_format(output)
    if output and plot and output.resolve() == plot.resolve():
        raise ResumableError(
            f"--output and --plot both name {output}. Give each a file of its own.", kind="conflicting_options"
        )
    for file in (output, plot):
        if file and not force:
            report_files.require_replaceable(file)

    title = Path(paths[0]).absolute().name if len(paths) == 1 else "Runs"
    content = analysis.analyse(title, results.collect(paths), metric or [], at.value, confidence)
    if plot:
        from resumable.tools.study import plots

        report_files.write_report(plot, plots.image(content, plot))
    text = _render(content, form)
    if output:
        report_files.write_report(output, text.encode())
    else:
        sys.stdout.write(text)
    if form == Format.csv or output:  # A CSV table has no place for notes, and a file may go unread.
        for note in content.notes:
            print(f"! {printable(note)}", file=sys.stderr)


def _default_format(output: Path | None) -> Format:
    if not output:
        return Format.text
    suffix = output.suffix.lower()
    if suffix not in _FORMAT_BY_SUFFIX:
        raise ResumableError(
            f"The name {output.name} does not say which format to write. Give --format, or an --output that ends in "
            f"one of {', '.join(_FORMAT_BY_SUFFIX)}.",
            kind="unknown_format",
        )
    return _FORMAT_BY_SUFFIX[suffix]


def _render(content: "Report", form: Format) -> str:
    from resumable.tools.study import formats

    if form == Format.html:
        from resumable.tools.study.html_report import as_html  # Of the formats, only this one needs matplotlib.

        return as_html(content)
    writers = {
        Format.text: formats.as_text,
        Format.csv: formats.as_csv,
        Format.json: formats.as_json,
        Format.markdown: formats.as_markdown,
    }
    return writers[form](content)
