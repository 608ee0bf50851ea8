"""`resumable fork`: start a new run from a checkpoint of another."""

from typing import Annotated

import typer

from resumable.history.fork import fork as fork_run
from resumable.history.run_view import read
from resumable.terminal_text import printable


def fork(
    parent: Annotated[str, typer.Argument(help="The folder or URL of the run to branch from.")],
    run: Annotated[str, typer.Argument(help="The new run's.")],
    at: Annotated[str, typer.Option(help='"last", "best", a step, or a checkpoint\'s name.')] = "last",
) -> None:
    """Start a new run from a checkpoint of another, with its history. A script continues it with --resume."""
    fork_run(parent, run, at)
    origin = read(run).parent
    assert origin
    summary = printable(f"{run} is a fork of {parent} at step {origin['step']:,}.")
    print(f"{summary} Resume it, and name your changes with may_change.")
