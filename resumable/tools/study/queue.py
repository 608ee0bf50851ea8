"""Cells as a Slurm array. A preempted run requeues its own task."""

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

_RESERVED = {"array", "job_name", "nodes", "ntasks", "ntasks_per_node", "ntasks_per_gpu", "output", "error", "wrap"}
# Paths and options reach sbatch as arguments, so no text of the user's is ever read by a shell or as a directive.
_SCRIPT = b'#!/bin/bash\nsrun --unbuffered "$@"\n'


def parse_options(options: Sequence[str]) -> dict[str, str | bool]:
    """Of sbatch's long options, such as "time=60" or "exclusive"."""
    parsed: dict[str, str | bool] = {}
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
                f"--sbatch {name} is the study's to set. A cell is one task; for ranks, use torchrun.",
                kind="reserved_sbatch_option",
            )
        parsed[key] = value if equals else True
    return parsed


def require_slurm() -> None:
    """Raise unless Slurm's commands are there."""
    if missing := [program for program in ("sbatch", "squeue", "srun") if not shutil.which(program)]:
        raise ResumableError(f"--slurm needs {missing[0]} on the PATH.", kind="missing_program")


def submit(
    cells: list[Cell], jobs: int | None, gpus: int | None, options: dict[str, str | bool], secrets: dict[str, str]
) -> str:
    """Submit cells as one array, and return its number.

    Args:
        cells: Of one study.
        jobs: How many may run at a time, or None for all.
        gpus: Of each cell.
        options: The user's, from `parse_options`.
        secrets: Environment variables that hand the study's credentials to each cell.
    """
    study = cells[0].study
    name = f"resumable-{uuid.uuid4().hex[:12]}"
    folder = study.path.absolute() / "slurm"
    script = folder / f"{name}.sh"
    listing = folder / f"{name}.json"
    create(script, _SCRIPT)
    create(listing, json.dumps([[cell.variant, cell.seed] for cell in cells]).encode())
    # Noted first, and by a name of our choosing: a launcher killed right after sbatch has left no job unaccounted for.
    for index, cell in enumerate(cells):
        cell.note({"task": [name, index]})

    defaults: dict[str, str | bool] = {"cpus_per_task": str(study.threads), "requeue": True, "open_mode": "append"}
    if gpus:
        defaults["gpus_per_node"] = str(gpus)
    array = f"0-{len(cells) - 1}%{jobs or len(cells)}"
    fixed = {"job_name": name, "array": array, "nodes": "1", "output": _log_pattern(folder, name)}
    # Of two options the later one counts, also if the user's is an abbreviation.
    chosen = defaults | options | _export(options, list(secrets)) | fixed
    flags = [_flag(key, value) for key, value in chosen.items()]
    task = [sys.executable, "-m", "resumable.tools.study.task", str(study.path.absolute()), str(listing)]
    answer = subprocess.run(
        ["sbatch", *flags, str(script), *task], env=os.environ | secrets, capture_output=True, errors="replace"
    )
    number = re.search(r"(?m)^(?:Submitted batch job )?(\d+)", answer.stdout)
    if answer.returncode or not number:
        raise ResumableError(
            f"Slurm refused the study: {(answer.stderr or answer.stdout).strip()}", kind="slurm_refused"
        )
    return number[1]


def _flag(key: str, value: str | bool) -> str:
    option = "--" + key.replace("_", "-")
    return option if value is True else f"{option}={value}"


def _log_pattern(folder: Path, name: str) -> str:
    """Slurm replaces %j and its like in the whole path, unless that holds a backslash: then it replaces none."""
    if "\\" in str(folder):
        return str(folder / f"{name}.out").replace("\\", "\\\\")
    return str(folder / name).replace("%", "%%") + "_%a.out"


def _export(options: dict[str, str | bool], variables: list[str]) -> dict[str, str]:
    """An --export that lets `variables` through, where the user's would keep them back."""
    listed = str(options.get("export") or os.environ.get("SBATCH_EXPORT") or "ALL").split(",")
    if not variables or "ALL" in map(str.upper, listed):
        return {}
    kept = [entry for entry in listed if entry.upper() not in ("NONE", "NIL")]
    return {"export": ",".join(kept + variables)}


def queued(cells: list[Cell]) -> list[Cell]:
    """Those that are pending or running in Slurm."""
    tasks = {cell: tuple(record["task"]) for cell in cells if "task" in (record := cell.record)}
    if not tasks or not shutil.which("squeue"):
        return []
    names = ",".join({name for name, _ in tasks.values()})
    command = ["squeue", "--noheader", "--all", "--array", f"--name={names}", "--format=%j %K"]
    listing = subprocess.run(command, capture_output=True, text=True)
    if listing.returncode:
        raise ResumableError(
            f"squeue failed, so it is not known which cells are queued: {listing.stderr.strip()}", kind="squeue_failed"
        )
    # A job that an earlier release submitted alone is no array, and has no index.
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
