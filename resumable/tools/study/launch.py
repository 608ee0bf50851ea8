"""One launch of a study: record its design, do the work that is missing, and say how it stands."""

import contextlib
import os
import shutil
import signal
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from resumable.errors import EXIT_PREEMPTED, Busy, ResumableError
from resumable.history.ledger import Ledger
from resumable.history.run_view import read
from resumable.storage.folder_lock import acquire, is_held_elsewhere
from resumable.tools.study import design, ownership, queue, secrets
from resumable.tools.study.folder import FILE, Cell, Study
from resumable.tools.study.local import Pool

Say = Callable[[str], None]


def default_threads(path: Path) -> int:
    if (path / FILE).exists():
        return Study.read(path).threads
    inherited = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(inherited)) if inherited.isdecimal() else 1


def run_here(typed: Study, jobs: int, gpus: int | None, say: Say) -> int:
    """Do a study's missing work on this machine, and return the exit code.

    Args:
        typed: The study as the user has typed it, with its credentials.
        jobs: How many cells may run at a time.
        gpus: Of each cell. None means one, if there are any.
        say: Shows a line.
    """
    _check(typed)
    for program in {next(iter(cell.command), "") for cell in typed.cells}:
        if not shutil.which(program):
            shown = secrets.redactor_for(typed).text(program)
            raise ResumableError(
                f"{shown!r} is not a program that can be run. A study's command gets no shell.", kind="not_a_program"
            )
    pool = Pool(jobs, typed.threads, gpus, say)
    with _holding(typed) as (study, wanted), _noting_signals() as signals:
        unfinished = [cell for cell in study.cells if not cell.is_done]
        if queued := queue.queued(unfinished):
            raise ResumableError(
                f"Slurm still has {len(queued)} of the cells. Pass --slurm, or scancel them first.", kind="still_queued"
            )
        missing = [cell for cell in wanted.cells if not cell.is_done]
        orphans = [cell for cell in unfinished if cell.is_running]
        pool.run(missing, orphans, signals, secrets.environment(typed))
        return _sum_up(wanted.cells, say)


def run_on_slurm(typed: Study, jobs: int | None, gpus: int | None, options: list[str], wait: bool, say: Say) -> int:
    """Submit a study's missing work to Slurm, and return the exit code.

    Args:
        typed: The study as the user has typed it, with its credentials.
        jobs: How many cells may run at a time, or None for all.
        gpus: Of each cell.
        options: For sbatch, such as "partition=gpu".
        wait: Whether to return only when the jobs have ended.
        say: Shows a line.
    """
    _check(typed)
    parsed = queue.parse_options(options)
    queue.require_slurm()
    with _holding(typed) as (_, wanted), _noting_signals() as signals:
        cells = [cell for cell in wanted.cells if not cell.is_done]
        busy = {*queue.queued(cells), *(cell for cell in cells if cell.is_running)}
        if busy:
            say(f"Queued or running already: {len(busy)}.")
        # A cell may have finished while Slurm was asked.
        if missing := [cell for cell in cells if cell not in busy and not cell.is_done]:
            array = queue.submit(missing, jobs, gpus, parsed, secrets.environment(typed))
            say(f"Submitted {len(missing)} as job {array}.")
        if not wait:
            return 0
        queue.wait_for(cells, signals)
        if signals:
            say("The jobs stay with Slurm. scancel makes them save and end.")
        elif lost := [cell for cell in cells if "exit" not in cell.record]:
            say(f"Slurm ended {len(lost)} of the cells without a word from them. See {wanted.path / 'slurm'}")
        return _sum_up(wanted.cells, say)


def _check(wanted: Study) -> None:
    design.check(wanted.command, wanted.variants, wanted.fork)
    secrets.require_distinct(wanted, _stored(wanted.path))
    if Ledger(wanted.path).last_start:
        raise ResumableError(f"{wanted.path} holds a run. A study needs a folder of its own.", kind="run_exists")
    if wanted.fork:
        for parent in {cell.filled(wanted.fork) for cell in wanted.cells if not cell.run.exists()}:
            if read(parent).status == "running" and wanted.fork_at in ("last", "best"):
                raise ResumableError(
                    f"{parent} is running, so cells would fork at different steps. Give --fork-at STEP.",
                    kind="parent_running",
                )


@contextlib.contextmanager
def _holding(typed: Study) -> Iterator[tuple[Study, Study]]:
    """The whole study, with what earlier launches asked for, and this launch's part. Neither holds a credential."""
    wanted = secrets.hidden(typed)
    with contextlib.closing(acquire(wanted.path, lambda: _vet(wanted.path))):
        study = wanted
        if earlier := _stored(wanted.path):
            busy = queue.queued([cell for cell in earlier.cells if not cell.run.exists()])
            begun = {cell.variant for cell in earlier.cells if cell.is_running or cell.run.exists()}
            study = earlier.extended(wanted, begun | {cell.variant for cell in busy})
        ownership.require_room(study, earlier)
        study.write()
        yield study, replace(wanted, folders=study.folders)


def _vet(path: Path) -> int:
    """A study's launcher is never taken over, as the two would start the same cells."""
    if is_held_elsewhere(path):
        raise Busy(f"Another machine is running the study in {path}. If that launch was killed, try again in a minute.")
    return 1


def _stored(path: Path) -> Study | None:
    """An earlier release may have stored credentials. They are neither compared nor written again."""
    return secrets.hidden(Study.read(path), keep_folders=True) if (path / FILE).exists() else None


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    received: list[int] = []
    with contextlib.ExitStack() as undo:
        for ending in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal.getsignal(ending) != signal.SIG_IGN:  # What nohup has turned off stays off.
                before = signal.signal(ending, lambda number, frame: received.append(number))
                undo.callback(signal.signal, ending, before)
        yield received


def _sum_up(cells: list[Cell], say: Say) -> int:
    done, failed = sum(cell.is_done for cell in cells), [cell for cell in cells if cell.failure]
    for cell in failed:
        say(f"FAILED    {cell}: {cell.failure}. See {cell.log}")
    if done == len(cells):
        say(f"{done} of {done} cells are done. Next: resumable report {cells[0].study.path}")
        return 0
    say(f"{done} of {len(cells)} cells are done, and {len(failed)} failed. The same command takes up the others.")
    return 1 if failed else EXIT_PREEMPTED
