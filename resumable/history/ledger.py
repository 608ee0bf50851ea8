"""The ledger: what happened, as JSON Lines that are only ever appended.

Each start of the run writes a segment of its own, which names the segment and the step that it resumed from. History
is that chain, each segment cut where the next one took over. Every line carries its checksum.
"""

import itertools
import json
import math
import os
import re
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import NoneType
from typing import Any

import orjson

from resumable.history.progress import Progress
from resumable.storage.append_only_file import AppendOnlyFile, open_append_only, pieces, read_piece
from resumable.storage.checked_json import FORMAT, SEAL_SIZE, check_format, check_size, seal, sealed, unseal
from resumable.storage.files import copy_file, list_names, read_bytes, write_atomically
from resumable.storage.folder_lock import Claim

Record = dict[str, Any]

_FILE = re.compile(r"start-(\d{1,9})\.(jsonl|rank-\d+\.json|note\.json)")
_BLOCK = 1 << 16
_LONGEST_LINE = 64 << 20
_NUMBER = (int, float)
# What readers rely on. A record without it counts as damaged.
_FIELDS: dict[str, dict[str, Any]] = {
    "start": {"parent": int, "progress": dict, "cause": str, "time": _NUMBER, "notes": list, "settings": dict},
    "step": {"step": int, "samples": int, "weight": _NUMBER, "values": dict, "seconds": _NUMBER},
    "scores": {"step": int, "values": dict, "progress": dict},
    "closing": {"step": int, "values": dict, "progress": dict},
    "saved": {"start": int, "step": int},
    "stop": {"status": str, "cause": str, "time": _NUMBER},
    "note": {"text": str},
}
_COUNTERS = {name: (*_NUMBER, NoneType) if value is None else _NUMBER for name, value in vars(Progress()).items()}


def _path(run: Path, start: int, ending: str = "jsonl") -> Path:
    return run / "ledger" / f"start-{start:04d}.{ending}"


def storable(values: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


def readable(values: Mapping[str, float | None]) -> dict[str, float]:
    return {name: math.nan if value is None else value for name, value in values.items()}


def encode(record: Record) -> bytes:
    """A line of the ledger. In a step's, a value that is not finite becomes null."""
    # orjson is several times as quick, but refuses what settings may hold: huge integers, and undecodable file names.
    is_step = record["kind"] == "step"
    line = sealed(orjson.dumps(record, option=orjson.OPT_SERIALIZE_NUMPY)) if is_step else seal(record)
    if len(line) > _LONGEST_LINE:
        check_size(f"The record of step {record.get('step')}", len(line), _LONGEST_LINE, "Record fewer metrics.")
    return line


def is_own_file(name: str) -> bool:
    """Whether a file of this name in `ledger/` is one that a run writes."""
    return bool(_FILE.fullmatch(re.sub(r"\.(\d+|draft)$", "", name)))


def mention(tag: str) -> bytes:
    """What every line that has this tag contains, however it is escaped."""
    return max(re.findall(r"[\w/. -]+", tag, re.ASCII), key=len, default="").encode()


def first_line(opening: Record) -> bytes:
    """The record that begins a start's segment. One that is too long to be read back is refused."""
    line = seal({"kind": "start", "format": FORMAT, "time": time.time(), **opening})
    advice = "Keep large data out of config= and settings=: give its path or its hash instead."
    check_size("The record of the run's settings", len(line), _LONGEST_LINE, advice)
    return line


def open_segment(claim: Claim, start: int, line: bytes) -> AppendOnlyFile:
    """Begin a start's segment with its `first_line`."""
    return open_append_only(_path(claim.run, start), line, claim)


def report_ending(run: Path, start: int, rank: int, status: str, cause: str) -> None:
    """For a rank that leaves on its own. Its launcher may end rank 0 before that has heard of it."""
    record = {"kind": "stop", "status": status, "cause": cause, "time": time.time()}
    write_atomically(_path(run, start, f"rank-{rank}.json"), seal(record))


def add_note(run: Path, start: int, text: str) -> None:
    """In a file of its own, so that a reader need not search the segment for it."""
    write_atomically(_path(run, start, "note.json"), seal({"kind": "note", "text": text}))


def _parse(data: bytes, path: Path) -> Record | None:
    record = unseal(data, orjson.loads if data.startswith(b'"kind":"step"', SEAL_SIZE) else json.loads)
    if record and isinstance(record.get("format"), int):
        check_format(record["format"], path)
    if not record or not isinstance(record.get("kind"), str) or record["kind"] not in _FIELDS:
        return None
    fields = _FIELDS[record["kind"]]
    fits = all(map(isinstance, map(record.get, fields), fields.values()))
    if "progress" in record:
        counters = record["progress"]
        fits = fits and isinstance(counters, dict) and counters.keys() == _COUNTERS.keys()
        fits = fits and all(isinstance(counters[name], kind) for name, kind in _COUNTERS.items())
    return record if fits else None


def _counting(records: Iterator[Record], last_step: float) -> Iterator[Record]:
    # A closing validation is off the schedule: a run that went on past it never had it.
    kinds = ("step", "scores", "closing") if last_step == math.inf else ("step", "scores")
    return (record for record in records if record["kind"] in kinds and record["step"] <= last_step)


class Ledger:
    """Reads the files that the ledger had when this was made."""

    def __init__(self, run: Path) -> None:
        self._run, self._names = run, list_names(run / "ledger")
        self._files = [(int(match[1]), match[2]) for name in self._names if (match := _FILE.fullmatch(name))]
        self.starts = sorted(start for start, ending in self._files if ending == "jsonl")
        # A start that ended before its first step may have left only a report.
        self.last_start = max((start for start, _ in self._files), default=0)

    def opening(self, start: int) -> Record | None:
        """A segment's first record, unless that is damaged."""
        with read_piece(path := _path(self._run, start)) as file:
            record = _parse(file.readline(_LONGEST_LINE), path)
        return record if record and record["kind"] == "start" else None

    def ending(self, start: int) -> Record | None:
        """How a start ended, if it lived to say so."""
        last = next(self.backwards(start), None)
        return last if last and last["kind"] == "stop" and "scores" in last else self.reported_ending(start)

    def reported_ending(self, start: int) -> Record | None:
        return min(self._beside(start, "stop"), key=lambda record: record["time"], default=None)

    def notes(self, start: int) -> list[str]:
        return [record["text"] for record in self._beside(start, "note")]

    def _beside(self, start: int, kind: str) -> list[Record]:
        paths = [_path(self._run, start, ending) for at, ending in self._files if at == start and ending != "jsonl"]
        records = (_parse(read_bytes(path, _LONGEST_LINE), path) for path in paths)
        return [record for record in records if record and record["kind"] == kind]

    def records(self, start: int, containing: bytes = b"") -> Iterator[Record]:
        for path in pieces(_path(self._run, start), self._names):
            with read_piece(path) as file:
                for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), b""), 1):
                    if containing not in line:
                        continue
                    if record := _parse(line, path):
                        yield record
                    elif line.endswith(b"\n"):  # A kill tears only the last line, whose step no bundle includes.
                        warnings.warn(f"Line {number} of {path} is damaged; the history lacks it.", stacklevel=2)

    def backwards(self, start: int, containing: bytes = b"") -> Iterator[Record]:
        """Newest first, reading no more than is asked for."""
        for path in reversed(pieces(_path(self._run, start), self._names)):
            with read_piece(path) as file:
                position, partial = file.seek(0, os.SEEK_END), b""
                while position:
                    size = min(position, max(_BLOCK, len(partial)))
                    position = file.seek(position - size)
                    lines = (file.read(size) + partial).splitlines(keepends=True)
                    partial = lines.pop(0)[:_LONGEST_LINE] if position else b""
                    yield from filter(None, (_parse(line, path) for line in reversed(lines) if containing in line))

    def progress(self) -> Progress:
        for start in reversed(self.starts):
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

    def saves_backwards(self) -> Iterator[Record]:
        """The record of each bundle that was committed, newest first, also of those that have been pruned since."""
        for start in reversed(self.starts):
            yield from (record for record in self.backwards(start, b'"saved"') if record["kind"] == "saved")

    def faults(self, saved_step: int) -> list[str]:
        """What is damaged or missing in a ledger that should reach `saved_step`. Reads all of it."""
        faults = []
        for start, ending in self._files:
            path = _path(self._run, start, ending)
            if ending != "jsonl" and not _parse(read_bytes(path, _LONGEST_LINE), path):
                faults.append(f"{path} does not match its checksum")
        last_steps = dict(self.chain())
        expected = 1
        with warnings.catch_warnings(record=True) as damage:
            warnings.simplefilter("always")
            for start in self.starts:
                if not self.opening(start):
                    faults.append(f"{_path(self._run, start)} has no sound first line")
                for record in self.records(start):
                    if record["kind"] == "step" and record["step"] <= last_steps.get(start, 0):
                        if record["step"] > expected:
                            faults.append(f"the ledger lacks steps {expected:,} to {record['step'] - 1:,}")
                        expected = record["step"] + 1
        if expected <= saved_step:
            faults.append(f"the ledger lacks steps {expected:,} to {saved_step:,}, which are saved")
        return [str(warning.message) for warning in damage] + faults

    def steps(self, containing: bytes = b"") -> Iterator[Record]:
        """The records of each step that still counts and of its validation, in order."""
        for start, last_step in self.chain():
            yield from _counting(self.records(start, containing), last_step)

    def steps_backwards(self, containing: bytes = b"") -> Iterator[Record]:
        for start, last_step in reversed(self.chain()):
            yield from _counting(self.backwards(start, containing), last_step)

    def copy(self, start: int, step: int, to: Path, cause: str) -> None:
        """Give another folder the history as it was when `start` had finished `step`, and a stop there."""
        *earlier, _ = self.chain(start, step)
        for number, _ in earlier:
            for name in (name for name in self._names if name.startswith(f"start-{number:04d}.") and is_own_file(name)):
                copy_file(self._run / "ledger" / name, to / "ledger" / name, may_link=True)
        reached = (r for r in self.records(start) if r["kind"] not in ("closing", "stop") and r.get("step", 0) <= step)
        stop = {"kind": "stop", "status": "interrupted", "cause": cause, "time": time.time(), "scores": {}}
        write_atomically(_path(to, start), b"".join(map(encode, itertools.chain(reached, [stop]))))

    def chain(self, parent: float = math.inf, last_step: float = math.inf) -> list[tuple[int, float]]:
        """(start, the last of its steps that counts), oldest first, up to that start and step."""
        chain: list[tuple[int, float]] = []
        for start in reversed(self.starts):
            if start <= parent:
                chain.append((start, last_step))
                if opening := self.opening(start):
                    parent, last_step = opening["parent"], min(last_step, opening["progress"]["step"])
                elif first := next((record for record in self.records(start) if record["kind"] == "step"), None):
                    last_step = min(last_step, first["step"] - 1)
        return chain[::-1]
