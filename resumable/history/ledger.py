"""Reads and writes the ledger: what has happened in a run, as JSON Lines that are only ever appended.

Each start of the run writes a segment of its own, which names the start and the step that it resumed from. The run's
history is that chain of segments, each cut where the next one took over. `records.py` says what the lines hold.

    ledger/start-0002.jsonl          the segment of the second start
    ledger/start-0002.rank-3.json    how its rank 3 ended, if that left on its own
    ledger/start-0002.note.json      what it noticed on its way
"""

import itertools
import math
import os
import re
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, cast

from resumable.history.progress import Progress
from resumable.history.records import NoteRecord, SavedRecord, from_line, nan_if_null, stop_record, to_line
from resumable.history.records import Record as Record  # Readers of the ledger take it from here.
from resumable.history.usual_steps import UsualSteps, as_records, read_in_blocks
from resumable.storage.append_only_file import AppendOnlyFile, open_append_only, pieces, read_piece
from resumable.storage.checked_json import FORMAT, check_size
from resumable.storage.files import copy_file, list_names, read_bytes, write_atomically
from resumable.storage.folder_lock import Claim

_SEGMENT = "jsonl"
_FILE = re.compile(r"start-(?P<start>\d{1,9})\.(?P<suffix>jsonl|rank-\d+\.json|note\.json)")
_BLOCK = 1 << 16
# Bounds the memory that reading a corrupt file can take.
_LONGEST_LINE = 64 << 20


def _path(run: Path, start: int, suffix: str = _SEGMENT) -> Path:
    return run / "ledger" / f"start-{start:04d}.{suffix}"


def is_own_file(name: str) -> bool:
    """Say whether a file in `ledger/` is one that a run writes, a later piece or a draft included.

    Args:
        name: The file's name.
    """
    return bool(_FILE.fullmatch(re.sub(r"\.(\d+|draft)$", "", name)))


def storable(values: Mapping[str, float]) -> dict[str, float | None]:
    """Return metrics with None for each that is not finite, as JSON has no NaN.

    Args:
        values: The metrics by tag.
    """
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


def readable(values: Mapping[str, Any]) -> dict[str, float]:
    """Return stored metrics with NaN for each that was not finite.

    Args:
        values: The metrics by tag, as `storable` left them.
    """
    if None not in values.values():  # Nearly always, and a copy is much quicker.
        return dict(values)
    return {name: nan_if_null(value) for name, value in values.items()}


def encode(record: Mapping[str, Any]) -> bytes:
    """Return the line to append to a segment, and refuse one that is too long to be read back.

    Args:
        record: Any record. In a step's, a value that is not finite becomes null.
    """
    line = to_line(record)
    if len(line) > _LONGEST_LINE:
        check_size(f"The record of step {record.get('step')}", len(line), _LONGEST_LINE, "Record fewer metrics.")
    return line


def first_line(opening: Mapping[str, Any]) -> bytes:
    """Return the line that begins a segment, and refuse one that is too long to be read back.

    Args:
        opening: The fields of a `StartRecord`, without "kind", "format" and "time".
    """
    line = to_line({"kind": "start", "format": FORMAT, "time": time.time(), **opening})
    advice = "Keep large data out of config= and settings=: give its path or its hash instead."
    check_size("The record of the run's settings", len(line), _LONGEST_LINE, advice)
    return line


def open_segment(claim: Claim, start: int, line: bytes) -> AppendOnlyFile:
    """Create a start's segment, and return it for appending.

    Args:
        claim: This process's claim on the run's folder.
        start: The start's number.
        line: Its `first_line`.
    """
    return open_append_only(_path(claim.run, start), line, claim)


def report_ending(run: Path, start: int, rank: int, status: str, cause: str) -> None:
    """Record why a rank leaves on its own. Its launcher may end rank 0 before that has heard of it.

    Args:
        run: The run's folder.
        start: The start's number.
        rank: The rank that leaves.
        status: How it ends, such as "failed".
        cause: Why, in words.
    """
    write_atomically(_path(run, start, f"rank-{rank}.json"), to_line(stop_record(status, cause)))


def add_note(run: Path, start: int, text: str, inexact_kernels: Sequence[str] = ()) -> None:
    """Store a start's note. It has a file of its own, so that a reader need not search the segment for it.

    Args:
        run: The run's folder.
        start: The start's number.
        text: The note, which replaces that start's earlier one.
        inexact_kernels: Those with no deterministic form that the start has run.
    """
    record: NoteRecord = {"kind": "note", "text": text}
    if inexact_kernels:
        record["inexact_kernels"] = list(inexact_kernels)
    write_atomically(_path(run, start, "note.json"), to_line(record))


class Ledger:
    """Reads the files that a run's ledger had when this object was made.

    Several methods take `containing`. Lines without those bytes are passed over undecoded, which is much quicker.

    Args:
        run: The run's folder.

    Attributes:
        starts: The numbers of the starts that have a segment, oldest first.
        last_start: The newest start that has left any file, or 0.
    """

    def __init__(self, run: Path) -> None:
        self._run = run
        self._names = list_names(run / "ledger")
        matches = filter(None, map(_FILE.fullmatch, self._names))
        files = [(int(match["start"]), match["suffix"]) for match in matches]
        self._side_files = [(start, suffix) for start, suffix in files if suffix != _SEGMENT]
        self.starts = sorted(start for start, suffix in files if suffix == _SEGMENT)
        # A start that ended before its first step may have left only a report.
        self.last_start = max((start for start, _ in files), default=0)

    def opening(self, start: int) -> Record | None:
        """Return the `StartRecord` of a start, or None if it is corrupt.

        Args:
            start: One of `starts`.
        """
        path = _path(self._run, start)
        with read_piece(path) as file:
            record = from_line(file.readline(_LONGEST_LINE), path)
        return record if record and record["kind"] == "start" else None

    def ending(self, start: int) -> Record | None:
        """Return the `StopRecord` of a start, or None if it is running or did not live to write one.

        Args:
            start: The start's number.
        """
        return self._stop_record(start) or self.reported_ending(start)

    def has_stop_record(self, start: int) -> bool:
        """Return whether a start's segment has been closed.

        Args:
            start: The start's number.
        """
        return self._stop_record(start) is not None

    def _stop_record(self, start: int) -> Record | None:
        last = next(self.backwards(start), None)
        return last if last and last["kind"] == "stop" and "scores" in last else None

    def reported_ending(self, start: int) -> Record | None:
        """Return the `StopRecord` of the first rank that left on its own, if any did.

        Args:
            start: The start's number.
        """
        return min(self._side_records(start, "stop"), key=lambda record: record["time"], default=None)

    def notes(self, start: int) -> list[str]:
        """Return what `add_note` has stored.

        Args:
            start: The start's number.
        """
        return [record["text"] for record in self._side_records(start, "note")]

    def inexact_kernels(self, start: int) -> list[str]:
        """Return the kernels with no deterministic form that a start has run.

        Args:
            start: The start's number.
        """
        return [kernel for record in self._side_records(start, "note") for kernel in record.get("inexact_kernels", [])]

    def _side_records(self, start: int, kind: str) -> list[Record]:
        paths = [_path(self._run, start, suffix) for number, suffix in self._side_files if number == start]
        return [record for record in map(_read_side_file, paths) if record and record["kind"] == kind]

    def records(self, start: int, containing: bytes = b"") -> Iterator[Record]:
        """Yield a segment's records, oldest first, and warn of each corrupt line.

        Args:
            start: The start's number.
            containing: Only lines with these bytes are read.
        """
        return as_records(self._parts(start, containing), containing)

    def _parts(self, start: int, containing: bytes = b"") -> Iterator[UsualSteps | Record]:
        for path in pieces(_path(self._run, start), self._names):
            with read_piece(path) as file:
                yield from read_in_blocks(file, path, containing, _LONGEST_LINE)

    def backwards(self, start: int, containing: bytes = b"") -> Iterator[Record]:
        """Yield a segment's sound records, newest first, reading no more of it than is asked for.

        Args:
            start: The start's number.
            containing: Only lines with these bytes are read.
        """
        for path in reversed(pieces(_path(self._run, start), self._names)):
            with read_piece(path) as file:
                for line in _lines_backwards(file, containing):
                    if record := from_line(line, path):
                        yield record

    def chain(self, parent: float = math.inf, last_step: float = math.inf) -> list[tuple[int, float]]:
        """Return the starts that make up the run's history, oldest first, each with the last step of it that counts.

        Args:
            parent: The start that the history ends in. By default it is the newest.
            last_step: The step that the history ends at. By default there is no limit.
        """
        chain: list[tuple[int, float]] = []
        for start in reversed(self.starts):
            if start > parent:  # The run has gone back to before this start.
                continue
            chain.append((start, last_step))
            if opening := self.opening(start):
                parent = opening["parent"]
                last_step = min(last_step, opening["progress"]["step"])
                continue
            # Without its first line, the segment's first step shows where it took over.
            steps = (record for record in self.records(start) if record["kind"] == "step")
            if first := next(steps, None):
                last_step = min(last_step, first["step"] - 1)
        return chain[::-1]

    def steps(self, containing: bytes = b"") -> Iterator[Record]:
        """Yield the `StepRecord` of each step in the run's history, and each `ScoresRecord`, oldest first.

        Args:
            containing: Only lines with these bytes are read.
        """
        return as_records(self.steps_in_blocks(containing), containing)

    def steps_in_blocks(self, containing: bytes = b"") -> Iterator[UsualSteps | Record]:
        """Yield what `steps` does, but leave most steps undecoded, in groups.

        Args:
            containing: Only lines with these bytes are read, and the others of their group.
        """
        for start, last_step in self.chain():
            for part in self._parts(start, containing):
                if isinstance(part, UsualSteps) and part.end_by(last_step):
                    yield part
                else:
                    yield from _those_that_count(as_records([part], containing), last_step)

    def values_in_blocks(self, containing: bytes = b"") -> Iterator[list[Record]]:
        """Yield lists of the records of `steps`, each of which may have no more than its "step" and "values".

        Args:
            containing: Only lines with these bytes are read, and the others of their group.
        """
        for part in self.steps_in_blocks(containing):
            yield part.decoded_results() if isinstance(part, UsualSteps) else [part]

    def steps_backwards(self, containing: bytes = b"") -> Iterator[Record]:
        """Yield what `steps` does, newest first.

        Args:
            containing: Only lines with these bytes are read.
        """
        for start, last_step in reversed(self.chain()):
            yield from _those_that_count(self.backwards(start, containing), last_step)

    def saves_backwards(self) -> Iterator[SavedRecord]:
        """Yield the record of each committed checkpoint, newest first, also of those that have been pruned since."""
        for start in reversed(self.starts):
            for record in self.backwards(start, b'"saved"'):
                if record["kind"] == "saved":
                    yield cast(SavedRecord, record)

    def progress(self) -> Progress:
        """Return the counters after the last finished step: the last that were recorded, plus the steps since."""
        for start in reversed(self.starts):
            later_steps: list[Record] = []
            for record in self.backwards(start):
                if "progress" in record:
                    progress = Progress(**record["progress"])
                    for step in reversed(later_steps):
                        progress.advance(step)
                    return progress
                if record["kind"] == "step":
                    later_steps.append(record)
        return Progress()

    def faults(self, saved_step: int) -> list[str]:
        """Read the whole ledger, and describe each part that is corrupt or missing.

        Args:
            saved_step: The step of the newest checkpoint, which the ledger should reach.
        """
        faults = []
        for start, suffix in self._side_files:
            path = _path(self._run, start, suffix)
            if not _read_side_file(path):
                faults.append(f"{path} does not match its checksum")
        last_steps = dict(self.chain())
        expected = 1
        with warnings.catch_warnings(record=True) as corrupt_lines:
            warnings.simplefilter("always")
            for start in self.starts:
                if not self.opening(start):
                    faults.append(f"{_path(self._run, start)} has no sound first line")
                for record in self.records(start):
                    if record["kind"] != "step" or record["step"] > last_steps.get(start, 0):
                        continue
                    if record["step"] > expected:
                        faults.append(f"the ledger lacks steps {expected:,} to {record['step'] - 1:,}")
                    expected = record["step"] + 1
        if expected <= saved_step:
            faults.append(f"the ledger lacks steps {expected:,} to {saved_step:,}, which are saved")
        return [str(warning.message) for warning in corrupt_lines] + faults

    def copy(self, start: int, step: int, to: Path, cause: str) -> None:
        """Give another run the history up to a step, as if this one had been interrupted there.

        Args:
            start: The start that took the step.
            step: The last step to copy.
            to: The other run's folder.
            cause: What its ledger gives as the reason for the stop.
        """
        for earlier, _ in self.chain(start, step)[:-1]:
            for name in self._names:
                if name.startswith(f"start-{earlier:04d}.") and is_own_file(name):
                    copy_file(self._run / "ledger" / name, to / "ledger" / name, may_link=True)
        stop = stop_record("interrupted", cause)
        stop["scores"] = {}
        lines = itertools.chain(self._lines_up_to(start, step), [encode(stop)])
        write_atomically(_path(to, start), lines)
        if kernels := self.inexact_kernels(start):
            add_note(to, start, " ".join(self.notes(start)), kernels)

    def _lines_up_to(self, start: int, step: int) -> Iterator[bytes]:
        """A segment's sound lines up to a step, without those that tell of its end."""
        for part in self._parts(start):
            if isinstance(part, UsualSteps) and part.end_by(step):
                yield b"".join(part.lines)
                continue
            for record in as_records([part]):
                if record["kind"] not in ("closing", "stop") and record.get("step", 0) <= step:
                    yield encode(record)


def _read_side_file(path: Path) -> Record | None:
    return from_line(read_bytes(path, _LONGEST_LINE), path)


def _lines_backwards(file: IO[bytes], containing: bytes) -> Iterator[bytes]:
    position = file.seek(0, os.SEEK_END)
    partial = b""  # The end of a line that begins before `position`.
    while position:
        # Growing with a long line keeps the time linear.
        size = min(position, max(_BLOCK, len(partial)))
        position = file.seek(position - size)
        block = file.read(size) + partial
        if position:
            first_line_size = block.find(b"\n") + 1 or len(block)
            partial = block[: min(first_line_size, _LONGEST_LINE)]
            block = block[first_line_size:]
        if containing in block:
            lines = block.splitlines(keepends=True)
            yield from (line for line in reversed(lines) if line.find(containing) >= 0)


def _those_that_count(records: Iterator[Record], last_step: float) -> Iterator[Record]:
    # A closing validation is off the schedule: a run that went on past it never had it.
    kinds = ("step", "scores", "closing") if last_step == math.inf else ("step", "scores")
    return (record for record in records if record["kind"] in kinds and record["step"] <= last_step)
