"""The index of a corpus: one small file for each shard, with the length of each of its records.

With it, an epoch can be planned without reading the corpus. An entry's name is a hash of all that it depends on, so a
changed shard or length function gets a new entry.
"""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from resumable.data.shards.formats import Record, Shard
from resumable.errors import ResumableError
from resumable.samplers import derive_key
from resumable.storage.files import write_atomically

LengthFunction = Callable[[Record], int]


def ensure_entry(directory: Path, shard: Shard, length: LengthFunction | None) -> Path:
    """Return the path of a shard's entry. If there is none yet, read the shard and write it.

    Args:
        directory: Where the index is kept.
        shard: The shard.
        length: Gives a record's length. Without it, every length is 1.

    Raises:
        ResumableError: If the entry cannot be written.
    """
    entry = directory / _entry_name(shard, length)
    if not entry.exists():
        lengths = [length(record) if length else 1 for record in shard.records()]
        _write(entry, lengths)
    return entry


def _entry_name(shard: Shard, length: LengthFunction | None) -> str:
    status = shard.path.stat()
    identity = (shard.path.name, shard.span, status.st_size, status.st_mtime_ns, bool(length), _code_of(length))
    return f"{derive_key(repr(identity)):016x}.npy"


def _code_of(function: LengthFunction | None) -> tuple[Any, ...]:
    """Return the parts of a function that change when it is edited, and are the same in every process."""
    code = getattr(function, "__code__", None)
    if not code:
        return ()
    constants = [constant for constant in code.co_consts if isinstance(constant, int | str)]
    return code.co_code, code.co_names, constants


def _write(entry: Path, lengths: list[int]) -> None:
    data = io.BytesIO()
    np.save(data, np.array(lengths, dtype=np.int64))
    try:
        write_atomically(entry, data.getvalue(), many_writers=True)  # Other ranks are doing the same.
    except OSError as error:
        raise ResumableError(
            f"The shards' index cannot be written to {entry.parent}: {error}. "
            "Name a directory that can be written with rs.Shards(..., index=...).",
            kind="index_not_writable",
        ) from error
