"""`rs.pack`: documents of any length as a data set of rows of one length."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from resumable.data.packing.plan import METHODS, Piece, Plan
from resumable.data.packing.rows import Row, Tokens, make_row
from resumable.data.shards.corpus import Shards
from resumable.data.shards.index import entry_name
from resumable.data.shards.sharded_data import OpenShard, ShardedData
from resumable.data.waiting import with_progress
from resumable.distributed.seeding import preserved, seed_host
from resumable.errors import ResumableError
from resumable.samplers import derive_key, forward_epoch, whole_number

# A document of more rows than this is tokenized once and kept, as its cost would otherwise grow with its square.
_ROWS_OF_A_LONG_DOCUMENT = 4


def pack(
    documents: Any,
    length: int,
    *,
    method: str = "best_fit",
    lengths: ArrayLike | None = None,
    pad_id: int = 0,
    seed: int = 0,
) -> "Packed | PackedShards":
    """Pack documents into rows of one length, so that almost nothing is spent on padding.

    The rows depend only on the documents' lengths, and are the same in every epoch. So they are a data set like any
    other, which a loader shuffles and seeks in. A batch of them is the keyword arguments of a Hugging Face model.

    Args:
        documents: A data set that is read by index, or an `rs.Shards`. Each sample is a sequence of token ids with its
            end-of-text token, or a dict with "input_ids" and perhaps "labels".
        length: The tokens in one row.
        method: "best_fit" cuts only documents that are longer than a row, and pads a little. "concatenate" cuts
            wherever a row ends, and pads only the last row of the data set or of each shard.
        lengths: For a data set that is read by index, each document's number of tokens. Without it, every document is
            read now. Shards keep their lengths in their index.
        pad_id: The token that fills a row. Its label is -100.
        seed: Chooses which documents share a row.

    Returns:
        A data set whose samples have "input_ids", "labels" and "position_ids".

    Raises:
        ResumableError: If the documents are a stream or a mixture of shards, or are not token ids.

    Example:
        >>> rows = rs.pack([[1, 2, 3], [4, 5, 6, 7], [8, 9]], length=6)
        >>> (batch,) = rs.Loader(rows, batch_size=2, shuffle=False)
        >>> batch["input_ids"].tolist()
        [[4, 5, 6, 7, 8, 9], [1, 2, 3, 0, 0, 0]]
        >>> batch["position_ids"].tolist()
        [[0, 1, 2, 3, 0, 1], [0, 1, 2, 0, 1, 2]]
        >>> batch["cu_seq_lens_q"].tolist()
        [0, 4, 6, 9, 12]
    """
    if method not in METHODS:
        raise ResumableError(f"method must be one of {list(METHODS)}, but got {method!r}.", kind="bad_packing")
    recipe = _Recipe(whole_number("length", length, 1), method, whole_number("pad_id", pad_id, 0), seed)
    if isinstance(documents, Shards) and lengths is None:
        return PackedShards(documents, recipe)
    if isinstance(documents, ShardedData | torch.utils.data.IterableDataset) or not hasattr(documents, "__len__"):
        raise ResumableError(
            f"pack needs a data set that is read by index, or an rs.Shards without lengths=, but got a "
            f"{type(documents).__name__}. Give a stream's files to rs.Shards, and pack corpora before you mix them.",
            kind="bad_packing",
        )
    return Packed(documents, recipe, lengths)


@dataclass(frozen=True)
class _Recipe:
    length: int
    method: str
    pad_id: int
    seed: int

    def plan(self, lengths: NDArray[np.int64]) -> Plan:
        return METHODS[self.method](lengths, self.length, derive_key(self.seed, "packing", len(lengths)))


class _RowMaker:
    """Makes the rows of some documents, which `read` gives by their numbers."""

    def __init__(self, recipe: _Recipe, lengths: NDArray[np.int64], read: Callable[[list[int]], list[Any]]) -> None:
        self.plan = recipe.plan(lengths)
        self._recipe = recipe
        self._lengths = lengths
        self._read = read
        self._long: dict[int, Tokens] = {}

    def rows(self, numbers: list[int], keeps_long: bool) -> list[Row]:
        plans = [self.plan.row(number) for number in numbers]
        wanted = {piece.document for pieces in plans for piece in pieces}
        longest_short = self._recipe.length * _ROWS_OF_A_LONG_DOCUMENT
        long = {document for document in wanted if keeps_long and self._lengths[document] > longest_short}
        tokens = self._tokens(sorted(wanted - long)) | {document: self._long_tokens(document) for document in long}
        return [self._row(pieces, tokens) for pieces in plans]

    def _row(self, pieces: list[Piece], tokens: dict[int, Tokens]) -> Row:
        with_tokens = [(piece, tokens[piece.document]) for piece in pieces]
        return make_row(with_tokens, self._recipe.length, self._recipe.pad_id)

    def _long_tokens(self, document: int) -> Tokens:
        if document not in self._long:
            with preserved(torch.device("cpu")):  # It must not matter which row has asked first.
                seed_host("document", document)
                self._long |= self._tokens([document])
        return self._long[document]

    def _tokens(self, documents: list[int]) -> dict[int, Tokens]:
        tokens = dict(zip(documents, map(Tokens.of, self._read(documents) if documents else []), strict=True))
        for document, (input_ids, _) in tokens.items():
            if len(input_ids) != self._lengths[document]:
                raise ResumableError(
                    f"A document to pack has {len(input_ids):,} tokens, but its length was given as "
                    f"{self._lengths[document]:,}. The length must count every token, also the end-of-text token, and "
                    "must be the same at each reading.",
                    kind="wrong_length",
                )
        return tokens


class Packed:
    """What `rs.pack` makes of a data set that is read by index."""

    def __init__(self, documents: Any, recipe: _Recipe, lengths: ArrayLike | None) -> None:
        self.documents = documents
        if lengths is None:
            numbers = with_progress(range(len(documents)), len(documents), "Measuring documents")
            lengths = [_token_count(documents[number]) for number in numbers]
        values = np.asarray(lengths)
        if values.shape != (len(documents),) or not np.all((values >= 0) & (values % 1 == 0)):
            raise ResumableError(
                f"lengths must have a whole number from 0 for each of the {len(documents):,} documents, but got "
                f"{lengths!r:.100}.",
                kind="bad_packing",
            )
        self._maker = _RowMaker(recipe, values.astype(np.int64), functools.partial(_read_each, documents))

    def __len__(self) -> int:
        """Return the number of rows."""
        return self._maker.plan.rows

    def __getitem__(self, index: int) -> Row:
        """Return the row with this `index`."""
        return self._maker.rows([range(len(self))[index]], keeps_long=False)[0]

    def set_epoch(self, epoch: int) -> None:
        """Tell the documents' data set the `epoch`, if it has a `set_epoch`."""
        forward_epoch(self.documents, epoch)


class PackedShards(ShardedData):
    """What `rs.pack` makes of an `rs.Shards`. Each shard is packed alone, so a row needs only one of them."""

    def __init__(self, documents: Shards, recipe: _Recipe) -> None:
        if not documents.has_lengths:
            documents = documents.with_length(functools.partial(_decoded_token_count, documents.decode))
        self.documents = documents
        self._recipe = recipe
        counts = documents.from_lengths(lambda lengths: recipe.plan(lengths).rows, name=repr(recipe))
        super().__init__(counts, entry_name(documents.contents, recipe), has_lengths=True)

    def lengths(self, shard: int) -> NDArray[np.int64]:
        """Return the length of each row of a `shard`, which is the same for all."""
        return np.full(self.counts[shard], self._recipe.length)

    def _open(self, shard: int) -> OpenShard:
        maker = _RowMaker(self._recipe, self.documents.lengths(shard), functools.partial(self.documents.samples, shard))
        return functools.partial(maker.rows, keeps_long=True)

    def _made_from(self, shards: Collection[int]) -> list[tuple[ShardedData, Collection[int]]]:
        return [(self.documents, shards)]


def _read_each(documents: Any, numbers: list[int]) -> list[Any]:
    return [documents[number] for number in numbers]


def _token_count(document: Any) -> int:
    return len(Tokens.of(document).input_ids)


def _decoded_token_count(decode: Callable[[Any], Any] | None, record: Any) -> int:
    return _token_count(decode(record) if decode else record)
