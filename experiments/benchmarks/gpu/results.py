"""What a benchmark gives back, and how that is shown."""

import contextlib
import statistics
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Goal:
    """One thing that resumable is meant to achieve.

    Attributes:
        wanted: A sentence that states the goal.
        found: A sentence with the figures that decide it.
        is_met: The verdict.
        is_about_time: Whether the verdict needs a real device at full size to mean anything.
    """

    wanted: str
    found: str
    is_met: bool
    is_about_time: bool = True


@dataclass
class Result:
    """All that one benchmark has found. Missing a goal is no failure; an error is.

    Attributes:
        name: The benchmark's name on the command line.
        title: A heading.
        method: How it measures, in a few sentences.
        table: The rows, the first of which holds the columns' names.
        goals: What it was meant to show.
        notes: Further sentences about this run.
        failures: A sentence for each part that ended in an error.
        figures: The numbers of every round, with times in seconds.
    """

    name: str
    title: str
    method: str = ""
    table: list[list[str]] = field(default_factory=list)
    goals: list[Goal] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)

    @contextlib.contextmanager
    def attempt(self, part: str) -> Iterator[None]:
        """Print and record an error in this `part` of the benchmark, and let the other parts go on."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            first_line = str(error).strip().partition("\n")[0]
            self.failures.append(f"{part} failed with `{type(error).__name__}: {first_line}`.")

    def markdown(self, judges_times: bool) -> str:
        """Return a section of a page. Unless it `judges_times`, goals about time get no verdict."""
        paragraphs = [f"## {self.title}", self.method, _markdown_table(self.table), *self.notes]
        for goal in self.goals:
            if goal.is_about_time and not judges_times:
                paragraphs.append(f"{goal.wanted} This run gives no verdict on it.")
            else:
                verdict = "The goal was met." if goal.is_met else "The goal was missed."
                paragraphs.append(f"{goal.wanted} {goal.found} **{verdict}**")
        paragraphs += self.failures
        return "\n\n".join(filter(None, paragraphs))


def with_spread(values: Sequence[float], scale: float, digits: int = 1) -> str:
    """Show the median of `values` times `scale`, and then the lowest and the highest, as in "3.0 (2.9 to 3.4)"."""
    median, low, high = (f"{pick(values) * scale:,.{digits}f}" for pick in (statistics.median, min, max))
    return f"{median} ({low} to {high})" if len(values) > 1 else median


def _markdown_table(table: list[list[str]]) -> str:
    if len(table) < 2:
        return ""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    rows = [table[0], ["-" * width for width in widths], *table[1:]]
    padded = [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in padded)
