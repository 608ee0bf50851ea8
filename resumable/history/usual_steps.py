"""Reads a file of the ledger in blocks, as decoding and checking each line by itself takes seconds on a long run.

Nearly all lines are *usual steps*: they have a right checksum, begin with the required fields in the writer's order,
and have only flags and texts after those. A whole block is tested for that at once. Its usual steps then stay
undecoded, so a reader can copy them, compare them, or decode only the fields that it needs. Every other line, and each
line of a block with a wrong checksum, goes through `records.from_line`, which alone decides what is damaged.
"""

import contextlib
import io
import itertools
import math
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import orjson

from resumable.history.records import Record, from_line
from resumable.storage.checked_json import SEAL_SIZE, are_intact

_BLOCK = 1 << 16  # What is made of a block of this size stays in the processor's cache.
_NUMBER = rb"[-+.e0-9]++"
# A line with a closing brace in a metric's name does not match, and so is decoded by itself.
_RESULT = rb'"step":[0-9]++,"samples":[0-9]++,"weight":%s,"values":\{[^}]*+\}' % _NUMBER
_FLAG_OR_TEXT = rb',"[a-z_]++":(?:true|"[^"]*+")'
_USUAL_STEP = rb'.{%d}"kind":"step",(%s),"seconds":%s(?:%s)*+\}\n' % (SEAL_SIZE, _RESULT, _NUMBER, _FLAG_OR_TEXT)
# Finds the result of each usual step, and an empty one for each other line.
_RESULT_OF_LINE = re.compile(_USUAL_STEP + rb"|.*+\n")
_STEP_OF_RESULT = re.compile(rb'\n"step":([0-9]++)')


@dataclass(frozen=True)
class UsualSteps:
    """Usual steps that follow each other in a file. Their checksums have been verified.

    Args:
        path: The file.
        first_number: The number of the first of these lines in it, from 1.
        lines: The lines as they are stored.
        results: Of each line, the text of the fields "step", "samples", "weight" and "values". Unlike the times in
            the rest of the line, it is the same in runs that have the same bits.
    """

    path: Path
    first_number: int
    lines: list[bytes]
    results: list[bytes]

    def end_by(self, last_step: float) -> bool:
        """Say whether none of these steps is beyond a given one.

        Args:
            last_step: Its number, or infinity.
        """
        if last_step == math.inf:
            return True
        numbers = _STEP_OF_RESULT.findall(b"\n" + b"\n".join(self.results))
        return max(map(int, numbers)) <= last_step

    def records(self) -> list[Record]:
        """Return the `StepRecord` of each."""
        return self._decoded([line[SEAL_SIZE : -len(b"}\n")] for line in self.lines])

    def decoded_results(self, first: int = 0, stop: int | None = None) -> list[Record]:
        """Return records that may have no more than the fields of `results`, which is quicker.

        Args:
            first: The index of the first line to decode.
            stop: The index after the last. By default, all the rest are decoded.
        """
        return self._decoded(self.results[first:stop], first)

    def _decoded(self, fields: list[bytes], first: int = 0) -> list[Record]:
        """Decode the text of some fields of each line, from the line with the index `first` on."""
        with contextlib.suppress(ValueError):
            records = orjson.loads(b"[{" + b"},{".join(fields) + b"}]")
            if len(records) == len(fields):
                return records
        # One of the lines is no JSON, although its checksum is right.
        lines = self.lines[first : first + len(fields)]
        return list(_decode_each(self.path, enumerate(lines, self.first_number + first)))


def read_in_blocks(file: IO[bytes], path: Path, containing: bytes, longest_line: int) -> Iterator[UsualSteps | Record]:
    """Yield what a file holds, in order: its usual steps in groups, and each other record by itself.

    It warns of each corrupt line when it gets there.

    Args:
        file: The open file.
        path: Its path, for messages.
        containing: Lines without these bytes are passed over, unless they are among usual steps.
        longest_line: A longer line is read in parts of this size, which bounds the memory.
    """
    next_number = 1
    for block in _blocks(file, longest_line):
        lines = io.BytesIO(block).readlines()
        number = next_number
        next_number += len(lines)
        occurrences = block.count(containing) if containing else len(lines)
        if not occurrences:
            continue
        # A few lines are decoded sooner than a whole block is checked.
        results = _results(block, lines) if occurrences > len(lines) // 8 else [b""] * len(lines)
        for is_usual, first, stop in _stretches(results):
            if is_usual:
                yield UsualSteps(path, number + first, lines[first:stop], results[first:stop])
            else:
                yield from _decode_each(path, enumerate(lines[first:stop], number + first), containing)


def as_records(parts: Iterable[UsualSteps | Record], containing: bytes = b"") -> Iterator[Record]:
    """Yield every record by itself.

    Args:
        parts: What `read_in_blocks` yields.
        containing: Usual steps whose line lacks these bytes are left out.
    """
    for part in parts:
        if not isinstance(part, UsualSteps):
            yield part
        elif not containing or all(line.find(containing) >= 0 for line in part.lines):
            yield from part.records()
        else:
            yield from _decode_each(part.path, enumerate(part.lines, part.first_number), containing)


def _blocks(file: IO[bytes], longest_line: int) -> Iterator[bytes]:
    """Blocks of whole lines. Only a line that is torn, or too long, ends one without a line break."""
    while block := file.read(min(_BLOCK, longest_line)):
        begun = len(block) - block.rfind(b"\n") - 1
        yield block + file.readline(longest_line - begun) if begun else block


def _results(block: bytes, lines: list[bytes]) -> list[bytes]:
    """For each line its result, or nothing if it must be decoded by itself."""
    if block.endswith(b"\n") and are_intact(lines):
        results = _RESULT_OF_LINE.findall(block)
        if len(results) == len(lines):  # So no match has run on into the next line.
            return results
    return [b""] * len(lines)


def _stretches(results: list[bytes]) -> Iterator[tuple[bool, int, int]]:
    """For each stretch of lines that are all usual or all not: which it is, its first index, and the one after it."""
    first = 0
    for is_usual, stretch in itertools.groupby(results, bool):
        stop = first + len(list(stretch))
        yield is_usual, first, stop
        first = stop


def _decode_each(path: Path, lines: Iterable[tuple[int, bytes]], containing: bytes = b"") -> Iterator[Record]:
    for number, line in lines:
        if line.find(containing) < 0:  # Several times as quick as `in`.
            continue
        if record := from_line(line, path):
            yield record
        elif line.endswith(b"\n"):  # A kill tears only the last line, whose step no checkpoint includes.
            warnings.warn(f"Line {number} of {path} is damaged; the history lacks it.", stacklevel=2)
