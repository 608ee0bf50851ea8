"""Noticing at a resume that `init=` now gives other weights than the run began with.

The record is of the weights, not of their path or time stamp. It is no setting, so that runs whose sources differ by
seed are still one variant.
"""

from collections.abc import Mapping
from typing import Any

import torch

from resumable.errors import ResumableError
from resumable.storage.bundle.state_tree import digest
from resumable.storage.retry import is_storage_fault
from resumable.training.model_setup import Weights
from resumable.training.patterns import as_list
from resumable.training.weight_sources import WeightSource, run_stamp

# A run that began without `init=` has the record {}.
Record = dict[str, Any]

# Of a large tensor, this many stretches of so many values are read: about 20 MB of a model with 300 tensors.
_STRETCHES = 16
_STRETCH_LENGTH = 1024


def record_of(init: Weights, source: WeightSource) -> Record:
    """What a run keeps of its initial weights.

    Args:
        init: What the script has asked for.
        source: That source, opened.
    """
    hashes = {}
    for name, tensor in sorted(source.tensors.items()):
        sample = _sample(tensor.load())
        hashes[name] = [tensor.shape, digest(sample)]
    return {"weights": digest(hashes), "choice": _choice(init), "run_stamp": source.run_stamp}


def present_record(init: Weights | None, saved: Record | None) -> Record | None:
    """The record of what `init` gives now.

    If `init` has been removed, or its source is gone, this is the saved record: a resume needs neither.

    Args:
        init: What the script asks for now.
        saved: The run's record, or None if it has never made one.
    """
    if init is None:
        return saved
    try:
        stamp = run_stamp(init.source, init.which)
        if saved and stamp and stamp == saved["run_stamp"] and _choice(init) == saved["choice"]:
            return saved  # Opening the checkpoint would read all of it, to check its checksums.
        return record_of(init, init.open())
    except Exception as error:
        if isinstance(error, ResumableError) or is_storage_fault(error):
            return saved
        raise


def as_setting(record: Mapping[str, Any]) -> dict[str, Any] | None:
    """The part of a record that must not change, in words for the user.

    Args:
        record: From `record_of`, or empty.
    """
    if not record:
        return None
    return {"the hash of its weights": record["weights"][:16], **record["choice"]}


def _choice(init: Weights) -> dict[str, Any]:
    """The options that decide which tensors are taken from the source."""
    return {
        "include": sorted(as_list(init.include)),
        "exclude": sorted(as_list(init.exclude)),
        "rename": dict(init.rename),
        "key": init.key,
    }


def _sample(tensor: Any) -> Any:
    """The bytes of some stretches of a tensor, or None if it is no ordinary tensor.

    Single values that are spread out would bring the whole file in from the disk.
    """
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
        return None
    flat = tensor.detach().reshape(-1)
    if len(flat) > _STRETCHES * _STRETCH_LENGTH:
        last_start = len(flat) - _STRETCH_LENGTH
        starts = [number * last_start // (_STRETCHES - 1) for number in range(_STRETCHES)]
        flat = torch.cat([flat[start : start + _STRETCH_LENGTH] for start in starts])
    return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)
