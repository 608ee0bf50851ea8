"""torch's `default_collate`, with a short cut for the usual samples: tensors, and tuples and dicts of them.

For each part of each batch, torch goes through a table of types and several abstract classes to learn what it is. That
takes longer than stacking small tensors.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import default_collate, get_worker_info
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map


def quickest_default_collate() -> Callable[[Any], Any]:
    """Return a function that gives what `default_collate` does, as long as the script leaves torch's table as it is."""
    has_own_rule_for_tensors = default_collate_fn_map.get(torch.Tensor) is not collate_tensor_fn
    has_rule_for_containers = any(isinstance((), kind) or isinstance({}, kind) for kind in default_collate_fn_map)
    return default_collate if has_own_rule_for_tensors or has_rule_for_containers else _collate


def _collate(samples: Any) -> Any:
    # In a worker, torch stacks straight into shared memory.
    is_usual = type(samples) is list and samples and get_worker_info() is None
    return _collate_parts(samples) if is_usual else default_collate(samples)


def _collate_parts(parts: Any) -> Any:
    """As in torch, the first of the `parts` says what all are."""
    first = parts[0]
    kind = type(first)
    if kind is torch.Tensor and first.layout is torch.strided and not first.is_nested:
        return torch.stack(parts)
    if kind is tuple and len(set(map(len, parts))) == 1:
        return list(map(_collate_parts, zip(*parts, strict=True)))
    if kind is dict:
        return {key: _collate_parts([part[key] for part in parts]) for key in first}
    return default_collate(parts)
