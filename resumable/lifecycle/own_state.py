"""The state that may differ between ranks, as bytes for another rank, and put together again for a checkpoint."""

import collections
from collections.abc import Sequence
from typing import Any

import torch

from resumable.errors import StateGone, UnstorableState
from resumable.storage.bundle import in_memory, state_tree
from resumable.storage.provider import RankCopy, State


def pack(own: State, largest: float) -> bytes:
    """Turn a rank's `own` state into bytes.

    Raises:
        StateGone: It has more than the `largest` number of bytes, or cannot be stored.
    """
    copies = {key: list(copy) for key, copy in own.copies.items()}
    plain = {"copies": copies, "parts": own.parts, "checks": own.checks, "files": own.files}
    size = 0

    def count(place: state_tree.Place, tensor: torch.Tensor) -> dict[str, Any]:
        nonlocal size
        size += tensor.nbytes
        return {}

    try:
        state_tree.encode(plain, count)
    except UnstorableState as error:
        raise StateGone(str(error)) from error
    if size > largest:
        raise StateGone("a rank's own state is too large to copy")
    return in_memory.to_bytes(plain)


def unpack(data: bytes, accelerator: torch.device) -> State:
    """Read the `data` that `pack` has made. Tensors that were on an accelerator go on this `accelerator`."""
    plain = in_memory.from_bytes(data, accelerator)
    copies = {key: RankCopy(*copy) for key, copy in plain["copies"].items()}
    return State(copies=copies, parts=plain["parts"], checks=plain["checks"], files=plain["files"])


def join(whole: State, everyones: Sequence[State]) -> dict[str, Any]:
    """Lay out the copies and the parts as the ranks would have if they had saved together.

    Args:
        whole: All the state of one rank.
        everyones: Each rank's own state. Whatever is not among it is the same on all ranks.

    Raises:
        StateGone: The ranks differ in something of which only a hash has travelled.
    """
    everyones = everyones or [State(copies=whole.copies)]
    _require_agreement(everyones)
    return _join_parts(whole, everyones) | _join_copies(whole, everyones)


def _require_agreement(everyones: Sequence[State]) -> None:
    for name in {name for own in everyones for name in own.checks}:
        if len({own.checks[name] for own in everyones if name in own.checks}) > 1:
            raise StateGone(f"{name} differ between the ranks")
    for file, writers in collections.Counter(file for own in everyones for file in own.files).items():
        if writers > 1:
            raise StateGone(f"several ranks write to {file}")


def _join_copies(whole: State, everyones: Sequence[State]) -> dict[str, Any]:
    own_keys = dict.fromkeys(key for own in everyones for key in own.copies)
    joined = {key: copy.value for key, copy in whole.copies.items() if key not in own_keys}
    by_rank: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for key in own_keys:
        copies = {rank: own.copies[key] for rank, own in enumerate(everyones) if key in own.copies}
        is_on_all = len(copies) == len(everyones) and not any(copy.per_rank for copy in copies.values())
        if is_on_all and len({state_tree.digest(copy.value) for copy in copies.values()}) == 1:
            joined[key] = copies[0].value
            continue
        for rank, copy in copies.items():
            by_rank[str(rank)][key] = copy.value
    return {**joined, "ranks": dict(by_rank)} if by_rank else joined


def _join_parts(whole: State, everyones: Sequence[State]) -> dict[str, Any]:
    joined = {}
    for key, common in whole.parts.items():
        first = common | everyones[0].parts.get(key, {})
        by_rank = {"0": {name: part for name, part in first.items() if part}}
        for rank, own in enumerate(everyones[1:], 1):
            parts = own.parts.get(key, {}).items()
            by_rank[str(rank)] = {
                name: part for name, part in parts if state_tree.digest(part) != state_tree.digest(first[name])
            }
        if by_rank := {rank: parts for rank, parts in by_rank.items() if parts}:
            joined[key] = by_rank
    return joined
