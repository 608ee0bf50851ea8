"""When to save, and saving in the background."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, TypeVar

from resumable import garbage_collection
from resumable.engines import Engine
from resumable.errors import ResumableError
from resumable.history.checkpoints import Checkpoints
from resumable.history.writer import Recorder
from resumable.lifecycle.best_score import Standing
from resumable.lifecycle.stop_requests import Watch
from resumable.storage.bundle import manifest
from resumable.storage.bundle.index import CheckpointId
from resumable.storage.bundle.retention import Kept, Retention
from resumable.storage.bundle.snapshot import Snapshot
from resumable.storage.bundle.writer import Part, Receipt, collect, commit, hand_in
from resumable.storage.retry import is_storage_fault, with_retries
from resumable.training.start import Start

T = TypeVar("T")

# Seconds that a failing run waits for the other ranks' parts of a save.
_LAST_WAIT = 5.0


class Saver:
    """Each rank writes its part in a thread; rank 0's thread commits, and only then prunes. One save at a time."""

    def __init__(self, run: Path, start: Start, engine: Engine, watch: Watch, retention: Retention) -> None:
        world = engine.world
        self._catalogue, self._world, self._watch, self._retention = Checkpoints(run), world, watch, retention
        folders = world.on_first(self._catalogue.folders)
        committed = world.on_first(lambda: [e for e in folders if manifest.is_committed(self._catalogue.path(e))])
        self._kept: Kept = [item for item in start.kept if CheckpointId(*item[:2]) in committed]
        # What a kill left: bundles that were due to be pruned, and ones that were never committed.
        self._litter = [CheckpointId(*item) for item in start.past.get("pruned", [])]
        self._litter += [e for e in folders if e.start < start.number and (e not in committed or e.weights_only)]
        self._snapshot, self._engine = Snapshot(), engine
        self._files = start.files  # Known to be sound: just verified, or written by this start.
        self._thread, self._give_up = ThreadPoolExecutor(1, "resumable-save"), threading.Event()
        self._pending: tuple[CheckpointId, Future[None]] | None = None

    def wants(self, standing: Standing | None) -> bool:
        return standing is not None and self._retention.admits(self._kept, standing)

    def forget_scores(self) -> None:
        """For when later scores cannot be compared with those of the kept bundles."""
        self._kept = [[start, step, None] for start, step, _ in self._kept]

    @garbage_collection.paused()
    def save(
        self,
        entry: CheckpointId,
        state: dict[str, Any],
        info: dict[str, Any],
        standing: Standing | None,
        recorder: Recorder,
        prunes: bool,
    ) -> None:
        """Returns once training may go on. Every rank calls it. A state that may be spoilt `prunes` no other."""
        self.wait()
        recorder.flush()
        began = time.monotonic()
        part = self._world.together(lambda: Part(state, self._world.rank, label=f"{entry.start}_{entry.step}"))
        part.reuse(self._files)
        writers = [rank for rank, writes in enumerate(self._world.gather(bool(state))) if writes or not rank]
        part.detach(self._snapshot)
        folder, pruned = self._catalogue.path(entry), []
        if not entry.weights_only:
            candidates = [*self._kept, [entry.start, entry.step, list(standing) if standing else None]]
            self._kept = self._retention.select(candidates) if prunes else candidates
            pruned = [*self._litter, *(CheckpointId(*item[:2]) for item in candidates if item not in self._kept)]
            info, self._litter = {**info, "kept": self._kept, "pruned": pruned[len(self._litter) :]}, []

        claim = self._watch.claim

        def retrying(work: Callable[[], T]) -> T:
            def announce(pause: float) -> bool:
                recorder.say(f"Writing {folder} failed. Trying again in {pause:g} s.", important=True)
                return self._give_up.wait(pause)

            return with_retries(work, announce)

        def write() -> Receipt:
            # In a folder that was deleted and used again, this bundle's name may be another run's.
            retrying(claim.require_intact)
            own = retrying(lambda: part.write(folder))
            self._files = own["files"]
            return collect(folder, own, writers, writers.index(part.rank), self._give_up)

        def write_and_hand_in() -> None:
            receipt = write()
            retrying(claim.require_intact)
            retrying(lambda: hand_in(folder, part.rank, receipt))

        def write_and_commit() -> None:
            lease = self._watch.lease
            assert lease
            try:
                receipt = write()
                retrying(recorder.sync)  # History up to this step is on the disk before anything can resume from it.
                retrying(lease.confirm)
            except Exception:
                with contextlib.suppress(Exception):  # The first error is the one to see.
                    claim.require_intact()
                    self._remove([entry])  # Half a bundle should not hold on to a disk's last free space.
                raise
            retrying(lambda: commit(folder, receipt, info))
            recorder.saved(entry)
            # Again, as a start that took over just before the commit may be loading what is about to be pruned.
            retrying(lease.confirm)
            self._remove(pruned)
            try:
                manifest.remove_unnamed_shared(folder.parent, receipt["files"])
            except Exception as error:
                if not is_storage_fault(error):  # Or else the next save tries again.
                    raise
            self._watch.save_seconds = max(self._watch.save_seconds, time.monotonic() - began)

        if self._world.rank == 0:
            self._pending = entry, self._thread.submit(write_and_commit)
        elif state:
            self._pending = entry, self._thread.submit(write_and_hand_in)

    def _remove(self, entries: list[CheckpointId]) -> None:
        for entry in entries:
            try:
                manifest.remove(self._catalogue.path(entry))
            except Exception as error:
                if not is_storage_fault(error):
                    raise
                self._litter.append(entry)

    def check(self) -> None:
        """Raise if the save in the background has failed."""
        if self._pending and self._pending[1].done():
            self._collect()

    def wait(self) -> None:
        """Until the last save is committed. Every rank calls it, and every rank hears of a failure."""
        # In rounds, as a rank would otherwise wait in vain for a part that another could not write.
        while any(self._world.each(self._is_busy)):
            pass

    def wait_unless_stuck(self) -> bool:
        """Like `wait`, but returns False as soon as the last save is stuck on a store that does not answer."""
        while True:
            is_silent = self._world.on_first(lambda: self._watch.store_is_silent)
            if not any(self._world.each(functools.partial(self._is_busy, 0.0 if is_silent else 1.0))):
                return True
            if is_silent:
                return False

    def _is_busy(self, patience: float = 1.0) -> bool:
        if self._pending:
            wait([self._pending[1]], timeout=patience)
        self.check()
        return self._pending is not None

    def _collect(self) -> None:
        if self._pending:
            (entry, result), self._pending = self._pending, None
            if (error := result.exception()) and is_storage_fault(error):
                raise ResumableError(
                    f"Saving {self._catalogue.path(entry)} failed: {error}. Earlier bundles are intact: "
                    "mend the storage and resume.",
                    kind="save_failed",
                ) from error
            result.result()

    def close(self) -> None:
        """A save under way is finished, unless it waits for a rank that may be dead."""
        timer = threading.Timer(_LAST_WAIT, self._give_up.set)
        timer.start()
        self._thread.shutdown()
        timer.cancel()
        self._snapshot.close()
