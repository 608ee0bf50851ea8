"""Two bundles side by side, with one pair of tensors in memory at a time. Small ones count as one."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from resumable import garbage_collection
from resumable.storage.bundle.encoded_tree import Place, is_tensor_node
from resumable.storage.bundle.manifest import well_formed
from resumable.storage.bundle.raw_reader import RawBundle, batches, split
from resumable.storage.bundle.raw_tensor import RawTensor

# Elements that differ, all elements, the largest difference, and the difference's norm over the larger norm.
Gap = tuple[int, int, float, float]

_COMPARED_BYTES = 1 << 18


@garbage_collection.paused()
def compare(one: Path, other: Path) -> tuple[dict[str, Gap], dict[str, tuple[Any, Any]], int]:
    """Find where the states in two bundles differ, bit for bit.

    Args:
        one: A bundle's folder.
        other: Another's.

    Returns:
        The tensors that differ, by name. Then everything else that differs, by name and with both values. Then how
        many tensors were compared.
    """
    our_bundle = RawBundle(one)
    their_bundle = RawBundle(other)
    other_differences = {}
    comparable = {}
    gaps: dict[Place, Gap] = {}
    with well_formed(one), well_formed(other):
        our_leaves = dict(our_bundle.leaves())
        their_leaves = dict(their_bundle.leaves())
        for place in our_leaves | their_leaves:
            ours = our_leaves.get(place)
            theirs = their_leaves.get(place)
            if _shown(ours) != _shown(theirs):
                other_differences[_name(place)] = (_shown(ours), _shown(theirs))
            elif is_tensor_node(ours):
                comparable[place] = ours
        for batch in batches(comparable):
            their_batch = {place: their_leaves[place] for place in batch}
            gaps |= _gaps(batch, our_bundle.read_joined(batch), their_bundle.read_joined(their_batch))
    named_gaps = {_name(place): gaps[place] for place in comparable if place in gaps}
    return named_gaps, other_differences, len(comparable)


def _name(place: Place) -> str:
    return " ".join(map(str, place))


def _shown(node: Any) -> Any:
    return f"{node['dtype']}{node['shape']}" if is_tensor_node(node) else node


def _gaps(batch: dict[Place, Any], our_data: np.ndarray, their_data: np.ndarray) -> dict[Place, Gap]:
    """Those of a batch's tensors that differ."""
    if _are_equal(our_data, their_data):
        return {}
    pairs = zip(batch, split(our_data, batch.values()), split(their_data, batch.values()), strict=True)
    with np.errstate(all="ignore"):  # NaN and infinity are results like any other.
        return {place: _gap(ours, theirs) for place, ours, theirs in pairs if not _are_equal(ours.data, theirs.data)}


def _are_equal(one: np.ndarray, other: np.ndarray) -> bool:
    """In parts, as NumPy's comparison makes an array of its own."""
    starts = range(0, len(one), _COMPARED_BYTES)
    return all((one[at : at + _COMPARED_BYTES] == other[at : at + _COMPARED_BYTES]).all() for at in starts)


def _gap(one: RawTensor, other: RawTensor) -> Gap:
    slices = zip(one.slices(), other.slices(), strict=True)
    figures = np.array([_measure(ours, theirs) for ours, theirs in slices])
    counts, largest, distances, our_norms, their_norms = figures.T
    larger_norm = max(_norm(our_norms), _norm(their_norms))
    relative_distance = _norm(distances) / (larger_norm or 1)
    return int(counts.sum()), math.prod(one.shape), float(largest.max()), relative_distance


def _measure(one: RawTensor, other: RawTensor) -> list[float]:
    """How many elements differ, the largest difference, and the norms of the difference and of both sides."""
    unequal = one.bits() != other.bits()
    wide = np.complex128 if one.dtype == "complex64" else np.float64
    ours = one.numbers().astype(wide)
    theirs = other.numbers().astype(wide)
    distance = np.where(unequal, np.abs(ours - theirs), 0)  # An infinite mask that both have is no difference.
    norms = [_norm_of_finite(values) for values in (distance, ours, theirs)]
    return [int(np.count_nonzero(unequal)), distance.max(), *norms]


def _norm_of_finite(values: np.ndarray) -> float:
    """The norm, without infinite elements."""
    norm = _norm(values)
    return norm if math.isfinite(norm) else _norm(values[~np.isinf(values)])


def _norm(values: np.ndarray) -> float:
    return math.sqrt(np.vdot(values, values).real)
