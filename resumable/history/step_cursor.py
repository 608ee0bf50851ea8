"""Goes through two runs' histories side by side, without decoding the steps that have the same text in both."""

import collections
import itertools
import operator
from collections.abc import Iterator
from typing import Any

from resumable.history.ledger import Ledger
from resumable.history.records import Record
from resumable.history.usual_steps import UsualSteps

# A step's number, and all that it has recorded: "samples", "weight", and its metrics by tag.
StepValues = tuple[int, dict[str, Any]]


def steps_side_by_side(one: Ledger, other: Ledger) -> Iterator[tuple[StepValues, StepValues]]:
    """Yield the next step of each history until one ends. Pairs that are the same may be left out.

    Args:
        one: A run's ledger.
        other: Another's. If one of the two lacks a step, the numbers in a pair differ.
    """
    first = _Cursor(one)
    second = _Cursor(other)
    while (first_step := first.take_step()) and (second_step := second.take_step()):
        yield first_step, second_step
        # The last of the equal lines is left to decode, as more records of its step may follow it.
        count = max(first.count_equal_lines(second) - 1, 0)
        first.skip(count)
        second.skip(count)


class _Cursor:
    """A place in a run's history."""

    def __init__(self, ledger: Ledger) -> None:
        self._parts = ledger.steps_in_blocks()
        self.usual: UsualSteps | None = None  # Those that it is in.
        self.position = 0  # The index of the first of them that has been neither decoded nor skipped.
        self._decoded: collections.deque[Record] = collections.deque()  # Not yet taken.

    def take_step(self) -> StepValues | None:
        """Move past the next step, or return None at the end. It has several records if a validation followed it."""
        record = self._peek()
        if record is None:
            return None
        step = record["step"]
        values: dict[str, Any] = {}
        while record is not None and record["step"] == step:
            for name in ("samples", "weight"):
                if name in record:
                    values[name] = record[name]
            values |= record["values"]
            self._decoded.popleft()
            record = self._peek()
        return step, values

    def count_equal_lines(self, other: "_Cursor") -> int:
        """How many of the next lines are usual steps with the same result in both. Call it after `take_step`."""
        if not self.usual or not other.usual:
            return 0
        # `take_step` has looked at the next line, so the position is one beyond it.
        our_first = self.position - 1
        their_first = other.position - 1
        if self.usual.results[our_first] != other.usual.results[their_first]:
            return 0
        are_equal = map(operator.eq, self.usual.results[our_first:], other.usual.results[their_first:])
        return len(list(itertools.takewhile(bool, are_equal)))

    def skip(self, count: int) -> None:
        """Move past some of the lines that `count_equal_lines` has counted."""
        if count:
            self._decoded.clear()
            self.position += count - 1

    def _peek(self) -> Record | None:
        while not self._decoded:
            if self.usual and self.position < len(self.usual.lines):
                self._decoded += self.usual.decoded_results(self.position, self.position + 1)
                self.position += 1
                continue
            part = next(self._parts, None)
            self.usual = part if isinstance(part, UsualSteps) else None
            self.position = 0
            if part is None:
                return None
            if isinstance(part, dict):
                self._decoded.append(part)
        return self._decoded[0]
