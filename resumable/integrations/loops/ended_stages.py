"""The stages that have ended. The code after each runs again at a resume, so the checkpoint at its end is kept."""

import collections
import types
from typing import Any

from resumable.integrations.loops.level import Level
from resumable.integrations.session import Session

_MOST_STAGES_AT_A_SITE = 2


class EndedStages:
    """Saves at the end of each stage, and notes where.

    Args:
        session: The run.

    Attributes:
        records: For each, its "name", the start and step of its "checkpoint", and its "length" or its "return".
    """

    def __init__(self, session: Session) -> None:
        self.records: list[dict[str, Any]] = []
        self._session = session
        self._count_by_site: collections.Counter[tuple[types.CodeType, int]] = collections.Counter()

    def __len__(self) -> int:
        return len(self.records)

    def add(self, level: Level) -> None:
        """Note that the stage of a `level` has ended, in this start or in an earlier one. Every rank calls it."""
        self.records.append(level.record or self._save(level))
        if needs := [record["checkpoint"] for record in self.records if record["checkpoint"]]:
            self._session.state.description["needs"] = needs

    def _save(self, level: Level) -> dict[str, Any]:
        session = self._session
        has_steps = session.lifecycle.owes_validation or level.index > 0 or level.ending == "left"
        if has_steps and not level.is_saved:
            session.settle(must_save=True)
        checkpoint = session.pause()
        self._count_by_site[level.site.key] += 1
        if self._count_by_site[level.site.key] == _MOST_STAGES_AT_A_SITE + 1:
            session.lifecycle.note(
                f"The loop in {level.site.line} is inside one that is not wrapped. So the run keeps a checkpoint for "
                "each of its passes, and a resume runs the code after each again. Wrap the outer loop in run.loop too."
            )
        return {
            "name": level.site.name,
            "checkpoint": [checkpoint.start, checkpoint.step] if checkpoint and has_steps else None,
            "return": level.site.own_return() if level.ending == "left" else None,
            "length": level.limit if level.ending == "exhausted" else None,
        }
