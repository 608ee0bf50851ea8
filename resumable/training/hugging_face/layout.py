"""How Hugging Face would store a model, recorded so that `resumable export` does not need the model's code."""

import json
from collections.abc import Mapping
from typing import Any

from torch import nn

from resumable.lifecycle.state.model_state import plain_name
from resumable.storage.plain_values import plain_value
from resumable.training.hugging_face import adapter


def uncompiled(model: nn.Module) -> Any:
    """The model inside a torch.compile wrapper, or the model itself."""
    return getattr(model, "_orig_mod", model)


class ModelLayout:
    """Of a whole transformers model.

    Args:
        model: The model, before an engine has changed it.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._class_name = type(model).__name__

    def follow(self, saved: Mapping[str, Any]) -> None:
        """A whole model's layout owes nothing to earlier starts."""

    def describe(self) -> dict[str, Any]:
        """The layout as plain values, with the configs as they are now."""
        config = json.loads(self._model.config.to_json_string())
        config["architectures"] = [self._class_name]
        return {
            "config_file": "config.json",
            "config": plain_value(config),
            "file": "model.safetensors",
            "texts": _generation_config(self._model),
        }


class AdapterLayout:
    """Of a model's adapter, together with all that the base model lacks to give the trained model's outputs.

    Args:
        model: The model, before an engine has changed it.
        left_out: The tensors that no bundle holds.
    """

    def __init__(self, model: Any, left_out: set[str]) -> None:
        self._model = model
        self._names = set(map(plain_name, model.state_dict()))
        self._keys: adapter.Keys = {}
        self._of_adapters: set[str] = set()
        self._of_base: set[str] = set()
        self._obstacle: str | None = None
        try:
            self._study(left_out)
        except Exception as error:  # Training does not depend on the export, so it goes ahead.
            self._obstacle = f"peft cannot list the adapter's tensors ({error!r})"

    def _study(self, left_out: set[str]) -> None:
        active = adapter.active_adapters(self._model)
        if len(active) != 1:
            self._obstacle = f"an adapter file holds one adapter, but {active} are active"
            return
        self._config = self._model.peft_config[active[0]]
        self._lora_init = getattr(self._config, "init_lora_weights", None)
        for name in self._model.peft_config:
            keys, computed = adapter.adapter_keys(self._model, name)
            self._of_adapters.update(keys.values())
            if name == active[0]:
                self._keys = keys
                self._obstacle = f"peft computes {computed[0]} when it saves this adapter" if computed else None
        self._of_base = adapter.base_tensors_to_keep(self._model, active[0], left_out)

    def follow(self, saved: Mapping[str, Any]) -> None:
        """Take over what the first start did to the base, since the weights come from the bundle.

        Args:
            saved: The layout in the bundle that the run resumes from.
        """
        self._of_base |= self._names.intersection(saved.get("keys", {}).values())
        self._lora_init = saved.get("config", {}).get("init_lora_weights")

    def describe(self) -> dict[str, Any]:
        """The layout as plain values, with the configs as they are now."""
        if self._obstacle:
            return {"obstacle": self._obstacle}
        config = self._plain_config()
        names = self._of_base | {plain_name(name) for name, p in self._model.named_parameters() if p.requires_grad}
        if adapter.cannot_be_repeated(self._lora_init):
            names |= {name for name in self._names if ".base_layer." in name}
            config["init_lora_weights"] = True
        elif self._lora_init is not None:
            config["init_lora_weights"] = self._lora_init
        # peft loads every tensor in the file that has the name of one in the model.
        others = {adapter.file_key(self._model, name): name for name in sorted(names - self._of_adapters)}
        return {
            "config_file": "adapter_config.json",
            "config": config,
            "file": "adapter_model.safetensors",
            "keys": others | self._keys,
            "texts": _generation_config(self._model),
        }

    def _plain_config(self) -> dict[str, Any]:
        # Through JSON first, which like peft stores the value of an enum and not its name.
        config = plain_value(json.loads(json.dumps(self._config.to_dict(), default=plain_value)))
        config["inference_mode"] = True
        if config.get("task_type") is None and hasattr(self._model, "get_base_model"):
            base_class = type(uncompiled(self._model.get_base_model()))  # AutoPeftModel has no task to go by.
            config["auto_mapping"] = {"base_model_class": base_class.__name__, "parent_library": base_class.__module__}
        return config


Layout = ModelLayout | AdapterLayout


def layout_of(model: nn.Module, left_out: set[str]) -> Layout | None:
    """The layout of a model of transformers or peft, and None for any other.

    Args:
        model: The model, before an engine has changed it.
        left_out: The tensors that no bundle holds.
    """
    inner = uncompiled(model)
    if adapter.has_adapter(inner):
        return AdapterLayout(inner, left_out)
    if hasattr(getattr(inner, "config", None), "to_json_string"):
        return ModelLayout(inner)
    return None


def _generation_config(model: Any) -> dict[str, str]:
    """The file's name and text, if the model has one."""
    config = getattr(model, "generation_config", None)
    if config is None or not hasattr(config, "to_json_string"):
        return {}
    values = json.loads(config.to_json_string())
    values.pop("compile_config", None)  # As transformers does, which cannot read it back.
    return {"generation_config.json": json.dumps(values, indent=2) + "\n"}
