"""The tensors of a packed row and of a batch of them, under the names that transformers' models take."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from resumable.data.packing.plan import Piece
from resumable.errors import ResumableError

IGNORED_LABEL = -100

Row = dict[str, torch.Tensor]


class Tokens(NamedTuple):
    """One document's `input_ids`, and its `labels`, which are the same unless it has its own."""

    input_ids: NDArray[Any]
    labels: NDArray[Any]

    @classmethod
    def of(cls, document: Any) -> "Tokens":
        """Read a `document`: its token ids, a dict with "input_ids", or None. Padding that a mask marks is left out."""
        fields = document if isinstance(document, Mapping) else {"input_ids": () if document is None else document}
        input_ids = _as_array(fields.get("input_ids"))
        labels = input_ids if fields.get("labels") is None else _as_array(fields["labels"])
        mask = None if fields.get("attention_mask") is None else _as_array(fields["attention_mask"]) != 0
        are_whole = input_ids.dtype.kind in "iu" or not input_ids.size
        shapes = {array.shape for array in (input_ids, labels, mask) if array is not None}
        if input_ids.ndim != 1 or not are_whole or len(shapes) > 1:
            raise ResumableError(
                'A document to pack must be a flat sequence of token ids, or a dict with "input_ids" and perhaps as '
                f'many "labels", but got {document!r:.100}. Tokenize it first, or in the decode of rs.Shards.',
                kind="not_tokens",
            )
        if mask is not None:
            return cls(input_ids[mask], labels[mask])
        return cls(input_ids, labels)


def _as_array(values: Any) -> NDArray[Any]:
    try:
        return np.asarray(values)
    except ValueError:  # It is ragged.
        return np.asarray(None)


def make_row(pieces: list[tuple[Piece, Tokens]], length: int, pad_id: int) -> Row:
    """Join some `pieces`, each beside its document, into a row of this `length`. The rest is filled with `pad_id`."""
    input_ids = np.full(length, pad_id, dtype=np.int64)
    labels = np.full(length, IGNORED_LABEL, dtype=np.int64)
    position_ids = np.arange(length)
    first = 0
    for (_, start, stop), tokens in pieces:
        end = first + stop - start
        input_ids[first:end] = tokens.input_ids[start:stop]
        # Models shift the labels, so a piece's first would be predicted from the piece before it.
        labels[first + 1 : end] = tokens.labels[start + 1 : stop]
        position_ids[first:end] -= first
        first = end
    position_ids[first:] -= first  # The padding is a sequence of its own, to which no other attends.
    arrays = {"input_ids": input_ids, "labels": labels, "position_ids": position_ids}
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def collate_rows(rows: list[Row]) -> dict[str, Any]:
    """Stack packed rows, and add where their documents begin and end. `rs.Loader` uses this for them by default.

    Args:
        rows: Samples of what `rs.pack` has returned.

    Returns:
        "input_ids", "labels" and "position_ids", each with a line for each row. For flash attention, "cu_seq_lens_q"
        and "cu_seq_lens_k" have the boundaries in the flattened batch, and "max_length_q" and "max_length_k" the
        longest distance between two. "use_cache" is False, as transformers ignores the boundaries when it has a cache.
    """
    batch: dict[str, Any] = {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
    positions = batch["position_ids"].numpy().ravel()
    boundaries = np.append(np.flatnonzero(positions == 0), len(positions)).astype(np.int32)
    longest = int(np.diff(boundaries).max())
    cumulative = torch.from_numpy(boundaries)
    batch |= {"cu_seq_lens_q": cumulative, "cu_seq_lens_k": cumulative}
    return batch | {"max_length_q": longest, "max_length_k": longest, "use_cache": False}
