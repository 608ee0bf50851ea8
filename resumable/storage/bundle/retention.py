"""Which checkpoints a run keeps."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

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
