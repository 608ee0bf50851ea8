"""One launch of a study: record its design, do the work that is missing, and say how it stands."""

import contextlib
import os
import shutil
import signal
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from resumable.distributed.signals import noting_signals
from resumable.errors import EXIT_PREEMPTED, Busy, ResumableError
from resumable.history.ledger import Ledger
from resumable.history.run_view import read
from resumable.storage.folder_lock import acquire, is_held_elsewhere
from resumable.tools.study import design, secrets, slurm_array
from resumable.tools.study.folder import STUDY_FILE, Cell, Study
from resumable.tools.study.foreign_files import refuse_foreign_files
from resumable.tools.study.local import Pool

Say = Callable[[str], None]

_ENDING_THE_LAUNCHER = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def default_threads(path: Path) -> int:
    """The CPU threads of each cell without --threads: the study's own, or else OMP_NUM_THREADS, or else 1.

    Args:
        path: The study's folder, which need not exist yet.
    """
    if (path / STUDY_FILE).exists():
        return Study.read(path).threads
    inherited = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(inherited)) if inherited.isdecimal() else 1


def run_here(typed: Study, jobs: int, gpus: int | None, say: Say) -> int:
    """Do a study's missing work on this machine.

    Args:
        typed: The study as the user has typed it, with its credentials.
        jobs: How many cells may run at a time.
        gpus: How many GPUs each cell gets. None means one, if there are any.
        say: Shows a line to the user.

    Returns:
        The exit code: 0 if all cells are done, 1 if any has failed, and otherwise 75.
    """
    _check_study(typed)
    _require_programs(typed)
    pool = Pool(jobs, typed.threads, gpus, say)
    with _open_study(typed) as (whole, requested), noting_signals(_ENDING_THE_LAUNCHER) as signals:
        unfinished = [cell for cell in whole.cells if not cell.is_done]
        if queued := slurm_array.queued(unfinished):
            raise ResumableError(
                f"Slurm still has {len(queued)} of the cells. Pass --slurm, or scancel them first.", kind="still_queued"
            )
        missing = [cell for cell in requested.cells if not cell.is_done]
        orphans = [cell for cell in unfinished if cell.is_running]
        pool.run(missing, orphans, signals, secrets.environment(typed))
        return _sum_up(requested.cells, say)


def run_on_slurm(typed: Study, jobs: int | None, gpus: int | None, options: list[str], wait: bool, say: Say) -> int:
    """Submit a study's missing work to Slurm.

    Args:
        typed: The study as the user has typed it, with its credentials.
        jobs: How many cells may run at a time, or None for all.
        gpus: How many GPUs each cell gets, or None to ask for none.
        options: Options for sbatch, such as "partition=gpu".
        wait: Whether to return only when the jobs have ended.
        say: Shows a line to the user.

    Returns:
        The exit code, as `run_here` does. Without `wait`, it is 0.
    """
    _check_study(typed)
    sbatch_options = slurm_array.parse_options(options)
    slurm_array.require_slurm()
    with _open_study(typed) as (_, requested), noting_signals(_ENDING_THE_LAUNCHER) as signals:
        unfinished = [cell for cell in requested.cells if not cell.is_done]
        busy = set(slurm_array.queued(unfinished))
        busy.update(cell for cell in unfinished if cell.is_running)
        if busy:
            say(f"Queued or running already: {len(busy)}.")
        # A cell may have finished while Slurm was asked.
        missing = [cell for cell in unfinished if cell not in busy and not cell.is_done]
        if missing:
            job_id = slurm_array.submit(missing, jobs, gpus, sbatch_options, secrets.environment(typed))
            say(f"Submitted {len(missing)} as job {job_id}.")
        if not wait:
            return 0

        slurm_array.wait_for(unfinished, signals)
        if signals:
            say("The jobs stay with Slurm. scancel makes them save and end.")
        elif lost := [cell for cell in unfinished if "exit" not in cell.record]:
            say(f"Slurm ended {len(lost)} of the cells without a word from them. See {requested.path / 'slurm'}")
        return _sum_up(requested.cells, say)


def _check_study(typed: Study) -> None:
    """Refuse mistakes before anything is written."""
    design.check(typed.command, typed.variants, typed.fork)
    secrets.require_distinct(typed, _read_earlier(typed.path))
    if Ledger(typed.path).last_start:
        raise ResumableError(
            f"{typed.path} holds a run. A study needs a folder of its own, so name another.", kind="run_exists"
        )
    if not typed.fork:
        return
    parents = {cell.filled(typed.fork) for cell in typed.cells if not cell.run.exists()}
    for parent in parents:
        if read(parent).status == "running" and typed.fork_at in ("last", "best"):
            raise ResumableError(
                f"{parent} is running, so cells would fork at different steps. Give --fork-at STEP.",
                kind="parent_running",
            )


def _require_programs(typed: Study) -> None:
    programs = {next(iter(cell.command), "") for cell in typed.cells}
    for program in programs:
        if not shutil.which(program):
            shown = secrets.redactor_for(typed).text(program)
            raise ResumableError(
                f"{shown!r} is not a program that can be run. A study's command gets no shell, so begin it with a "
                "program such as python, or with `env NAME=value` to set a variable.",
                kind="not_a_program",
            )


@contextlib.contextmanager
def _open_study(typed: Study) -> Iterator[tuple[Study, Study]]:
    """Hold the folder's lock, and add this launch to study.json.

    It yields the whole study, with what earlier launches asked for, and this launch's part. Neither holds a credential.
    """
    requested = secrets.hidden(typed)
    lock = acquire(requested.path, lambda: _refuse_takeover(requested.path))
    with contextlib.closing(lock):
        earlier = _read_earlier(requested.path)
        whole = earlier.merged_with(requested, _begun_variants(earlier)) if earlier else requested
        refuse_foreign_files(whole, earlier)
        whole.write()
        yield whole, replace(requested, folders=whole.folders)


def _begun_variants(study: Study) -> set[str]:
    queued = slurm_array.queued([cell for cell in study.cells if not cell.run.exists()])
    started = [cell for cell in study.cells if cell.is_running or cell.run.exists()]
    return {cell.variant for cell in [*queued, *started]}


def _refuse_takeover(path: Path) -> int:
    """Unlike a run, a study's launcher is never taken over, as the two would start the same cells."""
    if is_held_elsewhere(path):
        raise Busy(f"Another machine is running the study in {path}. If that launch was killed, try again in a minute.")
    return 1  # The lock wants the number of a start, and a study counts none.


def _read_earlier(path: Path) -> Study | None:
    """The study that the folder holds already, if any."""
    if not (path / STUDY_FILE).exists():
        return None
    # An earlier release may have stored credentials. They are neither compared nor written again.
    return secrets.hidden(Study.read(path), keep_folders=True)


def _sum_up(cells: list[Cell], say: Say) -> int:
    """Say how the cells stand, and return the launcher's exit code."""
    done = [cell for cell in cells if cell.is_done]
    failed = [cell for cell in cells if cell.failure]
    for cell in failed:
        say(f"FAILED    {cell}: {cell.failure}. See {cell.log}")
    if len(done) == len(cells):
        say(f"{len(done)} of {len(cells)} cells are done. Next: resumable report {cells[0].study.path}")
        return 0
    say(f"{len(done)} of {len(cells)} cells are done, and {len(failed)} failed. The same command takes up the others.")
    return 1 if failed else EXIT_PREEMPTED
