"""Which steps of a run to train again, and at which of its checkpoints to compare the state."""

import itertools
import math
from pathlib import Path
from typing import NamedTuple

from resumable.errors import ResumableError
from resumable.history.checkpoints import Checkpoints
from resumable.history.ledger import Ledger
from resumable.history.records import Record
from resumable.storage.bundle.index import CheckpointId
from resumable.tools.inputs import Inputs

_MOST_LEGS = 8  # Each costs a launch.


class Stretch(NamedTuple):
    """The steps to train again.

    Args:
        first: The step that the training goes on from, so the one before the first that is trained.
        leg_ends: The last step of each leg.
        checkpoints: By step, those of the original. Only step 0 and a last leg's end may lack one.
    """

    first: int
    leg_ends: list[int]
    checkpoints: dict[int, CheckpointId]

    @property
    def last(self) -> int:
        """The last step that is trained."""
        return self.leg_ends[-1]


class StartsOfHistory:
    """The starts that have taken the steps of a run's history.

    Args:
        run: The run's folder.

    Attributes:
        records: Of each, oldest first.
    """

    def __init__(self, run: Path) -> None:
        ledger = Ledger(run)
        self.records: list[Record] = []
        self._last_steps: list[float] = []
        for start, last_step in ledger.chain():
            if opening := ledger.opening(start):
                self.records.append({**opening, "start": start})
                self._last_steps.append(last_step)
        if not self.records:
            raise ResumableError(
                f"{run} has no sound record of a start. `resumable verify` shows the damage.", kind="damaged_start"
            )

    def of_steps(self, first: int, last: int) -> list[Record]:
        """Return the records of those that have taken a step after `first`, up to `last`."""
        pairs = zip(self.records, self._last_steps, strict=True)
        found = [each for each, until in pairs if max(each["progress"]["step"], first) < min(until, last)]
        return found or self.records[-1:]

    def changes_of_conditions(self) -> list[int]:
        """Return each step after which the run went on under other settings, or with other ranks or another engine."""
        working = self.of_steps(0, last=2**62)
        pairs = itertools.pairwise(working)
        return [later["progress"]["step"] for earlier, later in pairs if _conditions(earlier) != _conditions(later)]


def choose_stretch(run: Path, starts: StartsOfHistory, first: int | None, last: int | None, whole: bool) -> Stretch:
    """Choose what to train again. `rs.reproduce` documents `first`, `last` and `whole`.

    Args:
        run: The run's folder.
        starts: Its starts.
        first: The user's.
        last: The user's.
        whole: The user's.

    Raises:
        ResumableError: The run does not have these steps, or has no checkpoint to begin at.
    """
    checkpoints = Checkpoints(run)
    committed = set(checkpoints.committed())
    kept = {each.step: each for each in reversed(checkpoints.current()) if each in committed and each.step}
    if whole and not (first is None and last is None):
        raise ResumableError("Ask for the whole run or for some steps, but not for both.", kind="bad_stretch")
    if not kept and last is None:
        raise ResumableError(
            f"{run} has no checkpoint to compare with. Wait for its first save, or name a last step with --to, to "
            "compare only the metrics.",
            kind="no_checkpoint",
        )
    beginnings = sorted({0, *kept})
    rollbacks = _rollbacks(run, starts)

    def ends_after(step: int) -> list[int]:
        return [end for end in sorted(kept) if end > step and not _is_reached_twice(end, step, rollbacks)]

    if whole:
        first = 0
        last = max(kept)
    elif first is None and last is None:
        candidates = [(step, ends[0]) for step in beginnings if (ends := ends_after(step))] or [(0, max(kept))]
        first, last = _shortest(candidates, starts)
    elif first is None:
        assert last is not None
        first = max((step for step in beginnings if step < last), default=0)
    if first not in beginnings:
        raise ResumableError(
            f"{run} keeps no checkpoint of step {first:,} to begin at. Choose one of: {_listed(beginnings)}.",
            kind="no_such_checkpoint",
        )
    if last is None:
        last = next(iter(ends_after(first)), first)
    _require_steps(run, first, last, rollbacks)
    on_the_way = [end for end in ends_after(first) if end < last]
    spacing = math.ceil((len(on_the_way) + 1) / _MOST_LEGS)
    return Stretch(first, [*on_the_way[spacing - 1 :: spacing], last], kept)


def _shortest(candidates: list[tuple[int, int]], starts: StartsOfHistory) -> tuple[int, int]:
    """The command is most likely the latest one, so prefer the steps that were taken under the latest conditions."""
    last_change = max(starts.changes_of_conditions(), default=0)
    return min(candidates, key=lambda steps: (steps[0] < last_change, steps[1] - steps[0], -steps[0]))


def _require_steps(run: Path, first: int, last: int, rollbacks: list[range]) -> None:
    steps_taken = Ledger(run).progress().step
    if not first < last <= steps_taken:
        raise ResumableError(
            f"There is nothing to reproduce from step {first:,} to step {last:,}, in a run of {steps_taken:,} steps. "
            "The last step must come after the first, and be one that the run has taken.",
            kind="bad_stretch",
        )
    if _is_reached_twice(last, first, rollbacks):
        raise ResumableError(
            f"The run took step {last:,} twice, as it went back after a divergence. End before the checkpoint that it "
            "went back to, or after the steps that it passed over.",
            kind="bad_stretch",
        )


def _rollbacks(run: Path, starts: StartsOfHistory) -> list[range]:
    """The steps that the spike guard has made the run reach twice."""
    passed_over = [each["step"] for each in Ledger(run).steps(b'"passed_over"') if "passed_over" in each]
    ways_back = [each["progress"]["step"] for each in starts.records if each["cause"].startswith("gone back")]
    return [range(max((back for back in ways_back if back < step), default=step), step + 1) for step in passed_over]


def _is_reached_twice(step: int, first: int, rollbacks: list[range]) -> bool:
    """A script that goes on from `first` would stop at its first arrival there, and the history has the second."""
    return any(step in steps and first < steps.start for steps in rollbacks)


def _conditions(start: Record) -> object:
    inputs = Inputs.of(start)
    environment = inputs.environment
    ranks = None if environment.get("rank_independent") else environment.get("ranks")
    return inputs.settings, ranks, environment.get("engine")


def _listed(steps: list[int]) -> str:
    shown = list(map(str, steps))
    return ", ".join(shown if len(shown) <= 12 else [*shown[:6], "...", *shown[-6:]])
