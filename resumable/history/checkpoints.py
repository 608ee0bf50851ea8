"""Which bundles a run has, and which of them it keeps."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from resumable.errors import DamagedBundle, NewerFormat, ResumableError
from resumable.history.ledger import Ledger
from resumable.storage.bundle.index import CheckpointId
from resumable.storage.bundle.manifest import MALFORMED, Manifest, is_committed
from resumable.storage.bundle.retention import Kept, ranked
from resumable.storage.files import list_names

T = TypeVar("T")

_ATTEMPTS = 50
_NAME = re.compile(r"step-(\d{8,})-start-(\d+)(-weights)?")


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self.folder = run / "bundles"

    def path(self, entry: CheckpointId) -> Path:
        return self.folder / entry.name

    def folders(self) -> list[CheckpointId]:
        """Newest first, committed or not."""
        matches = map(_NAME.fullmatch, list_names(self.folder))
        return sorted((CheckpointId(int(m[2]), int(m[1]), bool(m[3])) for m in matches if m), reverse=True)

    def committed(self) -> list[CheckpointId]:
        return [entry for entry in self.folders() if is_committed(self.path(entry))]

    def current(self) -> list[CheckpointId]:
        """The bundles that a resume may use, newest first. One that the run should have but has lost is among them."""
        last_saved = next((entry for entry in self._saves() if not entry.weights_only), None)
        return _with_newest(last_saved, self._listed())

    def readable(self) -> list[CheckpointId]:
        """Newest first: the current ones, after the weights that a `break` may have left."""
        last_saved = next(self._saves(), None)
        return _with_newest(last_saved, sorted({*self.committed()[:1], *self.current()}, reverse=True))

    def latest_in_a_row(self) -> list[CheckpointId]:
        """The newest bundles, as far back as none was pruned between them. An old best one is not among them."""
        chain = dict(Ledger(self.folder.parent).chain())
        current = self.current()
        kept_steps = {entry.step for entry in current}
        if not chain:  # Without a ledger, there is no telling what was pruned.
            return current[:1]
        saves = (
            entry for entry in self._saves() if not entry.weights_only and entry.step <= chain.get(entry.start, -1)
        )
        last_pruned = next((entry.step for entry in saves if entry.step not in kept_steps), -1)
        return [entry for entry in current if entry.step > last_pruned]

    def _saves(self) -> Iterator[CheckpointId]:
        """Newest first. A bundle without its manifest looks like one that was never committed; the ledger knows."""
        for record in Ledger(self.folder.parent).saves_backwards():
            yield CheckpointId(record["start"], record["step"], record.get("weights_only", False))

    def _listed(self) -> list[CheckpointId]:
        """What the newest sound manifest lists, after any newer bundle whose manifest is damaged."""
        unreadable: list[CheckpointId] = []
        for entry in self.committed():
            if not entry.weights_only:
                if (kept := self._kept_by(entry)) is not None:
                    return unreadable + [CheckpointId(start, step) for start, step, _ in reversed(kept)]
                unreadable.append(entry)
        return unreadable

    def kept(self) -> Kept:
        return next(filter(None, map(self._kept_by, self.current())), [])

    def _kept_by(self, entry: CheckpointId) -> Kept | None:
        try:
            kept = Manifest.read(self.path(entry)).info["kept"]
            return [[int(start), int(step), standing and list(map(float, standing))] for start, step, standing in kept]
        except NewerFormat:
            raise
        except MALFORMED:
            return None

    def find(self, which: int | str, best_step: int | None) -> CheckpointId:
        """By name, or of those in the run's present history by step or as the "best"."""
        committed = self.committed()
        if which == "best":
            # The ledger knows of a closing validation, but may also be ahead of the bundles.
            steps = [best_step, *(item[1] for item in ranked(self.kept())[:1])]
            readable = self.readable()
            found = [entry for step in steps for entry in readable if entry.step == step]
            if not found:
                raise ResumableError(
                    f"{self.folder.parent} has no best bundle. That takes a finite monitored score, and keep_best > 0.",
                    kind="no_best_checkpoint",
                )
            return found[0]
        chain = dict(Ledger(self.folder.parent).chain())
        standing = {*self.readable(), *(e for e in committed if e.step <= chain.get(e.start, -1))}
        for entry in committed:
            if str(which) == entry.name or (str(which) == str(entry.step) and entry in standing):
                return entry
        if aside := [entry.name for entry in committed if str(which) == str(entry.step)]:
            raise ResumableError(
                f"{self.folder.parent} has gone back on its step {which}. To use that bundle, name it: {aside[0]}.",
                kind="checkpoint_set_aside",
            )
        listed = ", ".join(entry.name for entry in reversed(committed)) or "none"
        raise ResumableError(
            f"{self.folder.parent} has no bundle {which!r}. Its bundles: {listed}.", kind="no_such_checkpoint"
        )


def _with_newest(newest: CheckpointId | None, entries: list[CheckpointId]) -> list[CheckpointId]:
    return [newest, *entries] if newest and all(newest > entry for entry in entries) else entries


def retry_after_pruning(runs: Sequence[Path], work: Callable[[], T]) -> T:
    """Do `work` again if a live run has removed a bundle from under it."""
    for _ in range(_ATTEMPTS):
        before = [Checkpoints(run).committed() for run in runs]
        try:
            return work()
        except (DamagedBundle, FileNotFoundError):
            if before == [Checkpoints(run).committed() for run in runs]:
                raise
    raise ResumableError(
        "The run replaces its bundles faster than they can be read. Stop it first, or keep more.",
        kind="pruned_while_reading",
    )
