"""The process that runs a cell's command. It records how that ended, even if the launcher is gone by then.

The launcher starts it as `python -m resumable.tools.study.cell_runner STUDY VARIANT SEED`.
"""

import contextlib
import io
import os
import platform
import subprocess
import sys
import threading
from pathlib import Path
from typing import IO

from resumable.distributed.signals import noting_signals
from resumable.errors import ResumableError
from resumable.history.fork import fork
from resumable.storage.secrets import Redactor
from resumable.terminal_text import printable
from resumable.tools.study import secrets
from resumable.tools.study.folder import Cell, Study

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_LAST_LINES_SECONDS = 5.0  # A daemon that the command has left may keep its output open for ever.


def run_cell(path: str, variant: str, seed: int) -> None:
    """Run a cell's command, with its output in the cell's log and its exit code in the cell's record.

    Args:
        path: The study's folder.
        variant: The variant's name, as it is stored.
        seed: The cell's seed.
    """
    # Signals go to the whole group, so the command gets its own, and this process only has to outlive it.
    with noting_signals(even_if_ignored=True) as signals:
        cell = Cell(Study.read(Path(path)), variant, seed)
        record = cell.record
        # After a requeue, the record still says how the launch before ended.
        record.pop("exit", None)
        record.pop("signalled", None)
        record |= {"host": platform.node(), "group": os.getpgrp()}
        cell.note(record)
        with cell.log.open("ab", buffering=0) as log:
            exit_code = _run_command(cell, log, signals)
        cell.note(record | {"exit": exit_code, "signalled": bool(signals)})


def _run_command(stored: Cell, log: IO[bytes], signals: list[int]) -> int:
    """`stored` is the cell as its folder has it, without credentials."""
    redactor = Redactor(None)
    try:
        study = secrets.revealed(stored.study, stored.variant)
        cell = Cell(study, stored.variant, stored.seed)
        redactor = secrets.redactor_for(study)
        if study.fork:
            fork(cell.filled(study.fork), cell.run, study.fork_at)
        has_credentials = study != stored.study
        process = subprocess.Popen(
            cell.command,
            env=os.environ | dict.fromkeys(_THREAD_VARIABLES, str(study.threads)),
            stdin=subprocess.DEVNULL,
            # Many scripts print their arguments, so the output of one that was given a credential is filtered.
            stdout=subprocess.PIPE if has_credentials else log,
            stderr=subprocess.STDOUT,
        )
    except (OSError, ResumableError) as error:
        log.write(f"The cell cannot be started: {printable(redactor.text(str(error)))}\n".encode())
        return 1
    if signals:  # It may have come before the command was there to get it.
        process.terminate()
    if not process.stdout:
        return process.wait()

    copier = threading.Thread(target=_copy_redacted, args=(process.stdout, log, redactor), daemon=True)
    copier.start()
    exit_code = process.wait()
    copier.join(_LAST_LINES_SECONDS)
    return exit_code


def _copy_redacted(output: IO[bytes], log: IO[bytes], redactor: Redactor) -> None:
    # With newline="", a progress bar's carriage return also ends a line, and is kept.
    for line in io.TextIOWrapper(output, encoding="utf-8", errors="surrogateescape", newline=""):
        with contextlib.suppress(OSError):  # On a full disk the pipe must still be drained.
            log.write(redactor.text(line).encode(errors="surrogateescape"))


if __name__ == "__main__":
    run_cell(path=sys.argv[1], variant=sys.argv[2], seed=int(sys.argv[3]))
