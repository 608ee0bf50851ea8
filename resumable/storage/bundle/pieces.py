"""A tensor that ranks hold in parts. Every engine's part is a range of its elements in row-major order."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

# Where a range is stored: {"file", "key", "start", "count"}. With "ranks": n, it stands for n ranges of that count, one
# after another, in the like-named files of n ranks in a row. So a thousand ranks do not make a thousand entries.
Piece = dict[str, Any]

_RANK = re.compile(r"-r(\d+)-(?=\d+\.safetensors$)")


@dataclass(frozen=True)
class Shard:
    """The flat `tensor` holds the elements from `start` on of a tensor of `shape`."""

    tensor: torch.Tensor
    start: int
    shape: tuple[int, ...]

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.reshape(-1)[self.start : self.start + len(self.tensor)]

    def share(self, rank: int, ranks: int) -> "Shard":
        size = -(-len(self.tensor) // ranks)
        return Shard(self.tensor[rank * size : (rank + 1) * size], self.start + rank * size, self.shape)


def joined(pieces: list[Piece]) -> list[Piece]:
    runs: list[Piece] = []
    for piece in pieces:
        if runs and _nth(runs[-1], runs[-1].get("ranks", 1)) == _nth(piece, 0):
            runs[-1] = {**runs[-1], "ranks": runs[-1].get("ranks", 1) + piece.get("ranks", 1)}
        else:
            runs.append(piece)
    return runs


def covers(pieces: list[Piece], elements: int) -> bool:
    end = 0
    for piece in sorted(pieces, key=lambda piece: piece["start"]):
        if piece["start"] != end or piece["count"] < 1 or piece.get("ranks", 1) < 1:
            return False
        end += piece["count"] * piece.get("ranks", 1)
    return end == elements


def overlapping(pieces: list[Piece], start: int, stop: int) -> Iterator[Piece]:
    for piece in pieces if stop > start else ():
        first, last = ((element - piece["start"]) // piece["count"] for element in (start, stop - 1))
        for number in range(max(first, 0), min(last + 1, piece.get("ranks", 1))):
            yield _nth(piece, number)


def _nth(piece: Piece, number: int) -> Piece:
    file = _RANK.sub(lambda match: f"-r{int(match[1]) + number}-", piece["file"]) if number else piece["file"]
    return {
        "file": file,
        "key": piece["key"],
        "start": piece["start"] + number * piece["count"],
        "count": piece["count"],
    }
