"""Storing tensors so that they come back with their strides, and share memory as they did.

A checkpoint's files hold values in row-major order. But a matrix product rounds differently on a transposed operand,
and a write to a flat buffer must still show in its views.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch


def plain_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The memory of a `tensor`, without its subclass and outside autograd."""
    return tensor.detach().as_subclass(torch.Tensor) if tensor.layout == torch.strided else tensor.detach()


def pack_tensors(tensors: list[torch.Tensor], known: Mapping[str, Any]) -> tuple[list[Any], list[dict[str, Any]]]:
    """Divide tensors into the memory to store and the ways in which they view it.

    Args:
        tensors: Plain tensors.
        known: By their names, things that will exist before these are unpacked. A view of one is not stored.

    Returns:
        The blocks of memory, and a layout for each tensor.
    """
    owners = {_memory_of(each): name for name, each in known.items() if _can_share(each)} if tensors else {}
    sharers = defaultdict(list)
    for number, tensor in enumerate(tensors):
        sharers[_memory_of(tensor) if _can_share(tensor) else number].append(number)

    blocks: list[Any] = []
    layouts: list[dict[str, Any]] = [{} for _ in tensors]
    for memory, numbers in sharers.items():
        group = [tensors[number] for number in numbers]
        first = group[0]
        if memory in owners:
            start = known[owners[memory]].storage_offset()
            source: dict[str, Any] = {"owner": owners[memory]}
        elif len(group) > 1 or (_can_share(first) and 0 in first.stride() and not first.is_contiguous()):
            start = min(tensor.storage_offset() for tensor in group)
            end = max(tensor.storage_offset() + _extent(tensor) for tensor in group)
            source = {"block": len(blocks)}
            blocks.append(first.as_strided([end - start], [1], start))
        else:
            layouts[numbers[0]] = {"block": len(blocks), "strides": list(first.stride()) if _can_share(first) else None}
            blocks.append(first)
            continue
        for number, tensor in zip(numbers, group, strict=True):
            view = {"shape": list(tensor.shape), "strides": list(tensor.stride())}
            layouts[number] = {**source, **view, "offset": tensor.storage_offset() - start}
    return blocks, layouts


def unpack_tensor(layout: Mapping[str, Any], blocks: list[Any], known: Mapping[str, Any]) -> torch.Tensor:
    """Make the tensor with a `layout` from `pack_tensors`, out of its `blocks` or one of the `known` tensors."""
    source = known[layout["owner"]].detach() if "owner" in layout else blocks[layout["block"]]
    if "offset" in layout:
        return source.as_strided(layout["shape"], layout["strides"], source.storage_offset() + layout["offset"])
    if layout["strides"] in (None, [] if source.is_sparse else list(source.stride())):
        return source
    return torch.empty_strided(source.shape, layout["strides"], dtype=source.dtype, device=source.device).copy_(source)


def _can_share(value: Any) -> bool:
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided or value.is_nested:
        return False
    return bool(value.numel() and value.untyped_storage().nbytes()) and not (value.is_conj() or value.is_neg())


def _memory_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.untyped_storage().data_ptr(), tensor.dtype


def _extent(tensor: torch.Tensor) -> int:
    """How many elements lie from its first to its last, with any gaps."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
