"""Saving in the background. Each rank writes its part in a thread, and rank 0's thread commits and then prunes."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from resumable import garbage_collection
from resumable.devices.traits import has_streams
from resumable.distributed.process_group import World
from resumable.errors import ResumableError, StateGone
from resumable.history.checkpoints import Checkpoints
from resumable.history.ledger import readable
from resumable.history.progress import Progress
from resumable.history.writer import HistoryWriter, StartFacts
from resumable.lifecycle.checkpoint_info import CheckpointInfo
from resumable.lifecycle.kept_checkpoints import KeptCheckpoints
from resumable.lifecycle.launch import Launch
from resumable.storage.bundle import manifest
from resumable.storage.bundle.index import CheckpointId
from resumable.storage.bundle.retention import Retention, Standing
from resumable.storage.bundle.snapshot import Snapshot
from resumable.storage.bundle.writer import Part, Receipt, collect, commit, hand_in, require_whole
from resumable.storage.folder_lock import Lease
from resumable.storage.retry import is_storage_fault, with_retries

T = TypeVar("T")

# Seconds that a failing run waits for the other ranks' parts of a save.
_LAST_WAIT = 5.0
_LONGEST_WAIT_FOR_SHARDS = 300.0  # In a save after a failure, from ranks that have just been heard from.


class LastStep(NamedTuple):
    """A finished step that is to be saved.

    Args:
        progress: The counters after it.
        info: For the manifest.
        standing: Of its monitored score, if it has one.
    """

    progress: Progress
    info: CheckpointInfo
    standing: Standing | None


class _Save(NamedTuple):
    """One checkpoint on its way to the disk."""

    checkpoint: CheckpointId
    folder: Path
    part: Part
    writers: list[int]  # The ranks that write a part.
    info: dict[str, Any]
    to_delete: list[CheckpointId]  # Once it is committed.
    began: float


class Checkpointer:
    """Writes a start's checkpoints, one at a time. Every rank makes one.

    Args:
        launch: The start's folder, and what it found there.
        retention: Which checkpoints to keep.
        world: The ranks.
        history: Must be durable up to a checkpoint's step before that is committed.
        earliest_way_back: As in `RunPlan`.
    """

    def __init__(
        self,
        launch: Launch,
        retention: Retention,
        world: World,
        history: HistoryWriter,
        earliest_way_back: Callable[[int], int | None],
    ) -> None:
        origin = launch.origin
        self._folder = launch.folder
        self._console = launch.console
        self._listener = launch.listener
        self._world = world
        self._history = history
        self._checkpoints = Checkpoints(launch.path)

        present, committed = world.on_first(lambda: (self._checkpoints.folders(), self._checkpoints.committed()))
        self.kept = KeptCheckpoints(origin, present, committed, retention, earliest_way_back)
        # Files that a later checkpoint may name again. They are known to be sound: just verified, or written by us.
        self._sound_files = origin.checkpoint.manifest.files if origin.checkpoint else {}

        self._snapshot = Snapshot(world.device)
        self.needs_memory = has_streams(world.device)  # Until `reserve_memory`.
        self._thread = ThreadPoolExecutor(1, "resumable-save")
        self._give_up = threading.Event()
        self._pending: tuple[Path, Future[None]] | None = None
        self._start = origin.start
        self._first_step = origin.past["step"] if origin.checkpoint else 0
        self.seconds_of_last_save = 0.0  # On rank 0.

    @property
    def is_writing(self) -> bool:
        """Whether this rank's thread is at work on a save."""
        pending = self._pending
        return pending is not None and not pending[1].done()

    def reserve_memory(self, state: dict[str, Any]) -> None:
        """Pin the memory for copies of this rank's `state`, after the first update. Call it on every rank.

        Otherwise the first save would take seconds longer, or fail for lack of memory, and it may be a preemption's.
        """
        self.wait()
        self._world.together(lambda: Part(state, self._world.rank).reserve(self._snapshot))
        self.needs_memory = False

    @garbage_collection.paused()
    def save(
        self,
        checkpoint: CheckpointId,
        state: dict[str, Any],
        info: Mapping[str, Any],
        standing: Standing | None,
        delete_old: bool,
    ) -> None:
        """Copy the state to host memory and write it in the background. Call it on every rank.

        Args:
            checkpoint: The new checkpoint's name.
            state: This rank's part of it.
            info: For its manifest.
            standing: Of its monitored score, if it has one.
            delete_old: Pass False while steps are being skipped, as the weights may be corrupt.
        """
        self.wait()
        self._history.flush()
        began = time.monotonic()
        label = f"{checkpoint.start}_{checkpoint.step}"
        part = self._world.together(lambda: Part(state, self._world.rank, label=label))
        part.reuse(self._sound_files)
        has_state = self._world.gather(bool(state))
        writers = [rank for rank, writes in enumerate(has_state) if writes or rank == 0]
        part.detach(self._snapshot)

        save = self._plan_save(checkpoint, part, writers, info, standing, delete_old, began)
        if self._world.rank in writers:
            work = self._write_and_commit if self._world.rank == 0 else self._write_and_hand_in
            self._pending = save.folder, self._thread.submit(work, save)

    def check(self) -> None:
        """Raise if the save in the background has failed."""
        if not (self._pending and self._pending[1].done()):
            return
        folder, result = self._pending
        self._pending = None
        if (error := result.exception()) and is_storage_fault(error):
            raise ResumableError(
                f"Saving {folder} failed: {error}. Earlier checkpoints are intact. Fix the storage, and resume.",
                kind="save_failed",
            ) from error
        result.result()

    def wait(self) -> None:
        """Wait until the last save is committed. Every rank calls it, and every rank hears of a failure."""
        # In rounds, as a rank would otherwise wait in vain for a part that another could not write.
        while self._is_any_rank_busy(patience=1.0):
            pass

    def wait_unless_stuck(self) -> bool:
        """Wait like `wait`, but return False as soon as the last save is stuck on a store that does not answer."""
        while True:
            is_silent = self._world.on_first(lambda: self._listener.store_is_silent)
            if not self._is_any_rank_busy(patience=0.0 if is_silent else 1.0):
                return True
            if is_silent:
                return False

    def close(self) -> None:
        """Finish a save that is under way, unless it waits for a rank that may be dead."""
        with self._giving_up_after(_LAST_WAIT):
            self._thread.shutdown()
        self._snapshot.close()

    # After a failure. These call no collective, and write in the caller's thread.

    def settle(self, waits_for_ranks: bool) -> int:
        """End the save in the background, which may be one that `waits_for_ranks`. Returns the newest saved step."""
        with self._giving_up_after(_LAST_WAIT if waits_for_ranks else 0):
            if self._pending:
                wait([self._pending[1]])
        return self.newest_committed_step()

    def newest_committed_step(self) -> int:
        """The step that a resume would go on from now."""
        own = (each for each in self._checkpoints.committed() if each.start >= self._start and not each.weights_only)
        return max((checkpoint.step for checkpoint in own), default=self._first_step)

    def save_alone(
        self, last: LastStep, state: dict[str, Any], description: Mapping[str, Any], is_sharded: bool
    ) -> None:
        """On rank 0, save the `last` step's `state` under a `description`, with others' parts if it `is_sharded`."""
        writers = list(range(self._world.size)) if is_sharded else [0]
        save = self._plan_last_save(CheckpointId(self._start, last.progress.step), last, state, description, writers)
        self._history.flush()
        with self._giving_up_after(_LONGEST_WAIT_FOR_SHARDS):
            self._write_and_commit(save)

    def hand_in_alone(self, last: LastStep, shards: dict[str, Any]) -> None:
        """On another rank, write its `shards` of the `last` step, for rank 0's `save_alone`."""
        checkpoint = CheckpointId(self._start, last.progress.step)
        with self._giving_up_after(_LONGEST_WAIT_FOR_SHARDS):
            self._write_and_hand_in(self._plan_last_save(checkpoint, last, shards, {}, list(range(self._world.size))))

    def save_as_successor(
        self, last: LastStep, state: dict[str, Any], facts: StartFacts, lease: Lease, ending: tuple[str, str]
    ) -> None:
        """On another rank, save in place of rank 0, as a further start.

        Args:
            last: The last finished step.
            state: All of its state.
            facts: Those of the start that has failed.
            lease: The further start's.
            ending: The status and the cause with which the ledger then ends.
        """
        checkpoint = CheckpointId(lease.claim.number, last.progress.step)
        save = self._plan_last_save(checkpoint, last, state, facts.description, [self._world.rank])
        lease.begin_writing()
        self._history.succeed(facts, lease.claim)
        try:
            self._write_and_commit(save, lease.confirm)
        finally:
            self._history.close(*ending, last.progress, readable(last.info["scores"]))

    def _plan_last_save(
        self,
        checkpoint: CheckpointId,
        last: LastStep,
        state: dict[str, Any],
        description: Mapping[str, Any],
        writers: list[int],
    ) -> _Save:
        committed = self._checkpoints.committed()
        if (lost := self.kept.last_added) and lost not in committed:
            if lost.step == checkpoint.step and len(writers) > 1:
                raise StateGone("its save had been broken off")
            if lost.step != checkpoint.step and self.kept.is_among_best(lost):
                raise StateGone(f"the save of the best step, {lost.step:,}, was broken off, and must be made again")
            self.kept.take_back_last()
        part = Part(state, self._world.rank, label=f"{checkpoint.start}_{checkpoint.step}")
        newest = next((each for each in committed if each in self.kept), None)
        part.reuse(manifest.Manifest.read(self._checkpoints.path(newest)).files if newest else {})
        info = {**description, **last.info, "start": checkpoint.start}
        delete_old = not last.progress.skips_in_a_row
        return self._plan_save(checkpoint, part, writers, info, last.standing, delete_old, time.monotonic())

    @contextlib.contextmanager
    def _giving_up_after(self, seconds: float) -> Iterator[None]:
        timer = threading.Timer(seconds, self._give_up.set)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            self._give_up.clear()

    def _plan_save(
        self,
        checkpoint: CheckpointId,
        part: Part,
        writers: list[int],
        info: Mapping[str, Any],
        standing: Standing | None,
        delete_old: bool,
        began: float,
    ) -> _Save:
        info = dict(info)
        to_delete: list[CheckpointId] = []
        if not checkpoint.weights_only:
            kept, pruned, to_delete = self.kept.add(checkpoint, standing, delete_old, info.get("needs", []))
            info |= {"kept": kept, "pruned": pruned}
        return _Save(checkpoint, self._checkpoints.path(checkpoint), part, writers, info, to_delete, began)

    def _is_any_rank_busy(self, patience: float) -> bool:
        def is_busy() -> bool:
            if self._pending:
                wait([self._pending[1]], timeout=patience)
            self.check()
            return self._pending is not None

        return any(self._world.each(is_busy))

    # The rest runs in the background thread.

    def _write(self, save: _Save) -> Receipt:
        """Write this rank's part, and wait for the receipts of the ranks that report to this one."""
        self._snapshot.finish()
        # In a folder that was deleted and used again, this checkpoint's name may be another run's.
        self._retrying(save, self._folder.claim.require_intact)
        own = self._retrying(save, functools.partial(save.part.write, save.folder))
        self._sound_files = own["files"]
        return collect(save.folder, own, save.writers, save.writers.index(self._world.rank), self._give_up)

    def _write_and_hand_in(self, save: _Save) -> None:
        receipt = self._write(save)
        self._retrying(save, self._folder.claim.require_intact)
        self._retrying(save, functools.partial(hand_in, save.folder, self._world.rank, receipt))

    def _write_and_commit(self, save: _Save, confirm: Callable[[], None] | None = None) -> None:
        confirm = confirm or self._folder.confirm
        try:
            receipt = self._write(save)
            if len(save.writers) > 1:
                require_whole(receipt)
            # History up to this step is on the disk before anything can resume from it.
            self._retrying(save, self._history.sync)
            self._retrying(save, confirm)
        except Exception:
            with contextlib.suppress(Exception):  # The first error is the one to see.
                self._folder.claim.require_intact()
                self._delete([save.checkpoint])  # Half a checkpoint should not hold on to a disk's last free space.
            raise
        self._retrying(save, functools.partial(commit, save.folder, receipt, save.info))
        self._history.saved(save.checkpoint)
        # Again, as a start that took over just before the commit may be loading what is about to be pruned.
        self._retrying(save, confirm)
        self._delete(save.to_delete)
        try:
            manifest.remove_unnamed_shared(save.folder.parent, receipt["files"])
        except Exception as error:
            if not is_storage_fault(error):  # Otherwise the next save tries again.
                raise
        self.seconds_of_last_save = time.monotonic() - save.began
        self._listener.note_save(self.seconds_of_last_save)

    def _retrying(self, save: _Save, work: Callable[[], T]) -> T:
        def pause_unless_given_up(seconds: float) -> bool:
            self._console.warning(f"Writing {save.folder} failed. Trying again in {seconds:g} s.")
            return self._give_up.wait(seconds)

        return with_retries(work, pause_unless_given_up)

    def _delete(self, checkpoints: list[CheckpointId]) -> None:
        for checkpoint in checkpoints:
            try:
                manifest.remove(self._checkpoints.path(checkpoint))
            except Exception as error:
                if not is_storage_fault(error):
                    raise
                self.kept.delete_later(checkpoint)
