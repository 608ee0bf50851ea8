"""The `resumable` command."""

import sys
import warnings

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
from resumable.redaction import Redactor
from resumable.storage import is_storage_fault
from resumable.text import labelled, printable

app = typer.Typer(
    help="Look at, control and check training runs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (status, verify, export, save, stop, check, fork, diff, ablate, report):
    app.command()(command)


def main() -> None:
    """Run the command that sys.argv names. An error that the user can act on is shown without a traceback."""
    warnings.showwarning = _show_warning
    try:
        app(prog_name="resumable")
    except Exception as error:
        if not isinstance(error, ResumableError) and not is_storage_fault(error):
            raise
        sys.exit(labelled("error: ", _safe(str(error))))


def _show_warning(message: Warning | str, *origin: object, **more: object) -> None:
    print(f"warning: {printable(_safe(str(message)))}", file=sys.stderr)


def _safe(message: str) -> str:
    """Without credentials, and without the line breaks that the command's own arguments have brought into it."""
    redactor = Redactor(None)
    redactor.value(sys.argv)  # So that it knows their credentials.
    message = redactor.text(message)
    for word in sys.argv[1:]:
        if word.strip():
            message = message.replace(word, printable(word))
    return message
