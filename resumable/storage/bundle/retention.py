"""How validation scores are ranked, and which checkpoints a run keeps."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

# What a validation is ranked by: (the samples left out as non-finite, the score signed so that lower is better).
# The count comes first because a model that fails on more samples is worse, however well it does on the rest.
Standing = tuple[float, float]

# The checkpoints that a run keeps, oldest first, each as a list of the fields of `KeptCheckpoint`. Each manifest holds
# this list as of its own commit, so the ranking survives a resume, and checkpoints that the run went back on are not
# in it.
Kept = list[list[Any]]


def signed(score: float, mode: str) -> float:
    """Turn a score into one where lower is better, or back again.

    Args:
        score: The value to turn.
        mode: "min" if lower scores are better, or "max".
    """
    return score if mode == "min" else -score


def nonfinite_tags(monitor: str) -> set[str]:
    """Return the tags that count the samples left out of a whole validation, and out of one of its scores alone.

    Args:
        monitor: The score's tag, such as "valid/loss".
    """
    split = monitor.partition("/")[0]
    return {f"{split}/nonfinite", f"{monitor}/nonfinite"}


def standing_of(score: float, mode: str, nonfinite: float) -> Standing:
    """Return what a validation is ranked by.

    Args:
        score: The monitored score.
        mode: "min" if lower scores are better, or "max".
        nonfinite: How many samples were left out of the score because their value was not finite.
    """
    return nonfinite, signed(score, mode)


def beats(later: Standing, earlier: Standing, margin: float = 0.0) -> bool:
    """Say whether a validation ranks above an earlier one. In a tie it does not.

    Args:
        later: The new validation's standing.
        earlier: The standing to beat.
        margin: With as many non-finite samples, the score must be better by more than this.
    """
    nonfinite, score = earlier
    return later < (nonfinite, score - margin)


def best_first(standings: Mapping[T, Sequence[float]]) -> list[T]:
    """Rank validations: fewer non-finite samples first, then the better score, then the earlier.

    Args:
        standings: Each validation's standing, oldest first, under any key.

    Returns:
        The keys.
    """
    # The sort is stable, which leaves the earlier of two equals in front.
    return sorted(standings, key=lambda key: tuple(standings[key]))


class KeptCheckpoint(NamedTuple):
    """Names the parts of one entry of a `Kept` list: `KeptCheckpoint(*entry)` reads one, and `list` stores it.

    Args:
        start: The start of the run that saved the checkpoint.
        step: The step after which it was saved.
        standing: Its `Standing` as a list, or None if the step has no finite score.
    """

    start: int
    step: int
    standing: list[float] | None


def ranked(kept: Kept) -> Kept:
    """Return the entries that have a score, best first.

    Args:
        kept: The entries, oldest first.
    """
    return [kept[position] for position in best_first(_standings_by_position(kept))]


def _standings_by_position(kept: Kept) -> dict[int, list[float]]:
    standings = {}
    for position, entry in enumerate(kept):
        standing = KeptCheckpoint(*entry).standing
        if standing is not None:
            standings[position] = standing
    return standings


@dataclass(frozen=True)
class Retention:
    """Decides which checkpoints stay after a save.

    Args:
        last: How many of the newest to keep.
        best: How many of those with the best scores to keep as well.
    """

    last: int
    best: int

    def select(self, kept: Kept) -> Kept:
        """Return the entries that stay, oldest first.

        Args:
            kept: The candidates, oldest first.
        """
        best = set(best_first(_standings_by_position(kept))[: self.best])
        first_recent = len(kept) - self.last
        return [entry for position, entry in enumerate(kept) if position >= first_recent or position in best]

    def select_way_back(self, kept: Kept, step: int) -> Kept:
        """Return the entries that a run needs in order to go back to a step, or to any later one.

        Args:
            kept: The candidates, oldest first.
            step: The earliest step that it may have to go back to.
        """
        earlier = [entry for entry in kept if KeptCheckpoint(*entry).step <= step]
        later = kept[len(earlier) :]
        # The first of the later ones will take over from the last of the earlier. Any with a score may be best again.
        return earlier[-1:] + ranked(earlier)[: self.best] + later[:1] + (ranked(later) if self.best else [])

    def admits(self, kept: Kept, standing: Iterable[float]) -> bool:
        """Say whether a new checkpoint would be kept as one of the best.

        Args:
            kept: The checkpoints that are kept now.
            standing: The new one's standing.
        """
        standings = _standings_by_position(kept)
        newcomer = len(kept)
        standings[newcomer] = list(standing)
        return newcomer in best_first(standings)[: self.best]

    @classmethod
    def sparing(cls, kept: Kept, usual: "Retention") -> "Retention":
        """Guess the retention of a run that has not recorded its own, so that none of its checkpoints is deleted.

        Args:
            kept: The checkpoints that the run has.
            usual: The default, which is returned if it keeps them all.
        """
        if usual.select(kept) == kept:
            return usual
        return cls(last=len(kept), best=max(usual.best, len(ranked(kept))))
