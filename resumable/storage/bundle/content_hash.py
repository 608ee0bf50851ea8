"""Telling whether tensors hold the same values as others, wherever they are and without moving them."""

import json
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from resumable.devices.checksum import row_checksums
from resumable.devices.traits import has_streams
from resumable.storage.bundle.manifest import IO_THREADS
from resumable.storage.bundle.state_tree import Place, digest, encode


def content_hashes(groups: Iterable[Mapping[str, torch.Tensor]]) -> list[str]:
    """Hash each group of named tensors. The same values have another hash on an accelerator than on the host.

    Args:
        groups: Dense tensors by their names.
    """
    summaries = list(map(_summarized, groups))  # In this thread, whose stream has the last writes to them.
    with ThreadPoolExecutor(IO_THREADS) as pool:
        return list(pool.map(digest, summaries))


def state_hash(state: Any) -> str:
    """Hash any state, as `content_hashes` does tensors.

    Args:
        state: Anything that a checkpoint can hold.
    """
    tensors: dict[str, torch.Tensor] = {}

    def set_aside(place: Place, tensor: torch.Tensor) -> Any:
        tensors[str(len(tensors))] = tensor
        return {}

    tree = json.dumps(encode(state, set_aside))
    return digest([tree, _summarized(tensors)])


def _summarized(tensors: Mapping[str, torch.Tensor]) -> Any:
    """The host's tensors as they are, and the forms and checksums of the others."""
    on_host = {key: tensor for key, tensor in tensors.items() if not has_streams(tensor.device)}
    others = {key: tensor for key, tensor in tensors.items() if key not in on_host}
    if not others:
        return on_host
    forms = {key: (tensor.shape, tensor.dtype) for key, tensor in others.items()}
    checksums = [row_checksums(tensor) for tensor in others.values()]
    return on_host, forms, torch.cat([each.to(checksums[0].device) for each in checksums]).cpu()
