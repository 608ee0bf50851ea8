"""Noticing at a resume that a model stands on another pretrained base than it was saved with."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from resumable.data import fingerprint
from resumable.lifecycle.state.model_state import FROZEN_BYTES, plain_name

_VALUES_SAMPLED = 1024


def base_of(model: nn.Module, given: Mapping[str, Callable[[], torch.Tensor]], left_out: set[str]) -> dict[str, Any]:
    """A fingerprint of each frozen weight that the script provides at every start, by its name.

    Args:
        model: The model as the script has built it.
        given: For each tensor that `init` gives at this start, a function that reads it.
        left_out: The names of the tensors that no checkpoint holds.
    """
    frozen = {}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            frozen[plain_name(name)] = parameter
    is_large = sum(parameter.nbytes for parameter in frozen.values()) >= FROZEN_BYTES

    fingerprints = {}
    for name, parameter in frozen.items():
        # An adapter's initialisation may alter the layers that it wraps. Those come back from the checkpoint.
        is_wrapped = ".base_layer." in name
        is_from_script = is_large and name not in given and not is_wrapped
        if name not in left_out and not is_from_script:
            continue
        tensor = given[name]() if name in given else parameter.detach()
        if not tensor.is_meta:
            values = tensor.flatten()
            stride = max(1, len(values) // _VALUES_SAMPLED)
            fingerprints[name] = fingerprint.fingerprint(values[::stride])
    return fingerprints


def changed_base(saved: Mapping[str, Any], present: Mapping[str, Any]) -> list[str]:
    """The names of the weights that both starts have, with other values.

    Args:
        saved: What `base_of` gave in the start that saved the checkpoint.
        present: What it gives now.
    """
    return [name for name in saved if name in present and not fingerprint.same(saved[name], present[name])]
