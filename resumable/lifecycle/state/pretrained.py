"""What a run notes about a pretrained model: which base it stands on."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from resumable.data import fingerprint
from resumable.lifecycle.state.model_state import FROZEN_BYTES, plain_name

_SAMPLED = 1024


def base_of(model: nn.Module, given: Mapping[str, Callable[[], torch.Tensor]], left_out: set[str]) -> dict[str, Any]:
    """A fingerprint of each frozen weight that the script provides at every start."""
    frozen = {plain_name(name): p for name, p in model.named_parameters() if not p.requires_grad}
    is_large = sum(parameter.nbytes for parameter in frozen.values()) >= FROZEN_BYTES
    base = {}
    for name, parameter in frozen.items():
        # An adapter's initialisation may alter the layers that it wraps. Those come back from the bundle.
        if name in left_out or (is_large and name not in given and ".base_layer." not in name):
            flat = (given[name]() if name in given else parameter.detach()).flatten()
            if not flat.is_meta:
                base[name] = fingerprint.fingerprint(flat[:: max(1, len(flat) // _SAMPLED)])
    return base


def changed_base(saved: Mapping[str, Any], present: Mapping[str, Any]) -> list[str]:
    return [name for name in saved if name in present and not fingerprint.same(saved[name], present[name])]
