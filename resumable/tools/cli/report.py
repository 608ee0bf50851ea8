"""`resumable report`"""

import enum
import sys
from pathlib import Path
from typing import Annotated

import typer

from resumable.errors import ResumableError
from resumable.terminal_text import printable


class Format(enum.StrEnum):
    text = "text"
    csv = "csv"
    json = "json"
    markdown = "markdown"
    html = "html"


class At(enum.StrEnum):
    last = "last"
    best = "best"


_BY_ENDING = {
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
    from resumable.tools.study import analysis, formats, ownership, results

    if not (form := form or (_BY_ENDING.get(output.suffix.lower()) if output else Format.text)):
        raise ResumableError(
            f"Give --format, or an --output that ends in one of {', '.join(_BY_ENDING)}.", kind="unknown_format"
        )
    if output and plot and output.resolve() == plot.resolve():
        raise ResumableError(
            f"--output and --plot both name {output}. Give each a file of its own.", kind="conflicting_options"
        )
    for file in output, plot:
        if file and not force:
            ownership.require_replaceable(file)
    title = Path(paths[0]).absolute().name if len(paths) == 1 else "Runs"
    content = analysis.analyse(title, results.collect(paths), metric or [], at.value, confidence)
    if plot:
        from resumable.tools.study import plots

        ownership.write_report(plot, plots.image(content, plot))
    if form == Format.html:
        from resumable.tools.study.page import as_html

        text = as_html(content)
    else:
        writers = {"text": formats.as_text, "csv": formats.as_csv, "json": formats.as_json}
        text = writers.get(form, formats.as_markdown)(content)
    if output:
        ownership.write_report(output, text.encode())
    else:
        sys.stdout.write(text)
    if form == Format.csv or output:  # A table has no place for them, and a file may go unread.
        for note in content.notes:
            print(f"! {printable(note)}", file=sys.stderr)
