"""The ledger: what happened, as JSON Lines that are only ever appended.

Each start of the run writes a segment of its own, which names the segment and the step that it resumed from. History
is that chain, each segment cut where the next one took over. Every line carries its checksum.
"""

import math
import os
import re
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from resumable.progress import Progress
from resumable.storage import FORMAT, check_format, make_folder, publish, seal, sync, unseal

Record = dict[str, Any]

_SEGMENT = re.compile(r"start-(\d+)\.jsonl")
_BLOCK = 1 << 16


def _segment_path(run: Path, start: int) -> Path:
    return run / "ledger" / f"start-{start:04d}.jsonl"


def storable(values: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


class LedgerWriter:
    def __init__(self, run: Path, start: int, **opening: Any) -> None:
        self._path, self._lock = _segment_path(run, start), threading.Lock()
        make_folder(self._path.parent)
        # Whole from its first moment, so that no segment is without its place in the chain.
        publish(self._path, seal({"kind": "start", "format": FORMAT, "time": time.time(), **opening}))
        self._file = self._path.open("ab")

    def append(self, record: Record) -> None:
        """Readers, and the next start after a kill, see it at once. It outlasts a power cut after `sync`."""
        with self._lock:
            self._file.write(seal(record))
            self._file.flush()

    def sync(self) -> None:
        sync(self._path)

    def close(self) -> None:
        self.sync()
        self._file.close()


def report_failure(run: Path, start: int, rank: int, cause: str) -> None:
    """For a rank other than 0, whose launcher may end rank 0 before that has heard of it."""
    record = {"kind": "stop", "status": "failed", "cause": f"rank {rank}: {cause}", "time": time.time()}
    publish(_segment_path(run, start).with_suffix(f".rank-{rank}.json"), seal(record))


class Ledger:
    """Reads the ledger as it is at each call."""

    def __init__(self, run: Path) -> None:
        self._run = run

    def starts(self) -> list[int]:
        return sorted(int(match[1]) for path in self._run.glob("ledger/*") if (match := _SEGMENT.fullmatch(path.name)))

    def opening(self, start: int) -> Record | None:
        """A segment's first record, unless that is damaged."""
        path = _segment_path(self._run, start)
        with path.open("rb") as file:
            record = unseal(file.readline())
        if record:
            check_format(record["format"], path)
        return record

    def ending(self, start: int) -> Record | None:
        """How a start ended, if it lived to say so."""
        last = next(self.backwards(start), None)
        return last if last and last["kind"] == "stop" else self.reported_failure(start)

    def reported_failure(self, start: int) -> Record | None:
        paths = self._run.glob(f"ledger/{_segment_path(self._run, start).stem}.rank-*.json")
        reports = [record for path in paths if (record := unseal(path.read_bytes()))]
        return min(reports, key=lambda record: record["time"], default=None)

    def records(self, start: int, containing: bytes = b"") -> Iterator[Record]:
        path = _segment_path(self._run, start)
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if containing not in line:
                    continue
                if record := unseal(line):
                    yield record
                elif line.endswith(b"\n"):  # A kill tears only the last line, whose step no bundle includes.
                    warnings.warn(f"Line {number} of {path} is damaged; the history lacks it.", stacklevel=2)

    def backwards(self, start: int) -> Iterator[Record]:
        """Newest first, reading no more of the file than is asked for."""
        with _segment_path(self._run, start).open("rb") as file:
            position, partial = file.seek(0, os.SEEK_END), b""
            while position:
                size = min(position, max(_BLOCK, len(partial)))
                position = file.seek(position - size)
                lines = (file.read(size) + partial).splitlines(keepends=True)
                partial = lines.pop(0) if position else b""
                yield from filter(None, map(unseal, reversed(lines)))

    def progress(self) -> Progress:
        for start in reversed(self.starts()):
            later: list[Record] = []
            for record in self.backwards(start):
                if "progress" in record:
                    progress = Progress(**record["progress"])
                    for step in reversed(later):
                        progress.advance(step)
                    return progress
                if record["kind"] == "step":
                    later.append(record)
        return Progress()

    def steps(self, containing: bytes = b"") -> Iterator[Record]:
        """The record of each step that still counts, in order, and then that of a closing validation."""
        for start, last_step in self._chain():
            for record in self.records(start, containing):
                if record["kind"] == "step" and record["step"] > last_step:
                    break
                # A closing validation is off the schedule: a run that went on past it never had it.
                if record["kind"] == "step" or (record["kind"] == "closing" and last_step == math.inf):
                    yield record

    def _chain(self) -> list[tuple[int, float]]:
        """(start, the last of its steps that counts), oldest first."""
        chain: list[tuple[int, float]] = []
        parent, last_step = math.inf, math.inf
        for start in reversed(self.starts()):
            if start <= parent:
                chain.append((start, last_step))
                if opening := self.opening(start):
                    parent, last_step = opening["parent"], min(last_step, opening["progress"]["step"])
                elif first := next((record for record in self.records(start) if record["kind"] == "step"), None):
                    last_step = min(last_step, first["step"] - 1)
        return chain[::-1]
