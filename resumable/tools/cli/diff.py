"""`resumable diff`: print what `rs.diff` finds."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer

from resumable.storage.secrets import Redactor
from resumable.terminal_text import printable
from resumable.tools.diff import Difference, Gap
from resumable.tools.diff import diff as diff_runs
from resumable.tools.inputs import Pairs

_LINES_SHOWN = 12  # In each section, without --all.
_LONGEST_VALUE = 60


def diff(
    one: Annotated[str, typer.Argument(help="A run's folder or URL.")],
    other: Annotated[str, typer.Argument(help="Another's.")],
    at: Annotated[
        str | None, typer.Option(help='Compare the checkpoints of this step, or the "last" or "best".')
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="List every difference.")] = False,
) -> None:
    """Show how two runs differ, and the first step at which they part. Exits with 1 unless their bits are the same."""
    found = diff_runs(one, other, at)
    found.settings = _without_secrets(found.settings)
    print(f"A is {printable(one)}, at step {found.steps[0]:,}")
    print(f"B is {printable(other)}, at step {found.steps[1]:,}")
    for heading, lines in _sections(found):
        _print_section(heading, lines, everything)
    if found.same_bits:
        print("\nThe same bits.")
    elif not (found.parts_at or found.tensors or found.state):
        print("\nNo difference was found, but the runs' ends could not be compared.")
    raise typer.Exit(0 if found.same_bits else 1)


def _without_secrets(settings: Pairs) -> Pairs:
    """An earlier release may have stored a credential. It is not shown, and does not count as a difference."""
    hidden = Redactor(None).value({name: list(pair) for name, pair in settings.items()})
    return {name: (first, second) for name, (first, second) in hidden.items() if first != second}


def _print_section(heading: str, lines: list[str], everything: bool) -> None:
    shown = lines if everything else lines[:_LINES_SHOWN]
    print(f"\n{heading}")
    for line in shown:
        print(f"  {line}")
    if len(shown) < len(lines):
        print(f"  and {len(lines) - len(shown):,} more, which --all lists")


def _sections(found: Difference) -> Iterator[tuple[str, list[str]]]:
    """Each section's heading and lines."""
    inputs = {"Settings": found.settings, "Code": found.code, "Environment": found.environment}
    for name, pairs in inputs.items():
        heading = f"{name}:" if pairs else f"{name}: the same."
        yield heading, _table_of_pairs(pairs)

    if found.parts_at is None:
        yield f"History: the same bits in the {min(found.steps):,} steps that both have.", []
    else:
        yield f"History: they part at step {found.parts_at:,}.", _table_of_pairs(found.values)

    if not found.bundle_steps:
        yield "Tensors: the runs keep no checkpoints of the same step. `--at last` compares their last ones.", []
        return
    first_step, second_step = found.bundle_steps
    steps = f"{first_step:,}" if first_step == second_step else f"{first_step:,} and {second_step:,}"
    heading = f"Tensors at step {steps}: {len(found.tensors):,} of {found.tensors_compared:,} differ."
    yield heading, _table_of_gaps(found.tensors)
    if found.state:
        yield f"Other state at step {steps}:", _table_of_pairs(found.state)


def _table_of_pairs(pairs: Pairs) -> list[str]:
    rows = [[name, _value_text(first), _value_text(second)] for name, (first, second) in pairs.items()]
    return _table(["", "A", "B"], rows)


def _table_of_gaps(gaps: dict[str, Gap]) -> list[str]:
    rows = [
        [name, f"{gap.relative:.2g}", f"{gap.largest:.2g}", f"{gap.differing:,} of {gap.elements:,}"]
        for name, gap in gaps.items()
    ]
    return _table(["", "relative", "largest", "elements"], rows)


def _value_text(value: Any) -> str:
    text = "(none)" if value is None else repr(value)
    if len(text) <= _LONGEST_VALUE:
        return text
    return text[: _LONGEST_VALUE - 3] + "..."


def _table(header: list[str], rows: list[list[str]]) -> list[str]:
    """Lines with aligned columns. Without rows, there is no header either."""
    if not rows:
        return []
    table = [list(map(printable, row)) for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = []
    for row in table:
        padded = [text.ljust(width) for text, width in zip(row, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return lines
