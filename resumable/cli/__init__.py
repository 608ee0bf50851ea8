"""The `resumable` command."""

import sys

import typer

from resumable.cli.ablate import ablate
from resumable.cli.check import check
from resumable.cli.control import save, stop
from resumable.cli.diff import diff
from resumable.cli.export import export
from resumable.cli.fork import fork
from resumable.cli.report import report
from resumable.cli.status import status
from resumable.cli.verify import verify
from resumable.errors import ResumableError
from resumable.storage import is_storage_fault

app = typer.Typer(
    help="Look at, control and check training runs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (status, verify, export, save, stop, check, fork, diff, ablate, report):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="resumable")
    except Exception as error:
        if not isinstance(error, ResumableError) and not is_storage_fault(error):
            raise
        sys.exit(f"error: {error}")
