"""Running a study's cells side by side on this machine."""

import contextlib
import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable

from resumable.errors import ResumableError
from resumable.storage.file_locks import hold_shared_lock
from resumable.storage.files import make_folder
from resumable.tools.study.folder import Cell

_RUNNER_MODULE = "resumable.tools.study.cell_runner"
_POLL_SECONDS = 0.05


class Pool:
    """Runs as many cells at a time as the cores and GPUs allow, and passes signals on to them.

    Args:
        jobs: How many cells may run at a time, at most.
        threads: How many CPU threads each cell takes.
        gpus_each: How many GPUs each cell gets. None means one, if there are any.
        say: Shows a line to the user.

    Raises:
        ResumableError: A cell would need more GPUs than are visible.
    """

    def __init__(self, jobs: int, threads: int, gpus_each: int | None, say: Callable[[str], None]) -> None:
        self._say = say
        self._gpus = visible_gpus()
        if gpus_each is None:
            gpus_each = 1 if self._gpus else 0
        if gpus_each > len(self._gpus):
            raise ResumableError(
                f"--gpus is {gpus_each}, but {len(self._gpus)} are visible. Lower it, or list more GPUs in "
                "CUDA_VISIBLE_DEVICES.",
                kind="too_few_devices",
            )
        self._gpus_each = gpus_each
        self._jobs = self._jobs_that_fit(jobs, threads)
        # An orphan, which an earlier launcher left running, is no child of this one and so has None for its process.
        self._running: dict[Cell, subprocess.Popen[bytes] | None] = {}
        self._signals_sent: set[tuple[Cell, int]] = set()

    def run(self, cells: list[Cell], orphans: list[Cell], signals: list[int], secrets: dict[str, str]) -> None:
        """Run cells until all have ended.

        Args:
            cells: The cells to start.
            orphans: The cells that an earlier launcher has left running.
            signals: Grows as signals come. After one the running cells save, and after a second Ctrl-C they die.
            secrets: Environment variables that hand the study's credentials to each cell.
        """
        environment = os.environ | secrets
        self._running = dict.fromkeys(orphans)
        for cell in orphans:
            self._say(f"waiting   {cell}, which an earlier launch left running")
        waiting = list(cells)
        while self._running or (waiting and not signals):
            self._collect_ended(was_signalled=bool(signals))
            if signals.count(signal.SIGINT) > 1:
                self._signal_each_once(signal.SIGKILL)
            elif signals:
                self._signal_each_once(signal.SIGTERM)
            else:
                self._start_what_fits(waiting, environment)
            time.sleep(_POLL_SECONDS)

    def _jobs_that_fit(self, jobs: int, threads: int) -> int:
        cores = _usable_cores()
        limit = max(1, cores // threads)
        reason = f"{cores} cores, and a cell takes {threads}"
        if self._gpus_each and len(self._gpus) // self._gpus_each < limit:
            limit = len(self._gpus) // self._gpus_each
            reason = f"{len(self._gpus)} GPUs, and a cell takes {self._gpus_each}"
        if limit < jobs:
            self._say(f"Running {limit} at a time, not {jobs}: there are {reason}.")
        return min(jobs, limit)

    def _start_what_fits(self, waiting: list[Cell], environment: dict[str, str]) -> None:
        """Start cells in their order, and take them off `waiting`."""
        for cell in list(waiting):
            if len(self._running) >= self._jobs:
                break
            is_running_as_orphan = any(other.run == cell.run for other in self._running)
            if is_running_as_orphan:
                continue
            gpus = self._free_gpus()[: self._gpus_each]
            if len(gpus) < self._gpus_each:
                break
            waiting.remove(cell)
            if not cell.is_done:  # An orphan may have finished by now.
                self._start(cell, gpus, environment)

    def _free_gpus(self) -> list[str]:
        taken: set[str] = set()
        for cell in self._running:
            taken.update(cell.record.get("gpus", []))
        return [gpu for gpu in self._gpus if gpu not in taken]

    def _start(self, cell: Cell, gpus: list[str], environment: dict[str, str]) -> None:
        make_folder(cell.log.parent)
        cell.note({"gpus": gpus})
        if self._gpus:
            environment = environment | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)}
        command = [sys.executable, "-m", _RUNNER_MODULE, str(cell.study.path), cell.variant, str(cell.seed)]
        with cell.log.open("a+b") as log:
            hold_shared_lock(log)  # The cell's processes inherit the lock, and `Cell.is_running` looks for it.
            # In a session of its own, a cell gets Ctrl-C only through the launcher, and so only once.
            self._running[cell] = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        where = f", on GPU {','.join(gpus)}" if gpus else ""
        self._say(f"started   {cell}{where}")

    def _collect_ended(self, was_signalled: bool) -> None:
        for cell, process in list(self._running.items()):
            runner_is_alive = process is not None and process.poll() is None
            if runner_is_alive or cell.is_running:
                continue
            del self._running[cell]
            if process and "exit" not in cell.record:  # The runner itself has died.
                cell.note(cell.record | {"exit": process.returncode, "signalled": was_signalled})
            self._say(f"{_outcome(cell):<10}{cell}")

    def _signal_each_once(self, number: int) -> None:
        for cell in self._running:
            if (cell, number) not in self._signals_sent and self._signal(cell, number):
                self._signals_sent.add((cell, number))

    def _signal(self, cell: Cell, number: int) -> bool:
        """Signal a cell's process group. Returns False for an orphan that has not said that it is on this machine."""
        if process := self._running[cell]:
            _signal_group(process.pid, number)
            return True
        record = cell.record
        if record.get("host") != platform.node() or not record.get("group"):
            return False
        if "exit" not in record:  # Afterwards, the number may be another group's.
            _signal_group(record["group"], number)
        return True


def visible_gpus() -> list[str]:
    """The GPUs that this process may use, as CUDA_VISIBLE_DEVICES would name them. It does not import torch."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return _installed_gpus()
    gpus = []
    for entry in listed.split(","):
        gpu = entry.strip()
        if not (gpu.isdecimal() or gpu.startswith(("GPU-", "MIG-"))):
            break  # CUDA ignores all that follows an invalid entry, such as -1.
        gpus.append(gpu)
    return gpus


def _installed_gpus() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, timeout=60)
    return answer.stdout.split() if answer.returncode == 0 else []


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _outcome(cell: Cell) -> str:
    if cell.is_done:
        return "done"
    return "failed" if cell.failure else "stopped"


def _signal_group(group: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, number)
