"""Comparing a reproduction with the original, leg by leg."""

import fnmatch
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from resumable.errors import ResumableError
from resumable.history.ledger import Ledger
from resumable.history.records import nan_if_null
from resumable.tools.diff import Gap, compare_checkpoints
from resumable.tools.inputs import Pairs
from resumable.tools.reproduce.variables import compare_variables


@dataclass
class StepRecords:
    """What the ledger has of one step.

    Args:
        values: Its metrics and its validation's, by tag.
        samples: How many it had.
        data: Their checksum, if it has one.
        closing_tags: Of what was recorded after the run's end, which a reproduction does not get to.
    """

    values: dict[str, Any] = field(default_factory=dict)
    samples: int | None = None
    data: str | None = None
    closing_tags: set[str] = field(default_factory=set)


def read_steps(run: Path, after: int, up_to: int) -> dict[int, StepRecords]:
    """Return what a `run` has recorded of each step `after` one and `up_to` another, in order."""
    steps: dict[int, StepRecords] = {}
    for record in itertools.takewhile(lambda record: record["step"] > after, Ledger(run).steps_backwards()):
        if record["step"] > up_to:
            continue
        step = steps.setdefault(record["step"], StepRecords())
        if record["kind"] == "closing":
            step.closing_tags |= record["values"].keys()
            continue
        step.values = record["values"] | step.values
        if record["kind"] == "step":
            step.samples = record["samples"]
            step.data = record.get("data")
    return dict(reversed(steps.items()))


class Comparison:
    """What has been found so far.

    Args:
        original: The original's folder.
        first: The step that the reproduction goes on from.
        last: The last that it is to take.
        ignore: Patterns for the metrics and the variables that do not count.

    Attributes:
        expected: By step, what the original has recorded.
        reached: The last step that has been compared.
        parts_at: The first step with other metrics, if there is one.
        values: Those metrics.
        values_compared: How many have had the same bits.
        tags: Their tags.
        tags_not_compared: The original's other tags, which were ignored, or come after the script is stopped.
        samples: How many the steps have had.
        steps_with_same_data: How many have had the original's checksum.
        other_data: The first step with another checksum, the original's, and the present one.
        checkpoints: The steps at which the state was the same.
        tensors_compared: How many the latest checkpoint had.
        state_differs_at: The step of the first checkpoint that differs, if there is one.
        tensors: Those that differ in it, furthest apart first.
        variables: The names of those in plain variables and attributes that do.
        state: What else does.

    Raises:
        ResumableError: The original's ledger lacks some of the steps.
    """

    def __init__(self, original: Path, first: int, last: int, ignore: Sequence[str]) -> None:
        self.expected = read_steps(original, first, last)
        for step in range(first + 1, last + 1):
            if step not in self.expected or self.expected[step].samples is None:
                raise ResumableError(
                    f"The ledger of {original} lacks step {step:,}, so there is nothing to compare that with. "
                    "`resumable verify` shows the damage.",
                    kind="ledger_gap",
                )
        self._ignore = ignore
        self._is_ignored: dict[str, bool] = {}
        self.reached = first
        self.parts_at: int | None = None
        self.values: Pairs = {}
        self.values_compared = 0
        self.tags: set[str] = set()
        self.tags_not_compared: set[str] = set()
        self.samples = 0
        self.steps_with_same_data = 0
        self.other_data: tuple[int, str, str] | None = None
        self.checkpoints: list[int] = []
        self.tensors_compared = 0
        self.state_differs_at: int | None = None
        self.tensors: dict[str, Gap] = {}
        self.variables: list[str] = []
        self.state: Pairs = {}

    @property
    def has_difference(self) -> bool:
        """Whether any metric or any state has differed."""
        return self.parts_at is not None or self.state_differs_at is not None

    def compare_steps(self, run: Path, first: int, up_to: int, has_validated: bool) -> None:
        """Compare the steps that the reproduction has taken.

        Args:
            run: Its folder.
            first: The step that it went on from.
            up_to: The last to compare.
            has_validated: Whether its last step is known to have had its validation.
        """
        self.values_compared = self.samples = self.steps_with_same_data = 0
        self.tags_not_compared.clear()
        # From the beginning each time, as a leg may begin with the validation that the one before has left.
        steps = read_steps(run, first, up_to)
        for step, found in steps.items():
            self.reached = step
            self._compare_data(step, found)
            if unequal := self._unequal_values(self.expected[step], found, has_validated or step + 1 in steps):
                self.parts_at = step
                self.values = unequal
                return

    def compare_state(self, step: int, originals: Path, reproduced: Path) -> None:
        """Compare the checkpoints of a `step`, in the folders of the `originals` and of the `reproduced` one."""
        self.tensors, self.state, self.tensors_compared = compare_checkpoints(originals, reproduced)
        unequal, equal_count = compare_variables(originals, reproduced)
        self.variables = [name for name in unequal if not self._ignores(name.removeprefix("variable "))]
        self.tensors_compared += equal_count + len(self.variables)
        if self.tensors or self.state or self.variables:
            self.state_differs_at = step
        else:
            self.checkpoints.append(step)

    def _compare_data(self, step: int, found: StepRecords) -> None:
        self.samples += found.samples or 0
        expected = self.expected[step].data
        if expected and expected == found.data:
            self.steps_with_same_data += 1
        elif expected and found.data and not self.other_data:
            self.other_data = step, expected, found.data

    def _unequal_values(self, expected: StepRecords, found: StepRecords, is_whole: bool) -> Pairs:
        self.tags_not_compared |= expected.closing_tags
        unequal: Pairs = {}
        if expected.samples != found.samples:
            unequal["samples"] = expected.samples, found.samples
        for tag, value in expected.values.items():
            if self._ignores(tag) or not (tag in found.values or is_whole):
                self.tags_not_compared.add(tag)
            elif tag not in found.values:
                unequal[tag] = nan_if_null(value), None
            elif repr(value) != repr(found.values[tag]):  # Unlike ==, this tells 0.0 from -0.0.
                unequal[tag] = nan_if_null(value), nan_if_null(found.values[tag])
            else:
                self.values_compared += 1
                self.tags.add(tag)
        return unequal

    def _ignores(self, tag: str) -> bool:
        if tag not in self._is_ignored:
            self._is_ignored[tag] = any(tag == each or fnmatch.fnmatchcase(tag, each) for each in self._ignore)
        return self._is_ignored[tag]
