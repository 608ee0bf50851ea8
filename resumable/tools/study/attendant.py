"""The process beside each cell's command. It records how that ended, even if the launcher is gone by then."""

import contextlib
import io
import os
import platform
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import IO

from resumable.distributed.signals import ENDING
from resumable.errors import ResumableError
from resumable.history.fork import fork
from resumable.storage.secrets import Redactor
from resumable.terminal_text import printable
from resumable.tools.study import secrets
from resumable.tools.study.folder import Cell, Study

_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_LAST_LINES_SECONDS = 5.0  # A daemon that the command has left may keep its output open for ever.


def attend(path: str, variant: str, seed: int) -> None:
    """Run a cell's command, with its output in the cell's log and its exit code in the cell's record.

    Args:
        path: The study's folder.
        variant: The variant's name, as it is stored.
        seed: The cell's seed.
    """
    # Signals go to the whole group, so the command gets its own, and this process only has to outlive it.
    received: list[int] = []
    for number in ENDING:
        signal.signal(number, lambda number, frame: received.append(number))
    cell = Cell(Study.read(Path(path)), variant, seed)
    record = {key: value for key, value in cell.record.items() if key not in ("exit", "signalled")}
    record |= {"host": platform.node(), "group": os.getpgrp()}
    cell.note(record)
    with cell.log.open("ab", buffering=0) as log:
        code = _run(cell, log, received)
    cell.note(record | {"exit": code, "signalled": bool(received)})


def _run(stored: Cell, log: IO[bytes], received: list[int]) -> int:
    redactor = Redactor(None)
    try:
        study = secrets.revealed(stored.study, stored.variant)
        cell = Cell(study, stored.variant, stored.seed)
        redactor = secrets.redactor_for(study)
        if study.fork:
            fork(cell.filled(study.fork), cell.run, study.fork_at)
        command = subprocess.Popen(
            cell.command,
            env=os.environ | dict.fromkeys(_THREAD_COUNTS, str(study.threads)),
            stdin=subprocess.DEVNULL,
            # Many scripts print their arguments, so the output of one that was given a credential is filtered.
            stdout=log if study == stored.study else subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except (OSError, ResumableError) as error:
        log.write(f"The cell cannot be started: {printable(redactor.text(str(error)))}\n".encode())
        return 1
    if received:  # Perhaps before the command was there to get it.
        command.terminate()
    if not command.stdout:
        return command.wait()
    copier = threading.Thread(target=_copy_lines, args=(command.stdout, log, redactor), daemon=True)
    copier.start()
    code = command.wait()
    copier.join(_LAST_LINES_SECONDS)
    return code


def _copy_lines(output: IO[bytes], log: IO[bytes], redactor: Redactor) -> None:
    # With newline="", a progress bar's carriage return also ends a line, and is kept.
    for line in io.TextIOWrapper(output, encoding="utf-8", errors="surrogateescape", newline=""):
        with contextlib.suppress(OSError):  # On a full disk the pipe must still be drained.
            log.write(redactor.text(line).encode(errors="surrogateescape"))


if __name__ == "__main__":
    attend(sys.argv[1], sys.argv[2], int(sys.argv[3]))
