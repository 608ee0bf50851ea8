"""Two bundles side by side, with one pair of tensors in memory at a time."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from resumable.bundle.manifest import well_formed
from resumable.bundle.read import Bundle

# Elements that differ, all elements, the largest difference, and the difference's norm over the larger norm.
Gap = tuple[int, int, float, float]

_SLICE = 1 << 20  # Elements widened to 64 bits at a time.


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
    if torch.equal(_bytes(one), _bytes(other)):
        return None
    differing, largest, squares = 0, [], torch.zeros(3, dtype=torch.float64)
    for ours, theirs in _slices(one, other):
        unequal = (_bytes(ours) != _bytes(theirs)).any(1)
        wide = torch.complex128 if one.is_complex() else torch.float64
        ours, theirs = ours.to(wide), theirs.to(wide)
        distance = (ours - theirs)[unequal].abs()  # An infinite mask that both have is no difference.
        differing += len(distance)
        largest += [distance.max()] if len(distance) else []
        squares += torch.stack([part.abs().nan_to_num(math.nan, 0).square().sum() for part in (distance, ours, theirs)])
    apart, *sizes = squares.sqrt().tolist()
    return differing, one.numel(), torch.stack(largest).max().item(), apart / (max(sizes) or 1)


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1, 1).view(torch.uint8)


def _slices(one: torch.Tensor, other: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    return zip(one.reshape(-1).split(_SLICE), other.reshape(-1).split(_SLICE), strict=True)
