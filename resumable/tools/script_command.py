"""A user's command with `{out}` in it, which `check` and `reproduce` run on scratch folders."""

import contextlib
import os
import shlex
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from resumable.errors import ResumableError
from resumable.storage.secrets import Redactor
from resumable.terminal_text import printable

Command = str | Sequence[str | os.PathLike[str]]

_LINES_SHOWN = 40


@contextlib.contextmanager
def cleaning_up_at_signals() -> Iterator[None]:
    """Let SIGTERM and SIGHUP end a command as Ctrl-C does, so that it leaves no script and no scratch folder."""
    with contextlib.ExitStack() as undo:
        for number in signal.SIGTERM, signal.SIGHUP:
            if signal.getsignal(number) is signal.SIG_DFL:  # nohup has set another.
                undo.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield


class ScriptCommand:
    """Starts a training script. It gets no shell.

    Args:
        command: One string or a list of words, with `{out}` where the run's folder goes.

    Raises:
        ResumableError: It has no `{out}`.
    """

    def __init__(self, command: Command) -> None:
        self._words = shlex.split(command) if isinstance(command, str) else [os.fspath(word) for word in command]
        if not any("{out}" in word for word in self._words):
            raise ResumableError(
                "The command needs {out} where the run's folder goes, as in: python train.py --out {out} --resume",
                kind="needs_placeholder",
            )

    def run_to_end(self, out: Path, variables: Mapping[str, str], log: Path) -> None:
        """Run it, and wait until it exits.

        Args:
            out: Takes the place of `{out}`.
            variables: Are added to its environment.
            log: The file for its output.
        """
        words = [word.replace("{out}", str(out)) for word in self._words]
        environment = {**os.environ, **variables}
        try:
            with log.open("wb") as file:
                process = subprocess.Popen(words, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
        except OSError as error:
            raise ResumableError(
                printable(f"{words[0]} cannot be started: {error}. Begin the command with a program, such as python."),
                kind="not_a_program",
            ) from error
        # If the wait is interrupted, the script must end before its scratch folder is deleted.
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(process.wait)
            cleanup.callback(process.terminate)
            process.wait()

    def last_lines(self, log: Path) -> str:
        """Return the end of the output in a `log`, without credentials, to show in an error."""
        output = log.read_text(errors="replace")
        scripts_output = output.partition("failed (exitcode:")[0]  # torchrun's report would bury the error.
        redactor = Redactor(None)
        redactor.value(self._words)  # So that it knows the command's credentials, which a script may print.
        return "\n".join(f"| {printable(redactor.text(line))}" for line in scripts_output.splitlines()[-_LINES_SHOWN:])
