"""One start's readiness for a failure: its mark, its mirror and its watchdog."""

import contextlib
import copy
import os
import threading
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from resumable.devices.traits import is_device_broken
from resumable.distributed.process_group import World
from resumable.errors import EXIT_PREEMPTED, Diverged, Fenced, Preempted, ResumableError, StateGone
from resumable.history.writer import StartFacts
from resumable.lifecycle.checkpointer import Checkpointer, LastStep
from resumable.lifecycle.ending import Failure, requeue
from resumable.lifecycle.launch import Launch
from resumable.lifecycle.options import RunPlan
from resumable.lifecycle.recovery.hand_over import HandOver
from resumable.lifecycle.recovery.mirror import Mirror
from resumable.lifecycle.recovery.rescue import Rescue, Situation
from resumable.lifecycle.recovery.watchdog import Watchdog
from resumable.lifecycle.run_state import RunState
from resumable.lifecycle.stop_requests import Action, Request

CHANGED_OWN_STATE = Request(Action.MIRROR)

_REFUSED_SAVES = ("save_failed", "ranks_differ")  # One rank alone must not write what all together would not.
_LEAST_PATIENCE = 5.0  # With a rank that has not noticed the failure yet.
_LONGEST_LAST_SAVE = 300.0  # Beside a stuck thread, which may hold the device or a lock.


class Report(NamedTuple):
    """What a rescue tells the user: whether the step `is_saved`, and a `text` that says so, or why not."""

    is_saved: bool
    text: str


class Recovery:
    """Keeps the last finished step within reach, and saves it when the start fails. Every rank makes one.

    Args:
        launch: The start's folder and signals.
        world: The ranks.
        state: The run's.
        plan: Says how the ranks hold that.
        checkpointer: Writes it.
        facts: What this rank knows of the start.
        end_run: Ends the run for an error, from the watchdog's thread.
    """

    def __init__(
        self,
        launch: Launch,
        world: World,
        state: RunState,
        plan: RunPlan,
        checkpointer: Checkpointer,
        facts: StartFacts,
        end_run: Callable[[BaseException], BaseException],
    ) -> None:
        self._launch = launch
        self._world = world
        self._state = state
        self._checkpointer = checkpointer
        self._end_run = end_run
        self._is_sharded = plan.is_sharded and world.size > 1
        needs_mirror = world.size > 1 and not (plan.is_sharded or plan.is_rank_independent)
        self._mirror = Mirror(state, world) if needs_mirror else None
        self._has_compared_ranks = False
        self._own_description = copy.deepcopy(facts.description)
        self._facts = world.on_first(lambda: facts)  # Only rank 0 knows all of them.
        self._why_gone: str | None = "no step had finished"
        self.watchdog = Watchdog(
            launch, world, self._end_process, lambda frames: checkpointer.is_writing or plan.has_left_loop(frames)
        )
        if world.rank == 0:
            HandOver(launch.path, facts.number).clear_earlier_starts()

    def mark(self) -> None:
        """Note that the state is whole now, and that the run can come back here until the next update."""
        self._why_gone = "the run was between two steps"
        if self._mirror:
            self._mirror.before_mark()
        self._state.mark()
        self._why_gone = None

    def share_own_state(self, step: int) -> None:
        """After the mark that follows a `step`, bring the mirror up to date. Every rank calls it."""
        if self._world.size > 1 and not self._has_compared_ranks:
            self._has_compared_ranks = True
            self._state.compare_ranks()
        if self._mirror:
            self._mirror.refresh(step)

    def give_up_mark(self, why: str) -> None:
        """Note that the run can no longer go back to the mark. `why` is a clause for the user."""
        self._why_gone = why

    def requests(self) -> set[Request]:
        """What this rank tells the others when they meet."""
        return {CHANGED_OWN_STATE} if self._mirror and self._mirror.wants_refresh() else set()

    def hear_of_change(self) -> None:
        """Note that some rank has asked for `CHANGED_OWN_STATE`."""
        if self._mirror:
            self._mirror.note_change()

    def rescue(self, failure: Failure, last: LastStep) -> Report | None:
        """After a `failure`, save the `last` finished step if there is a need and a way.

        Returns:
            What to tell the user, if anything.
        """
        error = failure.error
        is_beyond_saving = isinstance(error, Diverged | Fenced) or getattr(error, "kind", None) in _REFUSED_SAVES
        step = last.progress.step
        if is_beyond_saving:
            return None
        try:
            saved_step = self._checkpointer.settle(waits_for_ranks=not failure.is_rank_lost)
            if saved_step >= step:
                return None
            if is_device_broken(error):
                raise StateGone("the device has failed")
            if self._why_gone:
                raise StateGone(self._why_gone)
            rescue = Rescue(self._state, self._checkpointer, self._world, self._launch.folder.claim)
            if rescue.save(self._situation(failure, last), self._present_facts, failure.outcome):
                return Report(True, f"The last finished step, {step:,}, has been saved. A resume goes on from there.")
            return None
        except Fenced:
            return None
        except Exception as obstacle:  # The run's own error is the one to raise.
            why = str(obstacle) if isinstance(obstacle, StateGone | ResumableError) else f"saving raised {obstacle!r}"
            who = f"Rank {self._world.rank} could not save" if self._world.rank else "The run could not save"
            text = f"{who} its last finished step, {step:,}, as {why}. A resume goes on from the newest checkpoint."
            return Report(False, self._launch.settings.redactor.text(text))

    def _situation(self, failure: Failure, last: LastStep) -> Situation:
        return Situation(
            last=last,
            mirrored=self._mirror.parts if self._mirror else None if self._is_sharded else [],
            is_sharded=self._is_sharded,
            is_rank_lost=failure.is_rank_lost,
            patience=_LEAST_PATIENCE + 2 * self.watchdog.longest_step,
        )

    def _present_facts(self) -> StartFacts:
        """Rank 0's, with what has changed since the start began."""
        present = self._state.describe()
        changed: dict[str, Any] = {key: each for key, each in present.items() if each != self._own_description.get(key)}
        return self._facts._replace(description={**self._facts.description, **changed})

    def _end_process(self, error: BaseException) -> None:
        code = EXIT_PREEMPTED if isinstance(error, Preempted) else 1
        threading.Timer(_LONGEST_LAST_SAVE, os._exit, [code]).start()
        try:
            clearer = self._end_run(error)
            with contextlib.suppress(OSError):  # Not through logging, whose lock the stuck thread may hold.
                os.write(2, "".join(traceback.format_exception_only(clearer)).encode() if code == 1 else b"")
            self._launch.folder.close()
            requeue(error, self._world)
        finally:
            os._exit(code)
