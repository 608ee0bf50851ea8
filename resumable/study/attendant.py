"""The process beside each cell's command. It records how that ended, even if the launcher is gone by then."""

import os
import platform
import signal
import subprocess
import sys
from pathlib import Path

from resumable.cluster.signals import ENDING
from resumable.errors import ResumableError
from resumable.forks import fork
from resumable.study.folder import Cell, Study

_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def attend(path: str, variant: str, seed: int) -> None:
    # Signals go to the whole group, so the command gets its own, and this process only has to outlive it.
    received: list[int] = []
    for number in ENDING:
        signal.signal(number, lambda number, frame: received.append(number))
    cell = Cell(Study.read(Path(path)), variant, seed)
    record = {key: value for key, value in cell.record.items() if key not in ("exit", "signalled")}
    cell.note(record := record | {"host": platform.node(), "group": os.getpgrp()})
    environment = os.environ | dict.fromkeys(_THREAD_COUNTS, str(cell.study.threads))
    with cell.log.open("a") as log:
        try:
            if cell.study.fork:
                fork(cell.filled(cell.study.fork), cell.run, cell.study.fork_at)
            command = subprocess.Popen(cell.command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        except (OSError, ResumableError) as error:
            print(f"The cell cannot be started: {error}", file=log)
            code = 1
        else:
            if received:  # Perhaps before the command was there to get it.
                command.terminate()
            code = command.wait()
    cell.note(record | {"exit": code, "signalled": bool(received)})


if __name__ == "__main__":
    attend(sys.argv[1], sys.argv[2], int(sys.argv[3]))
