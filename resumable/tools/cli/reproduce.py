"""`resumable reproduce`: train a stretch of a run again, and compare every bit."""

import sys
from typing import Annotated

import typer

from resumable.tools.script_command import cleaning_up_at_signals


def reproduce(
    run: Annotated[str, typer.Argument(help="The run's folder or URL. It is only read.")],
    command: Annotated[list[str], typer.Argument(help="After `--`: the command, with {out} for the run's folder.")],
    first: Annotated[
        int | None, typer.Option("--from", help="The step to go on from: 0, or one with a kept checkpoint.")
    ] = None,
    last: Annotated[int | None, typer.Option("--to", help="The last step to train.")] = None,
    whole: Annotated[bool, typer.Option("--whole", help="Train from the beginning to the last checkpoint.")] = False,
    ignore: Annotated[
        list[str] | None, typer.Option(help="A metric or a variable that is bound to differ, such as '*_time'.")
    ] = None,
    scratch: Annotated[str | None, typer.Option(help="A new folder to train in, which is then kept.")] = None,
) -> None:
    """Train a stretch of a run again, and compare every bit: resumable reproduce RUN -- python train.py --out {out}"""
    from resumable.tools.reproduce.command import reproduce as reproduce_run

    with cleaning_up_at_signals():
        found = reproduce_run(
            run, command, first=first, last=last, whole=whole, ignore=ignore or (), scratch=scratch, say=_show_progress
        )
    print(found.message)
    raise typer.Exit(0 if found.exact else 1)


def _show_progress(text: str) -> None:
    print(text, file=sys.stderr)
