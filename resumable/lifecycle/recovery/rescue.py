"""Saving the last finished step after an error, with no collective, as other ranks may be dead or stuck.

Each rank first takes back its own half of the step in progress. What follows depends on who holds the state.

- If every rank has the whole model, one rank writes all of it: rank 0, or any other if rank 0 is gone. The little that
  only another rank has comes from the mirror, or else from that rank through a file.
- If the model is sharded, each rank writes its part, so all must be alive.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from resumable.distributed.process_group import World
from resumable.errors import StateGone
from resumable.history.ledger import Ledger
from resumable.history.writer import StartFacts
from resumable.lifecycle.checkpointer import Checkpointer, LastStep
from resumable.lifecycle.recovery.hand_over import HandOver
from resumable.lifecycle.run_state import RunState
from resumable.storage.folder_lock import Claim, succeed

_RANK_0_IS_SAVING = "rank-0.saving"
_RANK_0_IS_DONE = "rank-0.done"
_LONGEST_SAVE = 1800.0


class Situation(NamedTuple):
    """What a rank knows when the run has failed.

    Args:
        last: The last finished step.
        mirrored: Every rank's own state at that step, if this rank has it. Empty if no rank has any.
        is_sharded: Whether no rank has the whole model.
        is_rank_lost: Whether another rank is dead or cannot be reached.
        patience: The seconds within which a live rank will have noticed the failure.
    """

    last: LastStep
    mirrored: list[bytes] | None
    is_sharded: bool
    is_rank_lost: bool
    patience: float


class Rescue:
    """One rank's share in saving a failed run.

    Args:
        state: The run's.
        checkpointer: Writes it.
        world: The ranks.
        claim: The start's claim on the run's folder.
    """

    def __init__(self, state: RunState, checkpointer: Checkpointer, world: World, claim: Claim) -> None:
        self._state = state
        self._checkpointer = checkpointer
        self._world = world
        self._claim = claim
        self._files = HandOver(claim.run, claim.number)

    def save(self, situation: Situation, describe: Callable[[], StartFacts], ending: tuple[str, str]) -> bool:
        """Save the marked step, or help another rank to.

        Args:
            situation: What this rank knows.
            describe: Gives the start's facts, once its state has been captured.
            ending: The status and the cause, for the ledger.

        Returns:
            Whether this rank has committed the checkpoint.

        Raises:
            StateGone: The step cannot be saved, as far as this rank can tell.
        """
        self._claim.require_intact()
        if situation.is_sharded and situation.is_rank_lost:
            raise StateGone("the model is sharded, and a rank has been lost with its part")
        with contextlib.ExitStack() as undo:
            if self._world.rank == 0 and self._world.size > 1:
                self._files.leave(_RANK_0_IS_SAVING)
                undo.callback(self._files.leave, _RANK_0_IS_DONE)
            self._rewind(situation, undo)
            if self._world.rank == 0:
                state = self._capture(situation)
                self._checkpointer.save_alone(situation.last, state, describe().description, situation.is_sharded)
                return True
            if situation.is_sharded:
                self._checkpointer.hand_in_alone(situation.last, self._state.capture_shards())
            if self._has_rank_0_saved(situation) or situation.is_sharded:
                return False
            return self._save_for_rank_0(situation, describe, ending)

    def _rewind(self, situation: Situation, undo: contextlib.ExitStack) -> None:
        """Take back the step in progress, and tell the other ranks what they may need of this one."""
        own_part = _own_part(situation, self._world.rank)
        try:
            self._state.rewind(undo)
            if situation.mirrored != [] and not situation.is_rank_lost:
                self._files.leave(own_part, self._state.pack_own())
        except StateGone:
            if self._world.size > 1:
                self._files.leave(own_part)  # So that no rank waits for it.
            raise

    def _capture(self, situation: Situation) -> dict[str, Any]:
        own_parts = self._collect_own_parts(situation) if situation.mirrored is None else situation.mirrored
        return self._state.capture_alone(situation.last.progress, own_parts)

    def _collect_own_parts(self, situation: Situation) -> list[bytes]:
        if situation.is_rank_lost:
            raise StateGone("the rank that was lost had state of its own, and no other had an up-to-date copy")
        names = [_own_part(situation, rank) for rank in range(self._world.size)]
        self._files.wait_for(lambda: self._files.names().issuperset(names), situation.patience)
        present = self._files.names()
        parts = [self._files.read(name) if name in present else b"" for name in names]
        if not all(parts):
            raise StateGone(f"rank {parts.index(b'')} could not give its part of the state")
        return parts

    def _has_rank_0_saved(self, situation: Situation) -> bool:
        """Wait for rank 0, also because a launcher may end all ranks as soon as one has exited."""

        def is_over() -> bool:
            return self._world.is_seen_dead(0) or _RANK_0_IS_DONE in self._files.names()

        def has_ended() -> bool:  # With nothing to save, it leaves no file.
            return Ledger(self._claim.run).has_stop_record(self._claim.number)

        self._files.wait_for(
            lambda: is_over() or has_ended() or _RANK_0_IS_SAVING in self._files.names(), situation.patience
        )
        if _RANK_0_IS_SAVING in self._files.names():
            self._files.wait_for(is_over, _LONGEST_SAVE)
        # Rank 0 may not have got the last message of a step that this rank has finished.
        least = situation.last.progress.step - int(_RANK_0_IS_DONE in self._files.names())
        return self._checkpointer.newest_committed_step() >= least

    def _save_for_rank_0(
        self, situation: Situation, describe: Callable[[], StartFacts], ending: tuple[str, str]
    ) -> bool:
        """The first rank to claim the next start's number writes the checkpoint, as a start that takes no step."""
        state = self._capture(situation)
        lease = succeed(self._claim)
        if lease is None:
            next_start = self._claim.number + 1
            self._files.wait_for(lambda: Ledger(self._claim.run).has_stop_record(next_start), situation.patience)
            return False
        with contextlib.closing(lease):
            self._checkpointer.save_as_successor(situation.last, state, describe(), lease, ending)
        return True


def _own_part(situation: Situation, rank: int) -> str:
    moment = "before-validation" if situation.last.info["owes_validation"] else "end"
    return f"rank-{rank}.step-{situation.last.progress.step}-{moment}.state"
