"""The interface between anything that has state and the checkpoints that hold it."""

import contextlib
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from resumable.storage.bundle.reader import Bundle
from resumable.storage.plain_values import Settings


class RankCopy(NamedTuple):
    """State of which every rank has a copy of its own.

    Args:
        value: This rank's copy.
        per_rank: Whether the copies differ. With None they are compared at each save, and stored once if equal.
    """

    value: Any
    per_rank: bool | None = None


@dataclass
class State:
    """One provider's part of a checkpoint, on one rank.

    Args:
        entries: What this rank writes, by top-level key. Ranks may each write ranges of the same tensors.
        copies: What every rank holds for itself, by top-level key. `find_copy` finds it again.
        counters: Small values that are the same on every rank. They are stored under "run".
        parts: By top-level key, this rank's parts by name. One is stored under the rank's number, unless it equals
            rank 0's of that name.
        checks: From `capture_own`, by a name for the user, a hash of something that must be the same on each rank
            that has it.
        files: From `capture_own`, the files that this rank writes to, and that no other may.
    """

    entries: dict[str, Any] = field(default_factory=dict)
    copies: dict[str, RankCopy] = field(default_factory=dict)
    counters: dict[str, Any] = field(default_factory=dict)
    parts: dict[str, dict[str, Any]] = field(default_factory=dict)
    checks: dict[str, str] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)

    def add(self, other: "State") -> None:
        """Take in the keys of an `other` provider's state."""
        self.entries |= other.entries
        self.copies |= other.copies
        self.counters |= other.counters
        self.parts |= other.parts
        self.checks |= other.checks
        self.files += other.files


class Change(NamedTuple):
    """A difference between the saved run and the present one.

    Args:
        text: What differs, as a clause for the user.
        follows_from: Settings that would explain it. If one of them has changed, it needs no permission of its own.
    """

    text: str
    follows_from: frozenset[str] = frozenset()


class StateProvider(Protocol):
    """Something that a run saves and restores: its models, its schedules, its data, or the user's own objects.

    A subclass overrides what applies to it.
    """

    def settings(self) -> Settings:
        """The values that a resume must not change unasked. It is called before anything is restored."""
        return {}

    def compare(self, saved: Settings, present: Settings, checkpoint: Bundle | None) -> dict[str, Change]:
        """On rank 0, find the differences that the settings do not show.

        Args:
            saved: The saved run's settings. Edit both to drop a difference that means nothing.
            present: This start's settings.
            checkpoint: What the run will go on from, or None if it never got as far as a save.

        Returns:
            Further changes, each under the name that `may_change` must cover.
        """
        return {}

    def restore(self, checkpoint: Bundle, changed: Set[str]) -> None:
        """Put the saved state back in place. Every rank calls it, and it must not wait for another.

        Args:
            checkpoint: The verified checkpoint.
            changed: The settings that differ on purpose, whose present values stay.
        """
        return

    def after_restore(self) -> None:
        """Do what needs the other ranks, once all of them have restored all their state."""
        return

    def before_capture(self) -> None:
        """Do what `capture` needs of the other ranks, as that must not wait for them itself. Every rank calls it."""
        return

    def capture(self) -> State:
        """This rank's part of a checkpoint. The tensors are the live ones, which the caller copies."""
        return State()

    def compare_ranks(self) -> None:
        """After a start's first step, find out what `capture_own` needs to know of the others. Every rank calls it."""
        return

    def mark(self) -> None:
        """Between two steps, note what `rewind` will need. It is called in every step, so it must be quick."""
        return

    def rewind(self, undo: contextlib.ExitStack) -> None:
        """In a step, go back to the `mark` without any other rank. Closing `undo` gives the script its objects back.

        Raises:
            StateGone: The step has changed something that cannot go back.
        """
        return

    def has_own_changes(self) -> bool:
        """Whether what `capture_own` gives may have changed since the `mark`."""
        return False

    def capture_own(self) -> State:
        """Of `capture`'s copies and parts, those that may differ between the ranks. It must not wait for another.

        Raises:
            StateGone: They are too large to hand to another rank.
        """
        return State()

    def capture_alone(self) -> State:
        """Like `before_capture` and then `capture`, when no other rank can be asked."""
        return self.capture()

    def notes(self) -> list[str]:
        """What the user should be told at the start, once all is restored."""
        return []

    def describe(self) -> dict[str, Any]:
        """Plain values for rank 0 to put in the start's record and in each manifest, where readers need no torch."""
        return {}


def find_copy(checkpoint: Bundle, key: str, rank: int) -> tuple[str, ...] | None:
    """Find where a checkpoint holds a rank's `RankCopy`.

    Args:
        checkpoint: The checkpoint.
        key: The copy's key in `State.copies`.
        rank: Whose copy.

    Returns:
        The place to give to `checkpoint.load`, or None if there is no such copy.
    """
    if key in checkpoint.keys("ranks", str(rank)):
        return "ranks", str(rank), key
    return (key,) if key in checkpoint.keys() else None  # noqa: SIM118 (a bundle is no dict)
