"""Leaving a run early: the true cause on every rank, and no rank left waiting."""

import contextlib
import sys
from pathlib import Path

import torch.distributed as dist

from resumable.cluster import environment, slurm
from resumable.cluster.world import World, is_agreed
from resumable.errors import Preempted, ResumableError
from resumable.ledger import Ledger, report_ending
from resumable.probe import BY_CHECK
from resumable.redaction import Redactor
from resumable.watch import BY_COMMAND, WANTS_REQUEUE


def depart(
    error: BaseException, run: Path, start: int, world: World, redactor: Redactor, is_recorded: bool
) -> tuple[str, str, BaseException]:
    """The run's status and its cause, and the error to raise. `is_recorded` says that this rank writes the ledger."""
    raised = _clearer(error, world)
    if isinstance(error, Preempted):
        status, cause = "preempted", error.cause
    elif isinstance(error, KeyboardInterrupt):
        status, cause = "interrupted", "Ctrl-C"
    else:
        status, cause = "failed", f"{type(error).__name__}: {error}" if raised is error else str(raised)
    cause = redactor.text(cause)
    alone = world.size > 1 and not is_agreed(error)
    if alone or (status == "preempted" and not is_recorded and not is_agreed(error)):
        with contextlib.suppress(Exception):  # The storage may be what failed, and that error is the one to see.
            # All that this rank saw of another's ending is a broken connection.
            if status == "failed" and (report := Ledger(run).reported_ending(start)):
                status, cause = report["status"], report["cause"]
                raised = Preempted(cause) if status == "preempted" else ResumableError(cause)
            else:
                cause = f"rank {world.rank}: {cause}" if status == "failed" else cause
                report_ending(run, start, world.rank, status, cause)
    if alone:
        World.leave()
    return status, cause, raised


def requeue(error: BaseException | None) -> None:
    if isinstance(error, Preempted) and error.cause not in (BY_COMMAND, BY_CHECK, "Ctrl-C"):
        message = slurm.requeue(asked=error.cause in WANTS_REQUEUE)
        if message:
            print(message, file=sys.stderr)


def _clearer(error: BaseException, world: World) -> BaseException:
    if advice := environment.advice(error):
        return ResumableError(advice)
    if isinstance(error, dist.DistError) or (type(error) is RuntimeError and "gloo/transport" in str(error)):
        hung = "timed out" in str(error).lower() or "timeout" in str(error).lower()
        what = f"has not answered within timeout={world.timeout:g}s" if hung else "has died, or cannot be reached"
        return ResumableError(
            f"Another rank {what}. Start the job again to resume from its last bundle. "
            "Otherwise, all ranks must make the same calls: of run.validate(), and of a sharded model's layers."
        )
    return error
