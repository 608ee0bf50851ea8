"""How Hugging Face would store a model, recorded so that `resumable export` does not need the model's code.

Training does not depend on the export, so nothing here raises. A model that cannot be described gets an "obstacle" in
its description, which the export reports.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn

from resumable.lifecycle.state.model_state import plain_name
from resumable.training.hugging_face import adapter, configs


def uncompiled(model: nn.Module) -> Any:
    """The model inside a torch.compile wrapper, or the model itself."""
    return getattr(model, "_orig_mod", model)


class Layout:
    """The files, config and tensor names that an export of one model is to have."""

    def follow(self, saved: Mapping[str, Any]) -> None:
        """Take over what only an earlier start could know. Most layouts need nothing.

        Args:
            saved: The description in the checkpoint that the run resumes from.
        """

    def describe(self) -> dict[str, Any]:
        """The layout as plain values, with the configs as they are now; or the obstacle to an export."""
        try:
            return self._description()
        except Exception as error:
            return {"obstacle": f"its config cannot be stored ({error!r})"}

    def _description(self) -> dict[str, Any]:
        raise NotImplementedError


class UnknownLayout(Layout):
    """Of a model that trains like any other, but cannot be exported for Hugging Face.

    Args:
        obstacle: Why not, as a clause that can follow "because".
    """

    def __init__(self, obstacle: str) -> None:
        self._obstacle = obstacle

    def _description(self) -> dict[str, Any]:
        return {"obstacle": self._obstacle}


class ModelLayout(Layout):
    """Of a whole transformers model.

    Args:
        model: The model, before an engine has changed it.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._class_name = type(model).__name__  # FSDP will give the model another class.

    def _description(self) -> dict[str, Any]:
        config = configs.model_config(self._model.config)
        config["architectures"] = [self._class_name]
        return {
            "config_file": "config.json",
            "config": config,
            "file": "model.safetensors",
            "texts": configs.generation_config_file(self._model),
        }


class AdapterLayout(Layout):
    """Of a model's adapter, together with all that the base model lacks to give the trained model's outputs.

    Args:
        model: The model, before an engine has changed it.
        active: The name of the adapter in use.
        left_out: The tensors that no checkpoint holds.
    """

    def __init__(self, model: Any, active: str, left_out: set[str]) -> None:
        self._model = model
        self._config = model.peft_config[active]
        self._lora_init = getattr(self._config, "init_lora_weights", None)
        self._all_names = set(map(plain_name, model.state_dict()))
        self._base_names = adapter.base_tensors_to_keep(model, active, left_out)
        self._keys, self._computed_keys = adapter.adapter_keys(model, active)
        self._adapter_names = set(self._keys.values())
        for other in model.peft_config.keys() - {active}:
            keys, _ = adapter.adapter_keys(model, other)
            self._adapter_names.update(keys.values())

    def follow(self, saved: Mapping[str, Any]) -> None:
        """Take over what the first start did to the base, since the weights come from the checkpoint.

        Args:
            saved: The description in the checkpoint that the run resumes from.
        """
        if "obstacle" in saved:
            return
        self._base_names |= self._all_names.intersection(saved.get("keys", {}).values())
        self._lora_init = saved.get("config", {}).get("init_lora_weights")

    def _description(self) -> dict[str, Any]:
        if self._computed_keys:
            return {"obstacle": f"peft computes {self._computed_keys[0]} when it saves this adapter"}

        config = self._plain_config()
        trained = {plain_name(name) for name, parameter in self._model.named_parameters() if parameter.requires_grad}
        names = self._base_names | trained
        if adapter.cannot_be_repeated(self._lora_init):
            names |= {name for name in self._all_names if ".base_layer." in name}
            config["init_lora_weights"] = True
        elif self._lora_init is not None:
            config["init_lora_weights"] = self._lora_init

        # peft loads every tensor in the file that has the name of one in the model.
        base_keys = {adapter.file_key(self._model, name): name for name in sorted(names - self._adapter_names)}
        return {
            "config_file": "adapter_config.json",
            "config": config,
            "file": "adapter_model.safetensors",
            "keys": base_keys | self._keys,
            "texts": configs.generation_config_file(self._model),
        }

    def _plain_config(self) -> dict[str, Any]:
        config = configs.adapter_config(self._config)
        config["inference_mode"] = True
        if config.get("task_type") is None and hasattr(self._model, "get_base_model"):
            base_class = type(uncompiled(self._model.get_base_model()))  # AutoPeftModel has no task to go by.
            config["auto_mapping"] = {"base_model_class": base_class.__name__, "parent_library": base_class.__module__}
        return config


def layout_of(model: nn.Module, left_out: set[str]) -> Layout | None:
    """The layout of a model of transformers or peft, and None for any other model.

    Args:
        model: The model, before an engine has changed it.
        left_out: The tensors that no checkpoint holds.
    """
    try:
        return _find_layout(uncompiled(model), left_out)
    except Exception as error:
        return UnknownLayout(f"the run could not examine it ({error!r})")


def _find_layout(model: Any, left_out: set[str]) -> Layout | None:
    if adapter.has_adapter(model):
        active = adapter.active_adapters(model)
        if len(active) != 1:
            return UnknownLayout(f"an adapter file holds one adapter, but {active} are active")
        return AdapterLayout(model, active[0], left_out)
    config = getattr(model, "config", None)
    if hasattr(config, "to_json_string"):
        return ModelLayout(model)
    return None
