"""`resumable diff`"""

from collections.abc import Iterator
from typing import Annotated, Any

import typer

from resumable.storage.secrets import Redactor
from resumable.terminal_text import printable
from resumable.tools import diff as comparison
from resumable.tools.diff import Difference, Pairs

_SHOWN = 12
_WIDEST = 60


def diff(
    one: Annotated[str, typer.Argument(help="A run's folder or URL.")],
    other: Annotated[str, typer.Argument(help="Another's.")],
    at: Annotated[str | None, typer.Option(help='Compare the bundles of this step, or the "last" or "best".')] = None,
    everything: Annotated[bool, typer.Option("--all", help="List every difference.")] = False,
) -> None:
    """Show how two runs differ, and the first step at which they part. Exits with 1 unless their bits are the same."""
    found = comparison.diff(one, other, at)
    found.settings = _without_secrets(found.settings)
    print(f"A is {printable(one)}, at step {found.steps[0]:,}")
    print(f"B is {printable(other)}, at step {found.steps[1]:,}")
    for heading, lines in _sections(found):
        shown = lines if everything else lines[:_SHOWN]
        more = [f"and {len(lines) - len(shown):,} more, which --all lists"] * (len(shown) < len(lines))
        print(f"\n{heading}", *shown, *more, sep="\n  ")
    if found.same_bits:
        print("\nThe same bits.")
    elif not (found.parts_at or found.tensors or found.state):
        print("\nNo difference was found, but the runs' ends could not be compared.")
    raise typer.Exit(0 if found.same_bits else 1)


def _without_secrets(settings: Pairs) -> Pairs:
    """An earlier release may have stored a credential. It is neither shown nor a difference."""
    redactor = Redactor(None)
    hidden = redactor.value({name: list(pair) for name, pair in settings.items()})
    return {name: (ours, theirs) for name, (ours, theirs) in hidden.items() if ours != theirs}


def _sections(found: Difference) -> Iterator[tuple[str, list[str]]]:
    for name, pairs in ("Settings", found.settings), ("Code", found.code), ("Environment", found.environment):
        yield f"{name}:" if pairs else f"{name}: the same.", _pairs(pairs)
    if found.parts_at is None:
        yield f"History: the same bits in the {min(found.steps):,} steps that both have.", []
    else:
        yield f"History: they part at step {found.parts_at:,}.", _pairs(found.values)
    if not found.bundle_steps:
        yield "Tensors: the runs keep no bundles of the same step. `--at last` compares their last ones.", []
        return
    steps = " and ".join(f"{step:,}" for step in dict.fromkeys(found.bundle_steps))
    rows = [
        (name, f"{gap.relative:.2g}", f"{gap.largest:.2g}", f"{gap.differing:,} of {gap.elements:,}")
        for name, gap in found.tensors.items()
    ]
    heading = f"Tensors at step {steps}: {len(rows):,} of {found.tensors_compared:,} differ."
    yield heading, _table([("", "relative", "largest", "elements"), *rows] if rows else [])
    if found.state:
        yield f"Other state at step {steps}:", _pairs(found.state)


def _pairs(pairs: Pairs) -> list[str]:
    rows = [(name, *map(_spelled, pair)) for name, pair in pairs.items()]
    return _table([("", "A", "B"), *rows] if rows else [])


def _spelled(value: Any) -> str:
    text = "(none)" if value is None else repr(value)
    return text if len(text) <= _WIDEST else text[: _WIDEST - 3] + "..."


def _table(rows: list[tuple[str, ...]]) -> list[str]:
    rows = [tuple(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
