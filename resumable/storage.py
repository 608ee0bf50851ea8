"""Durable files and self-checking JSON, for bundles and the ledger."""

import json
import os
from pathlib import Path
from typing import Any

import xxhash

from resumable.errors import NewerFormat

FORMAT = 1

_SEAL = b'{"xxh3": "%s",'
_SEAL_SIZE = len(_SEAL % bytes(16))


def seal(record: dict[str, Any], indent: int | None = None) -> bytes:
    """A JSON object whose first field is the checksum of all that follows it. Every format version keeps this."""
    body = json.dumps(record, indent=indent, allow_nan=False).encode()[1:] + b"\n"
    return _SEAL % xxhash.xxh3_64_hexdigest(body).encode() + body


def unseal(data: bytes) -> dict[str, Any] | None:
    """The record, or None if any byte of it has changed."""
    body = data[_SEAL_SIZE:]
    if data[:_SEAL_SIZE] != _SEAL % xxhash.xxh3_64_hexdigest(body).encode():
        return None
    return json.loads("{" + body.decode())


def check_format(version: int, path: Path) -> None:
    if version > FORMAT:
        raise NewerFormat(f"{path} is in format {version}; this release reads up to {FORMAT}. Upgrade resumable.")


def sync(path: Path) -> None:
    """Put a file's bytes, or a folder's list of names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(path: Path) -> None:
    """Make a folder and its parents so that they outlast a power cut."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(exist_ok=True)
        sync(path.parent)


def publish(path: Path, data: bytes) -> None:
    """Make `path` appear whole, or not at all."""
    draft = path.with_name(path.name + ".draft")
    draft.write_bytes(data)
    sync(draft)
    draft.replace(path)
    sync(path.parent)
