"""A start's account of which checkpoints stay, and which are to be deleted. It touches no file."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from resumable.lifecycle.find_checkpoint import Origin
from resumable.storage.bundle.index import CheckpointId
from resumable.storage.bundle.retention import Kept, KeptCheckpoint, Retention, Standing, ranked


class Turnover(NamedTuple):
    """What a new checkpoint changes.

    Args:
        kept: All that stay, with the new one.
        pruned: Those that make way for it.
        to_delete: Those, and any that earlier saves have left behind.
    """

    kept: Kept
    pruned: list[CheckpointId]
    to_delete: list[CheckpointId]


class KeptCheckpoints:
    """Follows a retention from save to save. Every rank has one, and they all agree.

    Args:
        origin: What the start has found.
        present: The checkpoints that have a folder.
        committed: Those of them that are whole.
        retention: How many to keep.
        earliest_way_back: As in `RunPlan`.
    """

    def __init__(
        self,
        origin: Origin,
        present: Sequence[CheckpointId],
        committed: Sequence[CheckpointId],
        retention: Retention,
        earliest_way_back: Callable[[int], int | None],
    ) -> None:
        self._retention = retention
        self._earliest_way_back = earliest_way_back
        whole = set(committed)
        self._entries: Kept = [entry for entry in origin.past.get("kept", []) if _name(entry) in whole]
        # What a kill has left: checkpoints that were due to be pruned, and ones that were never committed.
        self._litter = [CheckpointId(*name) for name in origin.past.get("pruned", [])]
        for checkpoint in present:
            if checkpoint.start < origin.start and (checkpoint not in whole or checkpoint.weights_only):
                self._litter.append(checkpoint)
        self.last_added: CheckpointId | None = None  # A failure may keep it from ever being committed.
        self._entries_before_last = self._entries

    def __contains__(self, checkpoint: CheckpointId) -> bool:
        return checkpoint in map(_name, self._entries)

    @property
    def newest_standing(self) -> Standing | None:
        """The standing of the newest one, if it has a score."""
        standing = KeptCheckpoint(*self._entries[-1]).standing if self._entries else None
        return (standing[0], standing[1]) if standing else None

    def admits(self, standing: Standing | None) -> bool:
        """Whether a checkpoint with this `standing` would be among the best."""
        return standing is not None and self._retention.admits(self._entries, standing)

    def is_among_best(self, checkpoint: CheckpointId) -> bool:
        """Whether a `checkpoint` is kept for its score."""
        return checkpoint in map(_name, ranked(self._entries)[: self._retention.best])

    def forget_scores(self) -> None:
        """Treat all as unscored, as later scores cannot be compared with theirs."""
        self._entries = [[start, step, None] for start, step, _ in self._entries]

    def add(
        self, checkpoint: CheckpointId, standing: Standing | None, delete_old: bool, needed: list[list[int]]
    ) -> Turnover:
        """Count a checkpoint that is about to be written.

        Args:
            checkpoint: Its name.
            standing: Of its monitored score, if it has one.
            delete_old: Whether any other may make way for it.
            needed: The starts and steps of those that a resume from it reads too.
        """
        self.last_added = checkpoint
        self._entries_before_last = self._entries
        candidates = [*self._entries, [checkpoint.start, checkpoint.step, list(standing) if standing else None]]
        selected = self._retention.select(candidates) if delete_old else candidates
        if (earliest := self._earliest_way_back(checkpoint.step)) is not None:
            selected = selected + self._retention.select_way_back(candidates, earliest)
        staying = {*map(_name, selected), *(CheckpointId(start, step) for start, step in needed)}
        self._entries = [entry for entry in candidates if _name(entry) in staying]
        pruned = [_name(entry) for entry in candidates if _name(entry) not in staying]
        to_delete = self._litter + pruned
        self._litter = []
        return Turnover(self._entries, pruned, to_delete)

    def take_back_last(self) -> None:
        """Undo the last `add`, whose checkpoint has not been committed."""
        self._entries = self._entries_before_last
        self.last_added = None

    def delete_later(self, checkpoint: CheckpointId) -> None:
        """Leave it to the next save to delete a `checkpoint`."""
        self._litter.append(checkpoint)


def _name(entry: list[Any]) -> CheckpointId:
    start, step, _ = entry
    return CheckpointId(start, step)
