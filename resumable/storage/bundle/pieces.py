"""A tensor that ranks hold in parts. Every engine's part is a range of its elements in row-major order."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

# Where a range is stored: {"file", "key", "start", "count"}. With "ranks": n, it stands for n ranges of that count, one
# after another, in the like-named files of n ranks in a row. So a thousand ranks do not make a thousand entries.
Piece = dict[str, Any]

_RANK = re.compile(r"-r(\d+)-(?=\d+\.safetensors$)")


@dataclass(frozen=True)
class Shard:
    """One rank's part of a tensor. Put it in a state to save or load only that part.

    Args:
        tensor: The part's elements, flat.
        start: Where they begin among the elements of the whole tensor.
        shape: The shape of the whole tensor.
    """

    tensor: "torch.Tensor"
    start: int
    shape: tuple[int, ...]

    def of(self, whole: "torch.Tensor") -> "torch.Tensor":
        """The same range of another tensor, flat.

        Args:
            whole: A tensor of the whole shape.
        """
        return whole.reshape(-1)[self.start : self.start + len(self.tensor)]

    def share(self, rank: int, ranks: int) -> "Shard":
        """Divide this part among several ranks that all hold it. The last shares may be shorter or empty.

        Args:
            rank: Whose share to give, from 0.
            ranks: Among how many it is divided.
        """
        size = (len(self.tensor) + ranks - 1) // ranks
        return Shard(self.tensor[rank * size : (rank + 1) * size], self.start + rank * size, self.shape)


def joined(pieces: list[Piece]) -> list[Piece]:
    """Shorten a list of pieces, by making one of those that ranks in a row have stored alike.

    Args:
        pieces: One tensor's pieces, in the order of their ranks.
    """
    runs: list[Piece] = []
    for piece in pieces:
        continues_run = runs and _nth(runs[-1], _ranks(runs[-1])) == _nth(piece, 0)
        if continues_run:
            runs[-1] = {**runs[-1], "ranks": _ranks(runs[-1]) + _ranks(piece)}
        else:
            runs.append(piece)
    return runs


def covers(pieces: list[Piece], elements: int) -> bool:
    """Whether pieces make up a whole tensor, without a gap or an overlap.

    Args:
        pieces: In any order.
        elements: How many elements the tensor has.
    """
    end = 0
    for piece in sorted(pieces, key=lambda piece: piece["start"]):
        if piece["start"] != end or piece["count"] < 1 or _ranks(piece) < 1:
            return False
        end += piece["count"] * _ranks(piece)
    return end == elements


def overlapping(pieces: list[Piece], start: int, stop: int) -> Iterator[Piece]:
    """The stored ranges that hold some of the wanted elements, each in a single file.

    Args:
        pieces: One tensor's pieces.
        start: The first element that is wanted.
        stop: The one after the last.
    """
    if stop <= start:
        return
    for piece in pieces:
        first = (start - piece["start"]) // piece["count"]
        last = (stop - 1 - piece["start"]) // piece["count"]
        for number in range(max(first, 0), min(last + 1, _ranks(piece))):
            yield _nth(piece, number)


def _ranks(piece: Piece) -> int:
    return piece.get("ranks", 1)


def _nth(piece: Piece, number: int) -> Piece:
    """One of the ranges that a piece stands for, counted from 0."""
    file = piece["file"]
    if number:
        file = _RANK.sub(lambda match: f"-r{int(match[1]) + number}-", file)
    return {
        "file": file,
        "key": piece["key"],
        "start": piece["start"] + number * piece["count"],
        "count": piece["count"],
    }
