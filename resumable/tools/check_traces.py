"""The traces that `check` compares: how a script is made to leave one, and where two of them first differ.

A trace has a record for each rank and step, which `lifecycle/check_tracer.py` writes from inside the script. A record
holds the "start", "rank", "step" and "epoch", whether it is the state that a start "begins" with, and under "parts" a
hash of the batch, of each metric and of each piece of state. Its "kernels" are those with no deterministic form.
"""

import enum
import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from resumable.errors import ResumableError
from resumable.lifecycle.check_plan import instructions
from resumable.tools.script_command import ScriptCommand

Trace = list[dict[str, Any]]


class Stage(enum.Enum):
    """Where in a step a difference first shows, which hints at its cause."""

    START = enum.auto()  # In the state that a start begins with.
    BATCH = enum.auto()
    LOSS = enum.auto()
    REST = enum.auto()  # Only after the loss, as in the optimizer or a metric.


class Mismatch(NamedTuple):
    """The first difference between two traces.

    Args:
        step: The step at which they differ.
        stage: Where in that step the difference first shows.
        parts: The names of all that differs at that step.
    """

    step: int
    stage: Stage
    parts: list[str]


def trace_script(command: ScriptCommand, steps: int, save_steps: list[int]) -> Trace:
    """Run a script in a scratch folder, start it again after each planned kill, and return its trace.

    Args:
        command: Starts the script.
        steps: How many steps the script may take.
        save_steps: For each start that is to be killed, the step that it saves. It is killed one step later.

    Raises:
        ResumableError: The script cannot be started, or it ended by itself too early.
    """
    with tempfile.TemporaryDirectory(prefix="resumable-check-") as scratch:
        folder = Path(scratch).resolve()
        log = folder / "log"
        trace: Trace = []
        # A launcher with restarts of its own may get through several starts in one launch.
        while (starts_before := _count_starts(trace)) <= len(save_steps):
            command.run_to_end(folder / "run", instructions(folder, steps, save_steps), log)
            trace = _read_trace(folder)
            was_killed = _ends_at_planned_kill(trace, save_steps)
            ended_as_planned = was_killed or (folder / "finished").exists()
            if _count_starts(trace) == starts_before or not ended_as_planned:
                hint = " Does it pass resume=True to rs.Run?" if starts_before else ""
                raise ResumableError(
                    f"The script ended before the check did.{hint} Its last lines:\n{command.last_lines(log)}",
                    kind="script_ended",
                )
            if not was_killed:
                break
        return trace


def last_step(trace: Trace) -> int:
    """The highest step in a trace.

    Args:
        trace: A trace with at least one record.
    """
    return max(record["step"] for record in trace)


def first_mismatch(reference: Trace, other: Trace) -> Mismatch | None:
    """Find where two traces first differ, or return None if they are the same.

    Args:
        reference: The trace of an unbroken run.
        other: The trace of another run, which may have taken some steps twice because it was killed.
    """
    expected = {(record["step"], record["rank"]): record["parts"] for record in reference}
    differing: dict[tuple[int, int, bool], list[str]] = {}
    for record in other:
        expected_parts = expected.get((record["step"], record["rank"]), {})
        found_parts = record["parts"]
        # A start that has only just resumed has no batch and no metrics of that step to show.
        names = found_parts if record["begins"] else expected_parts | found_parts
        unequal = [name for name in names if expected_parts.get(name) != found_parts.get(name)]
        if unequal:
            moment = (record["start"], record["step"], record["begins"])
            differing.setdefault(moment, []).extend(unequal)

    if differing:
        earliest = min(differing)
        _, step, begins = earliest
        parts = list(dict.fromkeys(differing[earliest]))  # Several ranks may name the same part.
        return Mismatch(step, _stage(parts, begins), [name.removeprefix("value ") for name in parts])
    if last_step(reference) != last_step(other):
        return Mismatch(min(last_step(reference), last_step(other)), Stage.REST, ["when the run ends"])
    return None


def _stage(parts: list[str], begins: bool) -> Stage:
    if begins:
        return Stage.START
    if "batch" in parts:
        return Stage.BATCH
    if any(name.startswith("value train/") and name.endswith("/loss") for name in parts):
        return Stage.LOSS
    return Stage.REST


def _count_starts(trace: Trace) -> int:
    return max((record["start"] for record in trace), default=0)


def _ends_at_planned_kill(trace: Trace, save_steps: list[int]) -> bool:
    if not trace:
        return False
    start, step = max((record["start"], record["step"]) for record in trace)
    return start <= len(save_steps) and step > save_steps[start - 1]


def _read_trace(folder: Path) -> Trace:
    trace: Trace = []
    for rank_file in sorted(folder.glob("trace-*")):
        trace += [json.loads(line) for line in rank_file.read_text().splitlines()]
    return trace
