"""What a run notes about a pretrained model: which base it stands on, and how Hugging Face would store it."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from resumable import fingerprint
from resumable.engines.state import FROZEN_BYTES, plain
from resumable.settings import plain as plain_value

_SAMPLED = 1024


def base_of(model: nn.Module, given: Mapping[str, Callable[[], torch.Tensor]], left_out: set[str]) -> dict[str, Any]:
    """A fingerprint of each frozen weight that the script provides at every start."""
    frozen = {plain(name): p for name, p in model.named_parameters() if not p.requires_grad}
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


def hugging_face_layout(model: Any) -> dict[str, Any]:
    """So that `resumable export` needs neither the model's code nor the library."""
    if hasattr(model, "peft_config") and hasattr(model, "active_adapter"):
        from peft import get_peft_model_state_dict

        marks = {name: torch.empty(0) for name in model.state_dict()}
        names = {id(mark): plain(name) for name, mark in marks.items()}
        adapter = get_peft_model_state_dict(model, dict(marks), model.active_adapter, save_embedding_layers=False)
        config = plain_value(model.peft_config[model.active_adapter].to_dict()) | {"inference_mode": True}
        keys = {key: names[id(mark)] for key, mark in adapter.items() if id(mark) in names}
        return {
            "config_file": "adapter_config.json",
            "config": config,
            "file": "adapter_model.safetensors",
            "keys": keys,
        }
    if hasattr(getattr(model, "config", None), "to_json_string"):
        config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
        return {"config_file": "config.json", "config": plain_value(config), "file": "model.safetensors"}
    return {}
