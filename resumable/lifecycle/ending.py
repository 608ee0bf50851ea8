"""How a start ends: when a run is over, the true cause of an error on every rank, and a place back in the queue."""

import contextlib
import sys
import time
from typing import NamedTuple

import torch.distributed as dist

from resumable.devices.traits import is_device_error
from resumable.distributed import determinism, slurm
from resumable.distributed.process_group import World, is_agreed
from resumable.distributed.signals import BY_CTRL_C
from resumable.errors import Diverged, Hung, Preempted, ResumableError
from resumable.history.ledger import Ledger, report_ending
from resumable.history.progress import Progress
from resumable.lifecycle.check_plan import BY_CHECK
from resumable.lifecycle.options import Limits, ScoreOptions
from resumable.lifecycle.stop_requests import BY_CALL, BY_CLOCK, BY_COMMAND
from resumable.storage.folder_lock import Claim
from resumable.storage.secrets import Redactor

_LONGEST_CAUSE = 10_000  # An error may quote a whole batch, and the ledger's lines have a limit.
_RANK_0_GOES_FIRST = 5.0
_FEW_SKIPS = 5
_LOOKS_FOR_DEAD_RANKS = 10
_SIGNS_OF_LOST_RANK = ("Another rank has died", "Another rank has not answered", "does not answer at all")
_WRONG_DEVICE_FOR_LENGTHS = "'lengths' argument should be a 1D CPU int64 tensor"  # From pack_padded_sequence.
_NEVER_REQUEUED = (BY_COMMAND, BY_CHECK, BY_CTRL_C)
# Whatever the job's record says, these ask Slurm for another turn.
_ALWAYS_REQUEUED = (BY_CALL, BY_CLOCK, "SIGUSR1", "SIGUSR2")


class Outcome(NamedTuple):
    """How a start has ended.

    Args:
        status: "completed", "early_stopped", "preempted", "pruned", "interrupted" or "failed".
        cause: Why, as a clause for the user.
    """

    status: str
    cause: str


class Failure(NamedTuple):
    """An error that has ended a start.

    Args:
        outcome: What the ledger says of it.
        error: The one to raise, which may be clearer than the one that was caught.
        is_rank_lost: Whether another rank is dead, or cannot be reached.
    """

    outcome: Outcome
    error: BaseException
    is_rank_lost: bool = False


def finished(progress: Progress, limits: Limits, scoring: ScoreOptions, was_stopped: bool) -> Outcome | None:
    """Decide whether a run is over.

    Args:
        progress: Where it is.
        limits: How far it may go.
        scoring: Its early stopping.
        was_stopped: Whether the script has asked it to stop.
    """
    if limits.epochs and progress.epoch >= limits.epochs:
        return Outcome("completed", f"it reached epochs={limits.epochs}")
    if limits.max_steps and progress.step >= limits.max_steps:
        return Outcome("completed", f"it reached max_steps={limits.max_steps}")
    if scoring.early_stop and scoring.early_stop.has_run_out(progress):
        return Outcome("early_stopped", f"{scoring.monitor} last improved at step {progress.improved_step:,}")
    if was_stopped:
        return Outcome("early_stopped", "run.stop() was called")
    return None


def has_ended_diverged(progress: Progress, limits: Limits) -> bool:
    """Whether a run has ended, at this `progress`, on too many skipped steps for its `limits`.

    One that ends while it is skipping never reaches max_skips. But a few skips may be only bad luck.
    """
    if not progress.updates:
        return progress.skips_in_a_row > 0
    return progress.skips_in_a_row >= max(_FEW_SKIPS, limits.max_skips // 10)


def divergence(progress: Progress, last_cause: str | None) -> Diverged:
    """The error for a run that has skipped too many steps up to `progress`, the last for `last_cause` if known."""
    skipped = progress.skips_in_a_row
    why = f", the last because {last_cause}" if last_cause else ""
    return Diverged(
        f"Training diverged: {skipped} steps in a row were skipped, from step {progress.step - skipped + 1:,} to "
        f"{progress.step:,}{why}. rs.read(path).skips names their samples. To retry from a checkpoint before them with "
        'a lower learning rate: Run(..., resume=STEP, may_change=["lr"]). With spike_guard=rs.SpikeGuard(), a '
        "run goes back by itself. If so many skips are expected, raise max_skips."
    )


def is_failure(error: BaseException | None) -> bool:
    """Whether leaving a run with `error` is not its proper end. `sys.exit(0)` is one."""
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


def explain_failure(
    error: BaseException,
    claim: Claim,
    start: int,
    world: World,
    redactor: Redactor,
    writes_ledger: bool,
    is_beside_stuck_thread: bool,
) -> Failure:
    """Find out what has ended a start, and leave no rank waiting.

    Args:
        error: What this rank has seen.
        claim: The start's claim on the folder, through which ranks tell each other the cause.
        start: The start's number.
        world: The ranks.
        redactor: Hides secrets in the cause.
        writes_ledger: Whether this rank will record the outcome anyway.
        is_beside_stuck_thread: Whether the watchdog calls it, as the training thread cannot.
    """
    to_raise = _clearer(error, world)
    outcome = _outcome_of(error, to_raise)
    outcome = Outcome(outcome.status, redactor.text(outcome.cause)[:_LONGEST_CAUSE])
    if is_agreed(error):
        return Failure(outcome, to_raise)

    if world.size > 1 or (outcome.status == "preempted" and not writes_ledger):
        with contextlib.suppress(Exception):  # The storage may be what failed, and that error is the one to see.
            is_own_fault = is_device_error(error)
            if outcome.status == "failed" and not is_own_fault and (report := Ledger(claim.run).reported_ending(start)):
                outcome = Outcome(report["status"], report["cause"])
                if outcome.status == "preempted":
                    to_raise = Preempted(outcome.cause)
                elif _is_broken_connection(error):  # That is all that this rank has seen of the other's ending.
                    to_raise = ResumableError(outcome.cause, kind="other_rank_failed")
                else:  # The script may catch it, and must do so whichever rank was the first.
                    to_raise.add_note(f"Another rank had failed first: {outcome.cause}")
            else:
                # Only before writing. A rank 0 that leaves before the first step takes the claim with it.
                claim.require_intact()
                if outcome.status == "failed":
                    outcome = Outcome("failed", f"rank {world.rank}: {outcome.cause}")
                report_ending(claim.run, start, world.rank, *outcome)
    if world.size > 1 and not is_beside_stuck_thread:
        world.leave()
    return Failure(outcome, to_raise, is_rank_lost=any(sign in outcome.cause for sign in _SIGNS_OF_LOST_RANK))


def requeue(error: BaseException | None, world: World) -> None:
    """Ask Slurm for another turn, if `error` calls for one. It is the last thing that each rank of the `world` does.

    No rank exits before rank 0 has asked, as `srun -K` kills all tasks when the first exits with an error code.
    """
    if isinstance(error, Preempted) and error.cause not in _NEVER_REQUEUED and slurm.in_job():
        is_alone = world.rank > 0 and not is_agreed(error)
        if is_alone:  # Rank 0 may not have heard. If it has requeued the job by then, asking again does nothing.
            time.sleep(_RANK_0_GOES_FIRST)
        if (world.rank == 0 or is_alone) and (message := slurm.requeue(asked=error.cause in _ALWAYS_REQUEUED)):
            with contextlib.suppress(OSError):
                print(message, file=sys.stderr, flush=True)
    if isinstance(error, Preempted | Diverged) and is_agreed(error):
        with contextlib.suppress(RuntimeError):  # A rank that has died meanwhile is no reason to end otherwise.
            world.gather(None)


def _outcome_of(error: BaseException, clearer: BaseException) -> Outcome:
    if isinstance(error, Preempted):
        return Outcome("preempted", error.cause)
    if isinstance(error, KeyboardInterrupt):
        return Outcome("interrupted", BY_CTRL_C)
    if any(kind.__name__ == "TrialPruned" for kind in type(error).__mro__):  # By name, as Optuna is no dependency.
        return Outcome("pruned", "Optuna pruned the trial")
    return Outcome("failed", f"{type(error).__name__}: {error}" if clearer is error else str(clearer))


def _dead_ranks(world: World) -> list[int]:
    """Those on this machine. A process closes its connections a moment before it counts as ended."""
    for _ in range(_LOOKS_FOR_DEAD_RANKS):
        if dead := [rank for rank in range(world.size) if world.is_seen_dead(rank)]:
            return dead
        time.sleep(0.005)
    return []


def _clearer(error: BaseException, world: World) -> BaseException:
    if is_device_error(error):  # Also where NCCL reports it, it is this rank's own.
        return error
    if isinstance(error, Hung):
        return ResumableError(str(error), kind="hung")
    if _WRONG_DEVICE_FOR_LENGTHS in str(error):
        error.add_note('To leave a part of each batch on the CPU, name it: rs.Loader(..., keep_on_host=["lengths"]).')
    if advice := determinism.advice(error):
        return ResumableError(advice, kind="not_deterministic")
    if _is_broken_connection(error):
        has_hung = "timed out" in str(error).lower() or "timeout" in str(error).lower()
        what = f"has not answered within timeout={world.timeout:g}s" if has_hung else "has died, or cannot be reached"
        gone = "".join(f" Rank {rank} is gone." for rank in _dead_ranks(world))
        return ResumableError(
            f"Another rank {what}.{gone} Start the job again to resume. If that happens again, "
            "check that all ranks make the same calls: of run.validate(), and of a sharded model's layers.",
            kind="rank_lost",
        )
    return error


def _is_broken_connection(error: BaseException) -> bool:
    return isinstance(error, dist.DistError) or (type(error) is RuntimeError and "gloo/transport" in str(error))
