"""`resumable check`: prove that a script resumes exactly."""

import sys
from typing import Annotated

import typer

from resumable.tools.script_command import cleaning_up_at_signals


def check(
    command: Annotated[list[str], typer.Argument(help="After `--`: the command, with {out} for the run's folder.")],
    steps: Annotated[int, typer.Option(help="How many steps to compare.")] = 20,
) -> None:
    """Prove that a script resumes exactly: resumable check -- python train.py --out {out} --resume"""
    from resumable.tools.check import check as check_script

    with cleaning_up_at_signals():
        verdict = check_script(command, steps=steps, say=_show_progress)
    print(verdict.message)
    raise typer.Exit(0 if verdict.exact else 1)


def _show_progress(text: str) -> None:
    print(text, file=sys.stderr)
