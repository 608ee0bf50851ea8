"""All that one start of a run writes: its history and its checkpoints, up to the one that a failure leaves."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from resumable.distributed import launcher_link
from resumable.distributed.process_group import World
from resumable.history.progress import Progress
from resumable.history.writer import HistoryWriter, StartFacts
from resumable.lifecycle.checkpoint_info import CheckpointInfo
from resumable.lifecycle.checkpointer import Checkpointer, LastStep
from resumable.lifecycle.ending import Failure, Outcome
from resumable.lifecycle.launch import Launch
from resumable.lifecycle.options import RunPlan
from resumable.lifecycle.recovery.recovery import Recovery
from resumable.lifecycle.run_state import RunState
from resumable.storage.bundle.index import CheckpointId
from resumable.storage.bundle.retention import Retention


class Start:
    """The writers of one start. Every rank makes one, once the run's state is restored.

    Args:
        launch: The start's folder, and what it found there.
        world: The ranks.
        state: The run's.
        plan: The client's options.
        facts: What there is to say of the start.
        progress: Where it begins.
        end_run: Ends the run for an error, from the watchdog's thread.

    Attributes:
        latest: The checkpoint that was last saved or restored.
    """

    def __init__(
        self,
        launch: Launch,
        world: World,
        state: RunState,
        plan: RunPlan,
        facts: StartFacts,
        progress: Progress,
        end_run: Callable[[BaseException], BaseException],
    ) -> None:
        self.facts = facts
        self.first_step = progress.step
        self.latest = None if facts.goes_back else facts.parent
        claim = launch.folder.claim
        self.history = HistoryWriter(claim, world, launch.console, launch.trackers, plan.saving.log_every, progress)
        retention = Retention(**facts.description["retention"])
        self.checkpointer = Checkpointer(launch, retention, world, self.history, plan.earliest_way_back)
        self.recovery = Recovery(launch, world, state, plan, self.checkpointer, facts, end_run)
        self._launch = launch
        self._world = world
        self._state = state

    def open_history(self, progress: Progress) -> None:
        """Begin the start's segment of the ledger, at some `progress`. Every rank calls it."""
        self._world.on_first(lambda: self.history.open(self.facts, progress, self._launch.folder.begin_writing))

    def has_saved(self, step: int) -> bool:
        """Whether a checkpoint has the state after a `step`, or there is none to have."""
        return step == 0 or (self.latest is not None and self.latest.step == step)

    def save(self, last: LastStep, capture: Callable[[], dict[str, Any]], read_ahead: Callable[[], Any]) -> None:
        """Save in the background. Every rank calls it.

        Args:
            last: The step that has just finished.
            capture: Gives this rank's part of the state.
            read_ahead: Gives a fingerprint of the next batch.
        """
        with self._counted_as_saving():
            checkpoint = CheckpointId(self.facts.number, last.progress.step)
            state = capture()
            last.info["next_batch"] = read_ahead()
            # After reading ahead, as a new epoch can bring the data a new layout.
            info = {**self.facts.description, **self._state.describe(), **last.info}
            is_sound = not last.progress.skips_in_a_row
            self.checkpointer.save(checkpoint, state, info, last.standing, delete_old=is_sound)
            self.latest = checkpoint

    def save_weights(self, weights: dict[str, Any], progress: Progress) -> None:
        """Save this rank's part of the `weights` at some `progress`, for reading only. Every rank calls it."""
        checkpoint = CheckpointId(self.facts.number, progress.step, weights_only=True)
        info = CheckpointInfo(start=checkpoint.start, step=checkpoint.step, seconds=progress.seconds)
        self.checkpointer.save(checkpoint, weights, {**self.facts.description, **info}, None, delete_old=False)

    def wait_for_save(self) -> None:
        """Wait until the last save is committed. Every rank calls it."""
        with self._counted_as_saving():
            self.checkpointer.wait()

    def rescue(self, failure: Failure, last: LastStep) -> None:
        """After a `failure`, save the `last` finished step if that is possible, and tell the user."""
        with self._counted_as_saving():
            report = self.recovery.rescue(failure, last)
        if report:
            failure.error.add_note(report.text)
        if report and report.is_saved:
            launcher_link.report_rescue()
        if report and not report.is_saved:
            self.history.note(report.text)

    def close(self, outcome: Outcome, progress: Progress, scores: Mapping[str, float]) -> None:
        """Record the start's `outcome`, with its `progress` and the `scores` of its weights. It waits for no rank."""
        self.recovery.watchdog.close()
        self.checkpointer.close()
        self.history.close(*outcome, progress, scores)

    @contextlib.contextmanager
    def _counted_as_saving(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.history.count_save(time.perf_counter() - began)
