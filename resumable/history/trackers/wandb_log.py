"""Reads how far the log of an offline W&B run has got. Online its server says that, but offline nothing does.

The file has LevelDB's log format: blocks of 32 KiB, filled with pieces of records, each after a header of 7 bytes.
"""

import struct
from collections.abc import Iterator
from pathlib import Path

_BLOCK = 32768
_FILE_HEADER = 7
_PIECE_HEADER = struct.Struct("<IHB")  # A checksum, the length, and which piece of its record it is.
_WHOLE = 1
_FIRST = 2
_MIDDLE = 3
_LAST = 4


def last_step(path: Path) -> int | None:
    """Return the step of the last row in a .wandb file, or None if it has none.

    Args:
        path: The file. A kill may have cut it short.
    """
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    blocks = path.stat().st_size // _BLOCK + 1
    tail_blocks = 2
    while True:  # A long run's file is large, and the row is nearly always at its end.
        first_block = max(0, blocks - tail_blocks)
        records = map(Record.FromString, _records(path, first_block))
        steps = [record.history.step.num for record in records if record.HasField("history")]
        if steps or first_block == 0:
            return max(steps, default=None)
        tail_blocks *= 8


def _records(path: Path, first_block: int) -> Iterator[bytes]:
    """The whole records that begin in that block or a later one."""
    begun: bytes | None = None
    for kind, piece in _pieces(path, first_block):
        if kind in (_WHOLE, _FIRST):
            begun = b""
        if begun is not None:
            begun += piece
            if kind in (_WHOLE, _LAST):
                yield begun
                begun = None


def _pieces(path: Path, first_block: int) -> Iterator[tuple[int, bytes]]:
    """Each piece from that block on, with its kind. Padding and a piece that was cut short are left out."""
    with path.open("rb") as file:
        file.seek(first_block * _BLOCK)
        position = 0 if first_block else _FILE_HEADER
        while block := file.read(_BLOCK):
            while position + _PIECE_HEADER.size <= len(block):
                _, length, kind = _PIECE_HEADER.unpack_from(block, position)
                begin = position + _PIECE_HEADER.size
                position = begin + length
                if position <= len(block) and kind in (_WHOLE, _FIRST, _MIDDLE, _LAST):
                    yield kind, block[begin:position]
            position = 0
