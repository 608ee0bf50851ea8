"""The `resumable` command. Each module here holds a subcommand: it reads the arguments, and prints the result.

A subcommand's docstring and the `help=` texts of its arguments are its `--help`. Every subcommand imports all of these
modules, so each imports torch, scipy and matplotlib only inside the function that needs them.
"""

import sys
import warnings

import typer

from resumable.errors import ResumableError
from resumable.storage.retry import is_storage_fault
from resumable.storage.secrets import Redactor
from resumable.terminal_text import labelled, printable
from resumable.tools.cli.ablate import ablate
from resumable.tools.cli.check import check
from resumable.tools.cli.control import save, stop
from resumable.tools.cli.diff import diff
from resumable.tools.cli.export import export
from resumable.tools.cli.fork import fork
from resumable.tools.cli.report import report
from resumable.tools.cli.reproduce import reproduce
from resumable.tools.cli.run import run
from resumable.tools.cli.status import status
from resumable.tools.cli.verify import verify

app = typer.Typer(
    help="Launch, look at, control and check training runs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (status, verify, export, save, stop, check, reproduce, fork, diff, ablate, report):
    app.command()(command)
# From the first word of its command on, all options are the script's, also without `--`.
app.command(context_settings={"allow_interspersed_args": False})(run)


def main() -> None:
    """Run the command that sys.argv names. An error that the user can act on is shown without a traceback."""
    warnings.showwarning = _show_warning
    try:
        app(prog_name="resumable")
    except Exception as error:
        if not isinstance(error, ResumableError) and not is_storage_fault(error):
            raise
        sys.exit(labelled("error: ", _safe_to_show(str(error))))


def _show_warning(message: Warning | str, *origin: object, **more: object) -> None:
    print(f"warning: {printable(_safe_to_show(str(message)))}", file=sys.stderr)


def _safe_to_show(message: str) -> str:
    """The message without credentials, and without line breaks that came from the command's own arguments."""
    redactor = Redactor(None)
    redactor.value(sys.argv)  # So that it knows their credentials.
    message = redactor.text(message)
    for word in sys.argv[1:]:
        if word.strip():
            message = message.replace(word, printable(word))
    return message
