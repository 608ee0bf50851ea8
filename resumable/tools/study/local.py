"""Cells side by side on this machine."""

import contextlib
import fcntl
import itertools
import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable

from resumable.errors import ResumableError
from resumable.storage.files import make_folder
from resumable.tools.study.folder import Cell

_POLL_SECONDS = 0.05


class Pool:
    def __init__(self, jobs: int, threads: int, gpus_each: int | None, say: Callable[[str], None]) -> None:
        self._gpus, self._say = visible_gpus(), say
        self._gpus_each = int(bool(self._gpus)) if gpus_each is None else gpus_each
        if self._gpus_each > len(self._gpus):
            raise ResumableError(f"--gpus is {gpus_each}, but {len(self._gpus)} are visible.", kind="too_few_devices")
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        limits = {f"{cores} cores, and a cell takes {threads}": max(1, cores // threads)}
        if self._gpus_each:
            limits[f"{len(self._gpus)} GPUs, and a cell takes {self._gpus_each}"] = len(self._gpus) // self._gpus_each
        reason, limit = min(limits.items(), key=lambda item: item[1])
        if limit < jobs:
            say(f"Running {limit} at a time, not {jobs}: there are {reason}.")
        self._jobs = min(jobs, limit)
        # A cell that an earlier launcher left running is no child of this one.
        self._running: dict[Cell, subprocess.Popen[bytes] | None] = {}

    def run(self, cells: list[Cell], orphans: list[Cell], signals: list[int], secrets: dict[str, str]) -> None:
        """Run cells until all have ended.

        Args:
            cells: Those to start.
            orphans: Those that an earlier launcher has left running.
            signals: Grows as signals come. After one the running cells save, and after a second Ctrl-C they die.
            secrets: Environment variables that hand the study's credentials to each cell.
        """
        self._environment = os.environ | secrets
        self._running = dict.fromkeys(orphans)
        for cell in orphans:
            self._say(f"waiting   {cell}, which an earlier launch left running")
        waiting, told = list(cells), set[tuple[Cell, int]]()
        while self._running or (waiting and not signals):
            self._reap(bool(signals))
            if signals:
                number = signal.SIGKILL if signals.count(signal.SIGINT) > 1 else signal.SIGTERM
                told |= {(c, number) for c in self._running if (c, number) not in told and self._signal(c, number)}
            else:
                waiting = self._start_some(waiting)
            time.sleep(_POLL_SECONDS)

    def _start_some(self, waiting: list[Cell]) -> list[Cell]:
        """Returns those that still wait."""
        for cell in list(waiting):
            if len(self._running) >= self._jobs:
                break
            if cell.run in {other.run for other in self._running}:
                continue
            taken = {gpu for other in self._running for gpu in other.record.get("gpus", [])}
            gpus = [gpu for gpu in self._gpus if gpu not in taken][: self._gpus_each]
            if len(gpus) < self._gpus_each:
                break
            waiting.remove(cell)
            if not cell.is_done:  # As an orphan may be by now.
                self._start(cell, gpus)
        return waiting

    def _start(self, cell: Cell, gpus: list[str]) -> None:
        make_folder(cell.log.parent)
        cell.note({"gpus": gpus})
        environment = self._environment | ({"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if self._gpus else {})
        words = [
            sys.executable,
            "-m",
            "resumable.tools.study.attendant",
            str(cell.study.path),
            cell.variant,
            str(cell.seed),
        ]
        with cell.log.open("a+b") as log:
            with contextlib.suppress(OSError):  # Where the file system has no locks, the run's lease must do.
                fcntl.flock(log, fcntl.LOCK_SH)
            # In a session of its own, a cell gets Ctrl-C only through the launcher, and so only once.
            self._running[cell] = subprocess.Popen(
                words, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        self._say(f"started   {cell}" + f", on GPU {','.join(gpus)}" * bool(gpus))

    def _reap(self, was_signalled: bool) -> None:
        for cell, process in list(self._running.items()):
            if not (process and process.poll() is None) and not cell.is_running:
                del self._running[cell]
                if process and "exit" not in cell.record:  # The attendant itself has died.
                    cell.note(cell.record | {"exit": process.returncode, "signalled": was_signalled})
                self._say(f"{'done' if cell.is_done else 'failed' if cell.failure else 'stopped':<10}{cell}")

    def _signal(self, cell: Cell, number: int) -> bool:
        """False while an orphan has not yet said where it is."""
        process, record = self._running[cell], cell.record
        group = process.pid if process else record.get("group") if record.get("host") == platform.node() else None
        if group and (process or "exit" not in record):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, number)
        return bool(group)


def visible_gpus() -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        found = subprocess.run(query, capture_output=True, text=True, timeout=60)
        return found.stdout.split() if found.returncode == 0 else []
    # CUDA ignores all that follows an invalid entry, such as -1.
    entries = (entry.strip() for entry in (listed or "").split(","))
    return list(itertools.takewhile(lambda entry: entry.isdecimal() or entry.startswith(("GPU-", "MIG-")), entries))
