"""Two bundles side by side, with one pair of tensors in memory at a time."""

import math
from pathlib import Path
from typing import Any

import torch

from resumable.storage.bundle.encoded_tree import is_tensor_node
from resumable.storage.bundle.manifest import well_formed
from resumable.storage.bundle.reader import Bundle

# Elements that differ, all elements, the largest difference, and the difference's norm over the larger norm.
Gap = tuple[int, int, float, float]

_SLICE = 1 << 16  # Elements widened to 64 bits at a time.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def compare(one: Path, other: Path) -> tuple[dict[str, Gap], dict[str, tuple[Any, Any]], int]:
    """Find where the states in two bundles differ, bit for bit.

    Args:
        one: A bundle's folder.
        other: Another's.

    Returns:
        The tensors that differ, by name. Then everything else that differs, by name and with both values. Then how
        many tensors were compared.
    """
    our_bundle = Bundle(one)
    their_bundle = Bundle(other)
    gaps = {}
    other_differences = {}
    compared = 0
    with well_formed(one), well_formed(other):
        our_leaves = dict(our_bundle.leaves())
        their_leaves = dict(their_bundle.leaves())
        for place in our_leaves | their_leaves:
            name = " ".join(map(str, place))
            ours = our_leaves.get(place)
            theirs = their_leaves.get(place)
            if _shown(ours) != _shown(theirs):
                other_differences[name] = (_shown(ours), _shown(theirs))
            elif is_tensor_node(ours):
                compared += 1
                gap = _gap(our_bundle.load_leaf(ours), their_bundle.load_leaf(theirs))
                if gap:
                    gaps[name] = gap
    return gaps, other_differences, compared


def _shown(node: Any) -> Any:
    return f"{node['dtype']}{node['shape']}" if is_tensor_node(node) else node


def _gap(one: torch.Tensor, other: torch.Tensor) -> Gap | None:
    if torch.equal(_bits(one), _bits(other)):
        return None
    slices = zip(one.reshape(-1).split(_SLICE), other.reshape(-1).split(_SLICE), strict=True)
    figures = torch.tensor([_measure(ours, theirs) for ours, theirs in slices], dtype=torch.float64)
    counts, largest, distances, our_norms, their_norms = figures.T
    larger_norm = max(our_norms.norm().item(), their_norms.norm().item())
    relative_distance = distances.norm().item() / (larger_norm or 1)
    return int(counts.sum()), one.numel(), largest.max().item(), relative_distance


def _measure(ours: torch.Tensor, theirs: torch.Tensor) -> list[float]:
    """How many elements differ, the largest difference, and the norms of the difference and of both sides."""
    unequal = _bits(ours) != _bits(theirs)
    wide = torch.complex128 if ours.is_complex() else torch.float64
    ours = ours.to(wide)
    theirs = theirs.to(wide)
    distance = (ours - theirs).abs().where(unequal, 0)  # An infinite mask that both have is no difference.
    return [unequal.count_nonzero().item(), distance.max().item(), _norm(distance), _norm(ours), _norm(theirs)]


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(_INTEGERS[tensor.element_size()])


def _norm(values: torch.Tensor) -> float:
    """The norm, without infinite elements."""
    norm = values.norm().item()
    return norm if math.isfinite(norm) else values.abs().nan_to_num(math.nan, 0).norm().item()
