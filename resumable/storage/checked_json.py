"""JSON that carries its own checksum, and the version of the stored format."""

import json
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import xxhash

from resumable.errors import NewerFormat, ResumableError

FORMAT = 1

_SEAL = b'{"xxh3": "%016x",'

SEAL_SIZE = len(_SEAL % 0)
_SEAL_OF = operator.itemgetter(slice(SEAL_SIZE))
_BODY_OF = operator.itemgetter(slice(SEAL_SIZE, None))


def seal(record: dict[str, Any], indent: int | None = None) -> bytes:
    """Encode a JSON object whose first field is the checksum of all that follows. Every format version keeps this.

    Args:
        record: Plain values, without NaN or infinity. It must not be empty.
        indent: As for `json.dumps`. Without it, the result is one line.
    """
    return sealed(json.dumps(record, indent=indent, allow_nan=False).encode())


def sealed(json_object: bytes) -> bytes:
    """Like `seal`, for an object that is encoded already.

    Args:
        json_object: Its JSON, from the opening brace on.
    """
    body = json_object[1:] + b"\n"
    return _SEAL % xxhash.xxh3_64_intdigest(body) + body


def unseal(data: bytes, decode: Callable[[bytes], Any] = json.loads) -> dict[str, Any] | None:
    """Decode what `seal` has encoded.

    Args:
        data: The stored bytes.
        decode: Parses JSON.

    Returns:
        The record without its checksum, or None if any byte of it has changed.
    """
    body = data[SEAL_SIZE:]
    if not data.startswith(_SEAL % xxhash.xxh3_64_intdigest(body)):
        return None
    try:
        return decode(b"{" + body)
    except (ValueError, RecursionError):
        return None


def are_intact(lines: Sequence[bytes]) -> bool:
    """Whether the checksum of each of many records is right. No Python code runs for each, so this is quick.

    Args:
        lines: The stored bytes of each. There must be at least one.
    """
    before, after = _SEAL.split(b"%016x")
    checksums = b"".join(map(xxhash.xxh3_64_digest, map(_BODY_OF, lines)))
    spaced = checksums.hex(" ", bytes_per_sep=8).encode()
    return b"".join(map(_SEAL_OF, lines)) == before + spaced.replace(b" ", after + before) + after


def is_sealed(data: bytes) -> bool:
    """Whether this package wrote some data, even if it has been corrupted since.

    Args:
        data: The stored bytes.
    """
    return data.startswith(_SEAL.partition(b"%")[0])


def check_size(what: str, size: int, limit: int, advice: str) -> None:
    """Refuse to write what no reader would take.

    Args:
        what: Names the thing that is about to be written.
        size: Its size in bytes.
        limit: The most that readers take.
        advice: What the user can do about it.
    """
    if size > limit:
        raise ResumableError(
            f"{what} would take {size / 2**20:,.1f} MiB, and the limit is {limit / 2**20:,.0f} MiB. {advice}",
            kind="too_large",
        )


def check_format(version: int, path: Path) -> None:
    """Refuse a file that a later release has written.

    Args:
        version: The format that the file states.
        path: The file, for the message.

    Raises:
        NewerFormat: This release cannot read that format.
    """
    if version > FORMAT:
        raise NewerFormat(f"{path} is in format {version}; this release reads up to {FORMAT}. Upgrade resumable.")
