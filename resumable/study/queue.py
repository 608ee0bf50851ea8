"""Cells as a Slurm array. A preempted run requeues its own task."""

import shutil
import subprocess
import time
import uuid
from collections.abc import Sequence

from resumable.errors import ResumableError
from resumable.study.attendant import attend
from resumable.study.folder import Cell

_RESERVED = {"array", "job_name", "nodes", "ntasks", "ntasks_per_node", "ntasks_per_gpu", "output", "error"}


def parse_options(options: Sequence[str]) -> dict[str, str | bool]:
    """Of sbatch's long options, such as "time=60" or "exclusive"."""
    parsed: dict[str, str | bool] = {}
    for option in options:
        name, equals, value = option.lstrip("-").partition("=")
        key = name.replace("-", "_")
        if not key.isidentifier() or not value.isprintable():
            raise ResumableError(f"--sbatch takes one of sbatch's long options, as in partition=gpu; not {option!r}.")
        if key in _RESERVED:
            raise ResumableError(f"--sbatch {name} is the study's to set. A cell is one task; for ranks, use torchrun.")
        parsed[key] = value if equals else True
    return parsed


def require_slurm() -> None:
    try:
        import submitit  # noqa: F401
    except ImportError:
        raise ResumableError('--slurm needs submitit. Install resumable with its "slurm" extra.') from None
    if missing := [program for program in ("sbatch", "squeue", "srun") if not shutil.which(program)]:
        raise ResumableError(f"--slurm needs {missing[0]} on the PATH.")


def submit(cells: list[Cell], jobs: int | None, gpus: int | None, options: dict[str, str | bool]) -> str:
    """Returns the array's number."""
    import submitit

    study, name = cells[0].study, f"resumable-{uuid.uuid4().hex[:12]}"
    # Noted first, and by a name of our choosing: a launcher killed right after sbatch has left no job unaccounted for.
    for index, cell in enumerate(cells):
        cell.note({"task": [name, index]})
    try:
        executor = submitit.SlurmExecutor(study.path / "slurm")
        executor.update_parameters(
            job_name=name,
            time=None,  # The partition's own limit, and not submitit's five minutes.
            cpus_per_task=study.threads,
            gpus_per_node=gpus or None,
            array_parallelism=jobs or len(cells),
            stderr_to_stdout=True,
            # A run watches the time limit itself. submitit's warning of it, SIGUSR2, would kill a torchrun.
            additional_parameters={"requeue": True, "signal": "CONT@1", **options},
        )
        path = str(study.path.absolute())
        tasks = executor.map_array(attend, *zip(*((path, cell.variant, cell.seed) for cell in cells), strict=True))
    except submitit.core.utils.FailedJobError as error:
        raise ResumableError(f"Slurm refused the study: {str(error).strip()}") from None
    return tasks[0].job_id.partition("_")[0]


def queued(cells: list[Cell]) -> list[Cell]:
    """Those that are pending or running in Slurm."""
    tasks = {cell: tuple(record["task"]) for cell in cells if "task" in (record := cell.record)}
    if not tasks or not shutil.which("squeue"):
        return []
    names = ",".join({name for name, _ in tasks.values()})
    command = ["squeue", "--noheader", "--all", "--array", f"--name={names}", "--format=%j %K"]
    listing = subprocess.run(command, capture_output=True, text=True)
    if listing.returncode:
        raise ResumableError(f"squeue failed, so it is not known which cells are queued: {listing.stderr.strip()}")
    # submitit makes no array of a single task.
    rows = map(str.split, listing.stdout.splitlines())
    present = {(name, int(index) if index.isdecimal() else 0) for name, index in rows}
    return [cell for cell, task in tasks.items() if task in present]


def wait_for(cells: list[Cell], signals: list[int]) -> None:
    """Until none is queued or running, or one of `signals` has come."""
    began, next_look = time.monotonic(), 0.0
    while not signals:
        if (waited := time.monotonic() - began) >= next_look:
            if not queued(cells) and not any(cell.is_running for cell in cells):
                return
            next_look = waited + min(60, 1 + waited / 20)  # A long wait should not burden the controller.
        time.sleep(0.1)
