"""Two bundles side by side, with one pair of tensors in memory at a time."""

import math
from pathlib import Path
from typing import Any

import torch

from resumable.storage.bundle.manifest import well_formed
from resumable.storage.bundle.reader import Bundle

# Elements that differ, all elements, the largest difference, and the difference's norm over the larger norm.
Gap = tuple[int, int, float, float]

_SLICE = 1 << 16  # Elements widened to 64 bits at a time.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def compare(one: Path, other: Path) -> tuple[dict[str, Gap], dict[str, tuple[Any, Any]], int]:
    """By name: the tensors that differ, and anything else that does. Then how many tensors were compared."""
    bundles = Bundle(one), Bundle(other)
    with well_formed(one), well_formed(other):
        ours, theirs = (dict(bundle.leaves()) for bundle in bundles)
        gaps, rest, compared = {}, {}, 0
        for place in ours | theirs:
            name, pair = " ".join(map(str, place)), (ours.get(place), theirs.get(place))
            if (shown := (_shown(pair[0]), _shown(pair[1])))[0] != shown[1]:
                rest[name] = shown
            elif _is_tensor(pair[0]):
                compared += 1
                if gap := _gap(bundles[0].load_leaf(pair[0]), bundles[1].load_leaf(pair[1])):
                    gaps[name] = gap
    return gaps, rest, compared


def _is_tensor(node: Any) -> bool:
    return isinstance(node, dict) and node.get("$") == "tensor"


def _shown(node: Any) -> Any:
    return f"{node['dtype']}{node['shape']}" if _is_tensor(node) else node


def _gap(one: torch.Tensor, other: torch.Tensor) -> Gap | None:
    if torch.equal(_bits(one), _bits(other)):
        return None
    wide, figures = torch.complex128 if one.is_complex() else torch.float64, []
    for ours, theirs in zip(one.reshape(-1).split(_SLICE), other.reshape(-1).split(_SLICE), strict=True):
        unequal = _bits(ours) != _bits(theirs)
        ours, theirs = ours.to(wide), theirs.to(wide)
        distance = (ours - theirs).abs().where(unequal, 0)  # An infinite mask that both have is no difference.
        figures.append([unequal.count_nonzero().item(), distance.max().item(), *map(_size, (distance, ours, theirs))])
    counts, largest, *norms = torch.tensor(figures, dtype=torch.float64).T
    apart, *sizes = (column.norm().item() for column in norms)
    return int(counts.sum()), one.numel(), largest.max().item(), apart / (max(sizes) or 1)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(_INTEGERS[tensor.element_size()])


def _size(values: torch.Tensor) -> float:
    """The norm, without infinite elements."""
    norm = values.norm().item()
    return norm if math.isfinite(norm) else values.abs().nan_to_num(math.nan, 0).norm().item()
