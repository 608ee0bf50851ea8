"""`resumable check`"""

import sys
from typing import Annotated

import typer


def check(
    command: Annotated[list[str], typer.Argument(help="After `--`: the command, with {out} for the run's folder.")],
    steps: Annotated[int, typer.Option(help="How many steps to compare.")] = 20,
) -> None:
    """Prove that a script resumes exactly: resumable check -- python train.py --out {out} --resume"""
    from resumable.tools import check

    verdict = check.check(command, steps=steps, say=lambda text: print(text, file=sys.stderr))
    print(verdict.message)
    raise typer.Exit(0 if verdict.exact else 1)
