"""How large each step is, when a schedule or a resume changes that in the middle of an epoch."""

from collections.abc import Mapping
from typing import Any

from resumable.errors import ResumableError
from resumable.samplers import whole_number

# Which samples make a step: the sampler's "limits", the "width" (micro-batches in a step), and how many samples or
# tokens a step "holds". One that takes over in mid-epoch also says after how many of the epoch's steps, in "from".
Layout = dict[str, Any]


class MicroBatches:
    """The number of micro-batches in each step, over all ranks.

    Args:
        given: One number, or a dict from a number of finished steps to the number from then on.

    Raises:
        ResumableError: If a dict has no entry for 0.
    """

    def __init__(self, given: int | Mapping[Any, int]) -> None:
        by_step = given if isinstance(given, Mapping) else {0: given}
        self._counts = dict(sorted(map(_checked_entry, by_step.items())))
        if 0 not in self._counts:
            raise ResumableError(
                f"A schedule of micro_batches must say how the run begins, but got {given}. "
                "Give it an entry for 0 finished steps, as in {0: 2, 1000: 8}.",
                kind="bad_micro_batches",
            )
        self.counts = list(self._counts.values())

    @property
    def setting(self) -> int | dict[str, int]:
        """What a checkpoint stores. The constructor takes it back."""
        if len(self._counts) == 1:
            return self._counts[0]
        return {str(step): count for step, count in self._counts.items()}

    def after(self, steps: int) -> int:
        """The number in the step that follows so many finished `steps`."""
        return next(count for first, count in reversed(self._counts.items()) if first <= steps)

    def changes_after(self, steps: int) -> list[int]:
        """The numbers of finished steps, above `steps`, at which the number changes."""
        return [first for first in self._counts if first > steps]

    def require_multiples(self, ranks: int, reason: str) -> None:
        """Refuse a number that so many `ranks` cannot share equally, which they must for a `reason`."""
        for count in self.counts:
            if count % ranks:
                raise ResumableError(
                    f"{reason}, so micro_batches ({count}) must be a multiple of the ranks ({ranks}). "
                    f"Write micro_batches={(count // ranks + 1) * ranks}, for example.",
                    kind="unequal_micro_batches",
                )


def _checked_entry(entry: tuple[Any, int]) -> tuple[int, int]:
    step, count = entry
    step = int(step) if isinstance(step, str) and step.isdecimal() else step  # JSON's keys are text.
    return whole_number("A step in micro_batches", step, 0), whole_number("micro_batches", count, 1)


class EpochLayouts:
    """The layouts of the present epoch, which each checkpoint stores.

    A resume under which a step holds as much as before, such as half the batch size and twice the micro-batches, keeps
    the saved layout for good. Its steps have the samples that they would have had, in other micro-batches.

    Args:
        limits: Those of the script's sampler.
        capacity: What one of its batches holds.
        micro_batches: What the script asks for.

    Attributes:
        first: The layout that the epoch begins with.
        changes: Those that take over later, in order. Some may come after the epoch's end.
        steps_before: The run's steps before this epoch.
    """

    def __init__(self, limits: Mapping[str, Any], capacity: int, micro_batches: MicroBatches) -> None:
        self._limits = dict(limits)
        self._capacity = capacity
        self._micro_batches = micro_batches
        self.first = self.requested(0)
        self.start_epoch(0)

    @property
    def stored(self) -> Layout:
        """All of them, for `resume`."""
        return {**self.first, "changes": self.changes} if self.changes else self.first

    def requested(self, step: int) -> Layout:
        """The layout that the script asks for once the run has finished `step`."""
        width = self._micro_batches.after(step)
        return {"limits": self._limits, "width": width, "holds": self._capacity * width}

    def at(self, cur_step: int) -> Layout:
        """The layout of the step that follows `cur_step` of this epoch's."""
        return next((change for change in reversed(self.changes) if change["from"] <= cur_step), self.first)

    def start_epoch(self, steps_before: int) -> None:
        """Move on to an epoch that has so many `steps_before` it."""
        self.steps_before = steps_before
        requested = self.requested(steps_before)
        if not _is_equivalent(self.first, requested):
            self.first = requested
        self.changes = self._scheduled_after(steps_before)

    def resume(self, saved: Layout, step: int, cur_step: int, is_changed: bool) -> None:
        """Go on from a checkpoint.

        Args:
            saved: What `stored` was then.
            step: The run's finished steps.
            cur_step: Those of them that are of this epoch.
            is_changed: Whether the script asks for other batches than it did. A run of format 1 may otherwise be on a
                layout that it had asked to leave, and keeps that until the epoch ends.
        """
        self.steps_before = step - cur_step
        requested = self.requested(step)
        is_same_kind_of_sampler = saved.get("limits", {}).keys() == self._limits.keys()
        self.first = {key: saved[key] for key in requested} if is_same_kind_of_sampler else requested
        if not cur_step:
            self.start_epoch(step)
            return
        saved_changes = saved.get("changes", []) if is_same_kind_of_sampler else []
        self.changes = [change for change in saved_changes if change["from"] <= cur_step]
        present = self.at(cur_step)
        has_same_unit = bool(self.first["limits"].get("max_tokens")) == bool(self._limits.get("max_tokens"))
        if not has_same_unit:
            return
        if is_changed and present["holds"] != requested["holds"]:
            self.changes = [change for change in self.changes if change["from"] < cur_step]
            if self.at(cur_step)["holds"] != requested["holds"]:
                self.changes.append({**requested, "from": cur_step})
        self.changes += self._scheduled_after(step)

    def is_provisional(self, cur_step: int) -> bool:
        """Whether the steps after `cur_step` are not what the script asks for, and will be only in the next epoch."""
        return not _is_equivalent(self.at(cur_step), self.requested(self.steps_before + cur_step))

    def _scheduled_after(self, step: int) -> list[Layout]:
        firsts = self._micro_batches.changes_after(step)
        return [{**self.requested(first), "from": first - self.steps_before} for first in firsts]


def _is_equivalent(layout: Layout, requested: Layout) -> bool:
    """Tell whether a layout's steps hold what the script asks for, even if in another number of micro-batches."""
    if layout["width"] == requested["width"]:
        return layout["limits"] == requested["limits"]
    return layout["holds"] == requested["holds"]
