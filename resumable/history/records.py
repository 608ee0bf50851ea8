"""The kinds of record in the ledger, and how each becomes a line of JSON and is read back.

These classes are the stored format. The parser takes its checks from them: a record that lacks a required field, or
has another type in one, counts as corrupt. So a new field must be `NotRequired`, or stored runs will no longer open.
"""

import json
import math
import re
import time
from collections.abc import Mapping
from pathlib import Path
from types import NoneType
from typing import Any, Literal, NotRequired, TypedDict, cast, get_origin, get_type_hints

import orjson

from resumable.history.progress import Progress
from resumable.storage.checked_json import SEAL_SIZE, check_format, seal, sealed, unseal

# One of the records below, whose "kind" says which.
Record = dict[str, Any]
# `vars(progress)`: exactly the fields of `Progress`.
Counters = dict[str, Any]
# Metrics by tag, such as "train/loss". JSON has no NaN, so a value that is not finite is stored as null.
StoredValues = dict[str, float | None]


class StartRecord(TypedDict):
    """The first line of a start's segment: where the start went on from, and under which conditions."""

    kind: Literal["start"]
    format: NotRequired[int]
    time: float
    cause: str
    parent: int  # The start whose checkpoint this one resumed from, or 0.
    progress: Counters
    total_steps: NotRequired[int | None]
    notes: list[str]
    launcher: NotRequired[Any]
    launched: NotRequired[float]  # When its process began.
    succeeds: NotRequired[bool]  # It takes no step, and only saves those of its parent, whose rank 0 is gone.
    # From here to `identity` is the run's description, which each manifest holds too.
    settings: dict[str, Any]
    environment: NotRequired[dict[str, Any]]
    incidental: NotRequired[Any]
    retention: NotRequired[dict[str, int]]
    request: NotRequired[str | None]  # The checkpoint that `resume=` asked to go back to.
    models: NotRequired[dict[str, Any]]
    bases: NotRequired[dict[str, Any]]
    hugging_face: NotRequired[dict[str, Any]]
    inits: NotRequired[dict[str, Any]]
    loss_rules: NotRequired[Any]
    validation_data: NotRequired[dict[str, Any]]
    folder: NotRequired[str]
    identity: NotRequired[str]
    layout: NotRequired[dict[str, Any]]
    keys_own_generators: NotRequired[bool]
    keying: NotRequired[str]
    shares_graphs: NotRequired[bool]
    sampler_is_per_rank: NotRequired[bool]
    has_hidden_state: NotRequired[bool]
    validation_workers: NotRequired[dict[str, int]]
    needs: NotRequired[list[list[int]]]  # The start and step of each checkpoint that ends an earlier stage.
    protected: NotRequired[dict[str, Any]]  # What `rs.protect` has decided at the first start.
    code: NotRequired[dict[str, str]]
    packages: NotRequired[dict[str, str]]  # The version of each that the script has imported.


class Spent(TypedDict):
    """The seconds that a start has spent so far `waiting` for data and on `saves`, `until` a moment."""

    waiting: float
    saves: float
    until: float


class Skip(TypedDict):
    """Why a step was skipped, and the samples that may be to blame."""

    cause: str
    samples: list[int]


class StepRecord(TypedDict):
    """A finished step. Readers test whether `skipped`, `idle` and `ends_epoch` are there, so they are never False."""

    kind: Literal["step"]
    step: int
    samples: int
    weight: float
    values: dict[str, float]  # Read back, these are `StoredValues`.
    skipped: NotRequired[Skip]
    idle: NotRequired[Literal[True]]  # The step was not skipped, but updated no optimizer.
    passed_over: NotRequired[Literal[True]]  # It was idle, as a rollback has left out its data.
    ends_epoch: NotRequired[Literal[True]]
    seconds: float  # Of the whole run so far.
    data: NotRequired[str]  # See `data/checksum.py`.
    fingerprint: NotRequired[str]  # See `replay_check`.
    progress: NotRequired[Counters]  # Now and then, so that a reader finds all counters near the ledger's end.
    spent: NotRequired[Spent]  # About once a second.


class ScoresRecord(TypedDict):
    """A validation after a step. A "closing" one was off the schedule, and only ran because the run ended there."""

    kind: Literal["scores", "closing"]
    step: int
    values: StoredValues
    progress: Counters


class SavedRecord(TypedDict):
    """A checkpoint was committed."""

    kind: Literal["saved"]
    start: int
    step: int
    time: NotRequired[float]
    weights_only: NotRequired[bool]


class StopRecord(TypedDict):
    """How a start ended. Only the one that closes a segment has `scores`; a single rank's report does not."""

    kind: Literal["stop"]
    status: str
    cause: str
    time: float
    progress: NotRequired[Counters]
    scores: NotRequired[StoredValues]
    spent: NotRequired[Spent]


class NoteRecord(TypedDict):
    """What a start has noticed on its way, for `resumable status` to show."""

    kind: Literal["note"]
    text: str
    inexact_kernels: NotRequired[list[str]]


RECORD_TYPES: dict[str, Any] = {
    "start": StartRecord,
    "step": StepRecord,
    "scores": ScoresRecord,
    "closing": ScoresRecord,
    "saved": SavedRecord,
    "stop": StopRecord,
    "note": NoteRecord,
}

_NUMBER = (int, float)


def _required_fields(record_type: Any) -> dict[str, Any]:
    """For each field that readers rely on, what `isinstance` must find in it."""
    fields = {}
    for name, annotation in get_type_hints(record_type).items():
        if name == "kind" or name not in record_type.__required_keys__:
            continue
        if annotation is float:
            fields[name] = _NUMBER
        else:
            fields[name] = get_origin(annotation) or annotation  # dict[str, Any] is checked as dict.
    return fields


_FIELDS_BY_KIND = {kind: _required_fields(record_type) for kind, record_type in RECORD_TYPES.items()}
_COUNTER_TYPES = {
    name: (*_NUMBER, NoneType) if default is None else _NUMBER for name, default in vars(Progress()).items()
}


def stop_record(status: str, cause: str) -> StopRecord:
    """Return the record of a start that ends now.

    Args:
        status: How it ends, such as "completed".
        cause: Why, in words.
    """
    return {"kind": "stop", "status": status, "cause": cause, "time": time.time()}


def to_line(record: Mapping[str, Any]) -> bytes:
    """Encode a record as one line of JSON with its checksum.

    Args:
        record: Any kind of record. Only a step's may hold values that are not finite, and they become null.
    """
    # orjson is several times as quick, but refuses what settings may hold: huge integers, and undecodable file names.
    if record["kind"] == "step":
        return sealed(orjson.dumps(record, option=orjson.OPT_SERIALIZE_NUMPY))
    return seal(cast(dict[str, Any], record))


def from_line(line: bytes, path: Path) -> Record | None:
    """Decode and check a line.

    Args:
        line: What `to_line` wrote, unless it has been corrupted.
        path: The file that it is from, to name in an error.

    Returns:
        The record, or None if its checksum, its kind or its fields are wrong.

    Raises:
        NewerFormat: If a later release wrote it.
    """
    is_step = line.startswith(b'"kind":"step"', SEAL_SIZE)
    record = unseal(line, orjson.loads if is_step else json.loads)
    if not record:
        return None
    if isinstance(record.get("format"), int):
        check_format(record["format"], path)
    kind = record.get("kind")
    if not isinstance(kind, str) or kind not in _FIELDS_BY_KIND:
        return None
    for name, expected in _FIELDS_BY_KIND[kind].items():
        if not isinstance(record.get(name), expected):
            return None
    if "progress" in record and not _are_counters(record["progress"]):
        return None
    return record


def _are_counters(counters: Any) -> bool:
    if not isinstance(counters, dict) or counters.keys() != _COUNTER_TYPES.keys():
        return False
    return all(isinstance(counters[name], expected) for name, expected in _COUNTER_TYPES.items())


def nan_if_null(value: float | None) -> float:
    """Return a stored metric as a number.

    Args:
        value: One of a record's values. None stands for one that was not finite.
    """
    return math.nan if value is None else value


def search_text(tag: str) -> bytes:
    """Return bytes that every line with this tag contains, so that a reader need not decode the other lines.

    Args:
        tag: A metric's name. The result is its longest stretch of characters that JSON never escapes.
    """
    unescaped = re.findall(r"[\w/. -]+", tag, re.ASCII)
    return max(unescaped, key=len, default="").encode()
