"""Which pieces of which documents make each row. Stored runs depend on every row of these plans."""

import bisect
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from resumable.samplers import permuted

Numbers = NDArray[np.int64]


class Piece(NamedTuple):
    """The tokens from `start` to `stop` of the document with the number `document`."""

    document: int
    start: int
    stop: int


class Plan(NamedTuple):
    """Every row's pieces.

    Args:
        pieces: A line for each, with the fields of `Piece`, in the order of the rows.
        firsts: Where in `pieces` each row begins, and then their number.
    """

    pieces: Numbers
    firsts: Numbers

    @property
    def rows(self) -> int:
        """How many there are."""
        return len(self.firsts) - 1

    def row(self, number: int) -> list[Piece]:
        """The pieces of the row with this `number`."""
        return [Piece(*fields) for fields in self.pieces[self.firsts[number] : self.firsts[number + 1]].tolist()]


def concatenate(lengths: Numbers, row_length: int, key: int) -> Plan:
    """Line up the documents in a random order, and cut the line into rows. Only the last row has room left.

    Args:
        lengths: Of the documents.
        row_length: Of a row.
        key: Chooses the order.
    """
    documents = _shuffled_documents(lengths, key)
    ends = np.cumsum(lengths[documents])
    starts = ends - lengths[documents]
    total = int(lengths.sum())
    # Where in the line each piece begins.
    cuts = np.sort(np.concatenate([starts[starts % row_length > 0], np.arange(0, total, row_length)]))
    owners = ends.searchsorted(cuts, side="right")
    piece_ends = np.append(cuts[1:], total)[: len(cuts)]
    pieces = np.stack([documents[owners], cuts - starts[owners], piece_ends - starts[owners]], axis=1)
    return _plan_of(pieces, cuts // row_length)


def best_fit(lengths: Numbers, row_length: int, key: int) -> Plan:
    """Put each document, the longest first, into the fullest row that has room. Only those longer than a row are cut.

    Args:
        lengths: Of the documents.
        row_length: Of a row.
        key: Chooses the order of documents that are equally long.
    """
    documents = _shuffled_documents(lengths, key)
    full_rows, rests = np.divmod(lengths[documents], row_length)

    # A long document fills some rows alone.
    owners = np.repeat(documents, full_rows)
    starts = (np.arange(len(owners)) - np.repeat(np.cumsum(full_rows) - full_rows, full_rows)) * row_length
    full_pieces = np.stack([owners, starts, starts + row_length], axis=1)

    longest_first = np.argsort(-rests, kind="stable")[: np.count_nonzero(rests)]
    owners = documents[longest_first]
    rest_pieces = np.stack([owners, lengths[owners] - rests[longest_first], lengths[owners]], axis=1)
    rest_rows = _fit(rests[longest_first], row_length) + len(full_pieces)

    rows = np.concatenate([np.arange(len(full_pieces)), rest_rows])
    by_row = np.argsort(rows, kind="stable")
    return _plan_of(np.concatenate([full_pieces, rest_pieces])[by_row], rows[by_row])


METHODS: dict[str, Callable[[Numbers, int, int], Plan]] = {"best_fit": best_fit, "concatenate": concatenate}


def _shuffled_documents(lengths: Numbers, key: int) -> Numbers:
    order = permuted(len(lengths), key, 0, len(lengths))
    return order[lengths[order] > 0]


def _plan_of(pieces: Numbers, rows: Numbers) -> Plan:
    """Takes each piece's row, in ascending order."""
    return Plan(pieces, np.append(0, np.cumsum(np.bincount(rows))))


def _fit(sizes: Numbers, row_length: int) -> Numbers:
    """Return the row of each of some sizes, which descend.

    Rows that have the same room are filled together, so the work grows with the different sizes, and not with all.
    """
    rows = _OpenRows(row_length)
    placements: list[tuple[int, int, int]] = []  # A first row, the rows from there, and the pieces that each gets.
    negated, counts = np.unique(-sizes, return_counts=True)
    for size, left in zip((-negated).tolist(), counts.tolist(), strict=True):
        while left:
            room, first, available = rows.take_fullest(size)
            each = min(room // size, left)  # A row stays the fullest for as long as it has room.
            filled = min(available, left // each)
            rows.put(room, first + filled, available - filled)
            rows.put(room - each * size, first, filled)
            placements.append((first, filled, each))
            left -= filled * each

    firsts, row_counts, each_row = np.array(placements, dtype=np.int64).reshape(-1, 3).T
    piece_counts = row_counts * each_row
    place = np.arange(len(sizes)) - np.repeat(np.cumsum(piece_counts) - piece_counts, piece_counts)
    return np.repeat(firsts, piece_counts) + place // np.repeat(each_row, piece_counts)


class _OpenRows:
    """The rows that have room, in runs of neighbours that have the same. At first there is one endless, empty run."""

    def __init__(self, row_length: int) -> None:
        self._runs = {row_length: [(0, 2**62)]}  # By their room: the first row of each, and how many it has.
        self._rooms = [row_length]  # Sorted.

    def take_fullest(self, size: int) -> tuple[int, int, int]:
        place = bisect.bisect_left(self._rooms, size)
        room = self._rooms[place]
        first, count = self._runs[room].pop()
        if not self._runs[room]:
            del self._runs[room]
            del self._rooms[place]
        return room, first, count

    def put(self, room: int, first: int, count: int) -> None:
        if room and count:
            if room not in self._runs:
                self._runs[room] = []
                bisect.insort(self._rooms, room)
            self._runs[room].append((first, count))
