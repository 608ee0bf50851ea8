"""Where a Python rank and the warm process begin. Both have the same command line, as one is a fork of the other."""

import os
import sys
from pathlib import Path

from resumable.distributed import launcher_link
from resumable.tools.launcher.import_log import ImportRecorder
from resumable.tools.launcher.python_command import PythonCommand
from resumable.tools.launcher.quick_exit import exit_quickly

# The descriptor on which the warm process hears from the launcher. A rank has none.
WARM_CONNECTION = "RESUMABLE_WARM_CONNECTION"
IMPORT_LOG = "RESUMABLE_IMPORT_LOG"

# It leaves no name in `__main__`, and has the script's own sys.path before it imports anything.
_CODE = (
    "__import__('sys').flags.safe_path or __import__('sys').path.__setitem__(0, {directory!r}); "
    "__import__('resumable.tools.launcher.entry', fromlist=['main']).main()"
)


def command_line(command: PythonCommand) -> list[str]:
    """Return the words that run a `command` by way of `main`."""
    return [*command.interpreter, "-c", _CODE.format(directory=command.import_directory), *command.words]


def main() -> None:
    """Run the script that the command line names. The warm process does that only in its forks."""
    command = PythonCommand.parse(sys.argv[1:])
    assert command
    command.set_arguments()
    if WARM_CONNECTION in os.environ:
        from resumable.tools.launcher.warm_process import serve_until_forked

        serve_until_forked(int(os.environ.pop(WARM_CONNECTION)))
    if IMPORT_LOG in os.environ:
        launcher_link.listeners.append(ImportRecorder(Path(os.environ.pop(IMPORT_LOG))).write)
    try:
        command.run()
    except Exception as error:
        _show_as_uncaught(error)
        launcher_link.report_error(error)
    else:
        return
    exit_quickly(1)


def _show_as_uncaught(error: Exception) -> None:
    """Do what Python does with an error that nothing catches, but leave the launcher's frames out of its traceback."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__package__") == __package__:
        trace = trace.tb_next
    error.__traceback__ = trace
    sys.last_type = type(error)
    sys.last_value = error
    sys.last_traceback = trace
    sys.excepthook(type(error), error, trace)
