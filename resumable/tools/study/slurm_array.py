"""Running a study's cells as a Slurm job array. A preempted run requeues its own task."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

from resumable.errors import ResumableError
from resumable.storage.files import create
from resumable.tools.study.folder import Cell

# Long options of sbatch, with underscores in their names. True stands for an option that takes no value.
SbatchOptions = dict[str, str | bool]

_TASK_MODULE = "resumable.tools.study.slurm_task"
_RESERVED = {"array", "job_name", "nodes", "ntasks", "ntasks_per_node", "ntasks_per_gpu", "output", "error", "wrap"}
# Paths and options reach sbatch as arguments, so no text of the user's is ever read by a shell or as a directive.
_SCRIPT = b'#!/bin/bash\nsrun --unbuffered "$@"\n'
_LONGEST_PAUSE_SECONDS = 60  # Between two calls of squeue.
_POLL_SECONDS = 0.1


def parse_options(options: Sequence[str]) -> SbatchOptions:
    """Read the values of --sbatch, and refuse the options that the study sets itself.

    Args:
        options: Long options of sbatch, such as "time=60" or "exclusive".
    """
    parsed: SbatchOptions = {}
    for option in options:
        name, equals, value = option.lstrip("-").partition("=")
        key = name.replace("-", "_")
        if not key.isidentifier() or not value.isprintable():
            raise ResumableError(
                f"--sbatch takes one of sbatch's long options, as in partition=gpu; not {option!r}.",
                kind="bad_sbatch_option",
            )
        if key in _RESERVED:
            raise ResumableError(
                f"--sbatch {name} is set by the study itself, so leave it out. A cell is one task; for several ranks, "
                "begin the command with `resumable run` or torchrun.",
                kind="reserved_sbatch_option",
            )
        parsed[key] = value if equals else True
    return parsed


def require_slurm() -> None:
    """Raise unless Slurm's commands are there."""
    for program in ("sbatch", "squeue", "srun"):
        if not shutil.which(program):
            raise ResumableError(
                f"--slurm needs {program} on the PATH. Launch from a machine that can submit jobs, or leave out "
                "--slurm to run the cells here.",
                kind="missing_program",
            )


def submit(
    cells: list[Cell], jobs: int | None, gpus: int | None, options: SbatchOptions, secrets: dict[str, str]
) -> str:
    """Submit cells as one array, and return its job ID.

    Args:
        cells: Cells of one study, at least one.
        jobs: How many may run at a time, or None for all.
        gpus: How many GPUs each cell gets, or None to ask for none.
        options: The user's options, from `parse_options`.
        secrets: Environment variables that hand the study's credentials to each cell.
    """
    study = cells[0].study
    job_name = f"resumable-{uuid.uuid4().hex[:12]}"
    folder = study.path.absolute() / "slurm"
    script = folder / f"{job_name}.sh"
    listing = folder / f"{job_name}.json"
    create(script, _SCRIPT)
    create(listing, json.dumps([[cell.variant, cell.seed] for cell in cells]).encode())
    # Noted first, and by a name of our choosing: a launcher killed right after sbatch has left no job unaccounted for.
    for index, cell in enumerate(cells):
        cell.note({"task": [job_name, index]})

    defaults: SbatchOptions = {"cpus_per_task": str(study.threads), "requeue": True, "open_mode": "append"}
    if gpus:
        defaults["gpus_per_node"] = str(gpus)
    fixed = {
        "job_name": job_name,
        "array": f"0-{len(cells) - 1}%{jobs or len(cells)}",
        "nodes": "1",
        "output": _log_pattern(folder, job_name),
    }
    # Of two options the later one counts, also if the user's is an abbreviation.
    all_options = defaults | options | _export_option(options, list(secrets)) | fixed
    flags = [_flag(key, value) for key, value in all_options.items()]
    task = [sys.executable, "-m", _TASK_MODULE, str(study.path.absolute()), str(listing)]
    return _sbatch([*flags, str(script), *task], secrets)


def queued(cells: list[Cell]) -> list[Cell]:
    """The cells that are pending or running in Slurm. On a machine without Slurm, there are none.

    Args:
        cells: The cells to ask about.
    """
    tasks = {}
    for cell in cells:
        record = cell.record
        if "task" in record:
            tasks[cell] = tuple(record["task"])
    if not tasks or not shutil.which("squeue"):
        return []
    tasks_in_queue = _squeue({job_name for job_name, _ in tasks.values()})
    return [cell for cell, task in tasks.items() if task in tasks_in_queue]


def wait_for(cells: list[Cell], signals: list[int]) -> None:
    """Return when none of the cells is queued or running, or when a signal has come.

    Args:
        cells: The cells to wait for.
        signals: Grows as signals come.
    """
    began = time.monotonic()
    next_look = 0.0
    while not signals:
        waited = time.monotonic() - began
        if waited >= next_look:
            if not queued(cells) and not any(cell.is_running for cell in cells):
                return
            # The pauses grow, as a long wait should not burden the controller.
            next_look = waited + min(_LONGEST_PAUSE_SECONDS, 1 + waited / 20)
        time.sleep(_POLL_SECONDS)


def _sbatch(arguments: list[str], secrets: dict[str, str]) -> str:
    answer = subprocess.run(["sbatch", *arguments], env=os.environ | secrets, capture_output=True, errors="replace")
    job_id = re.search(r"(?m)^(?:Submitted batch job )?(\d+)", answer.stdout)
    if answer.returncode or not job_id:
        raise ResumableError(
            f"Slurm refused the study: {(answer.stderr or answer.stdout).strip()}\n"
            "Check --sbatch, --threads and --gpus, and repeat the command.",
            kind="slurm_refused",
        )
    return job_id[1]


def _squeue(job_names: set[str]) -> set[tuple[str, int]]:
    """The job's name and the array index of each of these jobs' tasks that Slurm still has."""
    command = ["squeue", "--noheader", "--all", "--array", f"--name={','.join(job_names)}", "--format=%j %K"]
    answer = subprocess.run(command, capture_output=True, text=True)
    if answer.returncode:
        raise ResumableError(
            f"squeue failed, so it is not known which cells are queued: {answer.stderr.strip()}\n"
            "Repeat the command when Slurm answers again. Jobs that it has are not submitted twice.",
            kind="squeue_failed",
        )
    tasks = set()
    for line in answer.stdout.splitlines():
        job_name, index = line.split()
        # A job that an earlier release submitted alone is no array, and has no index.
        tasks.add((job_name, int(index) if index.isdecimal() else 0))
    return tasks


def _flag(key: str, value: str | bool) -> str:
    option = "--" + key.replace("_", "-")
    return option if value is True else f"{option}={value}"


def _log_pattern(folder: Path, job_name: str) -> str:
    """Slurm replaces %j and its like in the whole path, unless that holds a backslash: then it replaces none."""
    if "\\" in str(folder):
        return str(folder / f"{job_name}.out").replace("\\", "\\\\")
    return str(folder / job_name).replace("%", "%%") + "_%a.out"


def _export_option(options: SbatchOptions, variables: list[str]) -> dict[str, str]:
    """An --export that lets `variables` through, where the user's would keep them back."""
    exported = str(options.get("export") or os.environ.get("SBATCH_EXPORT") or "ALL").split(",")
    if not variables or "ALL" in map(str.upper, exported):
        return {}
    kept = [entry for entry in exported if entry.upper() not in ("NONE", "NIL")]
    return {"export": ",".join(kept + variables)}
