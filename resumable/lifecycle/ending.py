"""Leaving a run early: the true cause on every rank, and no rank left waiting."""

import contextlib
import sys
import time

import torch.distributed as dist

from resumable.distributed import determinism, slurm
from resumable.distributed.process_group import World, is_agreed
from resumable.distributed.signals import BY_CTRL_C
from resumable.errors import Diverged, Preempted, ResumableError
from resumable.history.ledger import Ledger, report_ending
from resumable.lifecycle.check_plan import BY_CHECK
from resumable.lifecycle.stop_requests import BY_COMMAND, WANTS_REQUEUE
from resumable.storage.folder_lock import Claim
from resumable.storage.secrets import Redactor

_LONGEST_CAUSE = 10_000  # An error may quote a whole batch, and the ledger's lines have a limit.
_RANK_0_GOES_FIRST = 5.0


def depart(
    error: BaseException, claim: Claim, start: int, world: World, redactor: Redactor, is_recorded: bool
) -> tuple[str, str, BaseException]:
    """The run's status and its cause, and the error to raise. `is_recorded` says that this rank writes the ledger."""
    raised = _clearer(error, world)
    if isinstance(error, Preempted):
        status, cause = "preempted", error.cause
    elif isinstance(error, KeyboardInterrupt):
        status, cause = "interrupted", BY_CTRL_C
    elif _is_pruned_trial(error):
        status, cause = "pruned", "Optuna pruned the trial"
    else:
        status, cause = "failed", f"{type(error).__name__}: {error}" if raised is error else str(raised)
    cause = redactor.text(cause)[:_LONGEST_CAUSE]
    alone = world.size > 1 and not is_agreed(error)
    if alone or (status == "preempted" and not is_recorded and not is_agreed(error)):
        with contextlib.suppress(Exception):  # The storage may be what failed, and that error is the one to see.
            claim.require_intact()
            # All that this rank saw of another's ending is a broken connection.
            if status == "failed" and (report := Ledger(claim.run).reported_ending(start)):
                status, cause = report["status"], report["cause"]
                raised = Preempted(cause) if status == "preempted" else ResumableError(cause, kind="other_rank_failed")
            else:
                cause = f"rank {world.rank}: {cause}" if status == "failed" else cause
                report_ending(claim.run, start, world.rank, status, cause)
    if alone:
        World.leave()
    return status, cause, raised


def requeue(error: BaseException | None, world: World) -> None:
    """The last thing that a run does, on every rank: ask Slurm for another turn, if `error` calls for one.

    No rank exits before rank 0 has done so, as `srun -K` kills all tasks when the first exits with an error code.
    """
    if isinstance(error, Preempted) and error.cause not in (BY_COMMAND, BY_CHECK, BY_CTRL_C) and slurm.in_job():
        is_alone = world.rank > 0 and not is_agreed(error)
        if is_alone:  # Rank 0 may not have heard. If it has requeued the job by then, this does nothing.
            time.sleep(_RANK_0_GOES_FIRST)
        if (world.rank == 0 or is_alone) and (message := slurm.requeue(asked=error.cause in WANTS_REQUEUE)):
            with contextlib.suppress(OSError):
                print(message, file=sys.stderr, flush=True)
    if isinstance(error, Preempted | Diverged) and is_agreed(error):
        with contextlib.suppress(RuntimeError):  # A rank that has died meanwhile is no reason to end otherwise.
            world.gather(None)


def _is_pruned_trial(error: BaseException) -> bool:
    """Known by name, as Optuna is no dependency."""
    return any(kind.__name__ == "TrialPruned" for kind in type(error).__mro__)


def _clearer(error: BaseException, world: World) -> BaseException:
    if advice := determinism.advice(error):
        return ResumableError(advice, kind="not_deterministic")
    if isinstance(error, dist.DistError) or (type(error) is RuntimeError and "gloo/transport" in str(error)):
        hung = "timed out" in str(error).lower() or "timeout" in str(error).lower()
        what = f"has not answered within timeout={world.timeout:g}s" if hung else "has died, or cannot be reached"
        return ResumableError(
            f"Another rank {what}. Start the job again to resume from its last bundle. "
            "Otherwise, all ranks must make the same calls: of run.validate(), and of a sharded model's layers.",
            kind="rank_lost",
        )
    return error
