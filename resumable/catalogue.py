"""Which bundles a run has, and which of them it keeps."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from resumable.bundle.manifest import MALFORMED, Manifest, is_committed
from resumable.errors import DamagedBundle, NewerFormat, ResumableError
from resumable.ledger import Ledger
from resumable.storage import names

T = TypeVar("T")

_ATTEMPTS = 50
_NAME = re.compile(r"step-(\d{8,})-start-(\d+)(-weights)?")


class Entry(NamedTuple):
    """A bundle's name. A start saves a step once at most, so nothing is ever written over. Sorts oldest first."""

    start: int
    step: int
    # Left by a `break`: the weights can be read, but a run cannot go on from them.
    weights_only: bool = False

    @property
    def name(self) -> str:
        return f"step-{self.step:08d}-start-{self.start}" + "-weights" * self.weights_only


# The bundles that are kept, oldest first: [start, step, the standing of its score or None]. Each manifest holds this
# list as of its own commit, so the ranking survives a resume, and bundles that the run went back on are not in it.
Kept = list[list[Any]]


@dataclass(frozen=True)
class Retention:
    last: int
    best: int

    def select(self, kept: Kept) -> Kept:
        best = ranked(kept)[: self.best]
        return [item for number, item in enumerate(kept) if number >= len(kept) - self.last or item in best]

    @classmethod
    def sparing(cls, kept: Kept, usual: "Retention") -> "Retention":
        """For a run that has not recorded its own: the usual one, unless that would delete some of `kept`."""
        return usual if usual.select(kept) == kept else cls(len(kept), max(usual.best, len(ranked(kept))))

    def admits(self, kept: Kept, standing: Iterable[float]) -> bool:
        return sum(item[2] <= list(standing) for item in ranked(kept)) < self.best


def ranked(kept: Kept) -> Kept:
    """Those with a score, best first; of equals, the earlier."""
    return sorted((item for item in kept if item[2] is not None), key=lambda item: item[2])


class Catalogue:
    def __init__(self, run: Path) -> None:
        self.folder = run / "bundles"

    def path(self, entry: Entry) -> Path:
        return self.folder / entry.name

    def folders(self) -> list[Entry]:
        """Newest first, committed or not."""
        matches = map(_NAME.fullmatch, names(self.folder))
        return sorted((Entry(int(m[2]), int(m[1]), bool(m[3])) for m in matches if m), reverse=True)

    def committed(self) -> list[Entry]:
        return [entry for entry in self.folders() if is_committed(self.path(entry))]

    def current(self) -> list[Entry]:
        """The bundles that a resume may use, newest first. One that the run should have but has lost is among them."""
        last_saved = next((entry for entry in self._saves() if not entry.weights_only), None)
        return _with_newest(last_saved, self._listed())

    def readable(self) -> list[Entry]:
        """Newest first: the current ones, after the weights that a `break` may have left."""
        last_saved = next(self._saves(), None)
        return _with_newest(last_saved, sorted({*self.committed()[:1], *self.current()}, reverse=True))

    def latest_in_a_row(self) -> list[Entry]:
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

    def _saves(self) -> Iterator[Entry]:
        """Newest first. A bundle without its manifest looks like one that was never committed; the ledger knows."""
        for record in Ledger(self.folder.parent).saves_backwards():
            yield Entry(record["start"], record["step"], record.get("weights_only", False))

    def _listed(self) -> list[Entry]:
        """What the newest sound manifest lists, after any newer bundle whose manifest is damaged."""
        unreadable: list[Entry] = []
        for entry in self.committed():
            if not entry.weights_only:
                if (kept := self._kept_by(entry)) is not None:
                    return unreadable + [Entry(start, step) for start, step, _ in reversed(kept)]
                unreadable.append(entry)
        return unreadable

    def kept(self) -> Kept:
        return next(filter(None, map(self._kept_by, self.current())), [])

    def _kept_by(self, entry: Entry) -> Kept | None:
        try:
            kept = Manifest.read(self.path(entry)).info["kept"]
            return [[int(start), int(step), standing and list(map(float, standing))] for start, step, standing in kept]
        except NewerFormat:
            raise
        except MALFORMED:
            return None

    def find(self, which: int | str, best_step: int | None) -> Entry:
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


def _with_newest(newest: Entry | None, entries: list[Entry]) -> list[Entry]:
    return [newest, *entries] if newest and all(newest > entry for entry in entries) else entries


def despite_pruning(runs: Sequence[Path], work: Callable[[], T]) -> T:
    """Do `work` again if a live run has removed a bundle from under it."""
    for _ in range(_ATTEMPTS):
        before = [Catalogue(run).committed() for run in runs]
        try:
            return work()
        except (DamagedBundle, FileNotFoundError):
            if before == [Catalogue(run).committed() for run in runs]:
                raise
    raise ResumableError(
        "The run replaces its bundles faster than they can be read. Stop it first, or keep more.",
        kind="pruned_while_reading",
    )
