"""The `resumable` command."""

import sys

import typer

from resumable.cli.export import export
from resumable.cli.status import status
from resumable.cli.verify import verify
from resumable.errors import ResumableError

app = typer.Typer(
    help="Look at training runs.", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
for command in (status, verify, export):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="resumable")
    except (ResumableError, OSError) as error:
        sys.exit(f"error: {error}")
