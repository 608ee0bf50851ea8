"""Which of a peft model's tensors its adapter file holds, and under which names."""

import os
from typing import Any

import torch
from torch import nn

from resumable.lifecycle.state.model_state import plain_name

# A tensor's name in the adapter file, and its name in the model.
Keys = dict[str, str]

# What a PeftModel puts before the name of each tensor of the model that it wraps.
PEFT_PREFIX = "base_model.model."

# These LoRA initialisations alter the wrapped layers, by chance or by data, so loading the adapter cannot repeat them.
_UNREPEATABLE_INITS = ("pissa_niter", "corda", "astra", "loftq", "lora_ga")


def has_adapter(model: nn.Module) -> bool:
    """Whether this is a peft model, or a transformers model to which an adapter was added."""
    return hasattr(model, "peft_config") and hasattr(model, "active_adapters")


def active_adapters(model: Any) -> list[str]:
    """The names of the adapters in use, which peft gives as a property and transformers by a method."""
    active = model.active_adapters
    return list(active() if callable(active) else active)


def file_key(model: nn.Module, name: str) -> str:
    """A tensor's name as in a PeftModel, which an adapter file uses also where transformers has added the adapter.

    Args:
        model: A model with adapters.
        name: The tensor's name in that model.
    """
    is_added_by_transformers = getattr(model, "_hf_peft_config_loaded", False)
    return PEFT_PREFIX + name if is_added_by_transformers else name


def adapter_keys(model: Any, adapter: str) -> tuple[Keys, list[str]]:
    """The tensors that peft saves for an adapter.

    Args:
        model: A model with adapters, which is not sharded yet.
        adapter: The adapter's name.

    Returns:
        Those that are tensors of the model, and the names of those that peft computes when it saves.
    """
    from peft import get_peft_model_state_dict

    # peft passes on the tensors that it is given, so an empty twin of each shows where it ends up.
    state = model.state_dict(keep_vars=True)
    twins = {name: torch.empty(getattr(tensor, "shape", ()), device="meta") for name, tensor in state.items()}
    names = {id(tensor): plain_name(name) for name, tensor in [*state.items(), *twins.items()]}
    saved = get_peft_model_state_dict(model, dict(twins), adapter, save_embedding_layers=False)
    keys = {key: names[id(tensor)] for key, tensor in saved.items() if id(tensor) in names}
    if "prompt_embeddings" in saved:
        only_looks_them_up = list(model.prompt_encoder[adapter].state_dict()) == ["embedding.weight"]
        if only_looks_them_up:
            keys["prompt_embeddings"] = f"prompt_encoder.{adapter}.embedding.weight"
    computed = [key for key in saved if key not in keys]
    file_keys = {file_key(model, plain_name(key)): name for key, name in keys.items()}
    return file_keys, computed


def base_tensors_to_keep(model: Any, adapter: str, left_out: set[str]) -> set[str]:
    """The names of the base model's frozen tensors that loading the base again would not give.

    Args:
        model: A model with adapters, which is not sharded yet.
        adapter: The name of the adapter in use.
        left_out: The tensors that no checkpoint holds.
    """
    names = _randomly_drawn_names(model) - left_out

    embeddings = _embedding_names(model)
    saved_size = _saved_vocabulary_size(model, adapter)
    if saved_size is None:
        names |= embeddings - left_out  # There is no telling whether they were resized.
    elif saved_size != _vocabulary_size(model.config):
        names |= embeddings

    names |= _running_statistics_names(model)
    return {name for name in names if ".original_module." not in name}  # Its trained copy takes its place.


def cannot_be_repeated(lora_init: object) -> bool:
    """Whether an adapter with this `init_lora_weights` needs the altered layers of its base beside it."""
    return isinstance(lora_init, str) and lora_init.startswith(_UNREPEATABLE_INITS)


def _randomly_drawn_names(model: Any) -> set[str]:
    """The parameters that from_pretrained did not read, such as a new head. It marks those that it has read."""
    parameters = {plain_name(name): parameter for name, parameter in model.named_parameters()}
    unmarked = {name for name, parameter in parameters.items() if not hasattr(parameter, "_is_hf_initialized")}
    if len(unmarked) == len(parameters):
        return set()  # The base did not come through from_pretrained, so the marks say nothing.
    return unmarked


def _running_statistics_names(model: Any) -> set[str]:
    """Statistics, as of a batch norm, move in training whether their layer is frozen or not."""
    names: set[str] = set()
    for path, module in model.named_modules():
        if getattr(module, "track_running_stats", False):
            names.update(plain_name(name) for name, _ in module.named_buffers(path))
    return names.intersection(map(plain_name, model.state_dict()))


def _embedding_names(model: Any) -> set[str]:
    try:
        layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    except (AttributeError, NotImplementedError):  # It is no transformers model, or one without tokens.
        return set()
    if _vocabulary_size(getattr(model, "config", None)) is None:
        return set()
    embeddings: set[nn.Parameter] = set()
    for layer in layers:
        if isinstance(layer, nn.Module):
            embeddings.update(layer.parameters())
    named = model.named_parameters(remove_duplicate=False)
    return {plain_name(name) for name, parameter in named if parameter in embeddings}


def _vocabulary_size(config: Any) -> int | None:
    text_config = config.get_text_config() if hasattr(config, "get_text_config") else config
    return getattr(text_config, "vocab_size", None)


def _saved_vocabulary_size(model: Any, adapter: str) -> int | None:
    """Of the base as it is on the disk. The network is not asked, as a cluster's node may wait long for it."""
    base = model.peft_config[adapter].base_model_name_or_path
    if not base:
        return None
    try:
        from transformers.utils.hub import cached_file

        path = cached_file(os.fspath(base), "config.json", local_files_only=True)
        return _vocabulary_size(type(model.config).from_json_file(path))
    except Exception:  # Whatever the cause, the size is unknown, and the caller takes the safe course.
        return None
