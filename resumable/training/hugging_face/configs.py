"""The configs of transformers and peft as plain values, which a checkpoint's manifest can hold."""

import copy
import json
import os
from typing import Any

from resumable.storage.plain_values import plain_value


def model_config(config: Any) -> dict[str, Any]:
    """The content of config.json.

    Args:
        config: A transformers model's config, which is not changed.
    """
    return plain_value(_as_json(config))


def adapter_config(config: Any) -> dict[str, Any]:
    """The content of adapter_config.json.

    Args:
        config: A peft config, which is not changed.
    """
    # Through JSON first, which like peft stores the value of an enum and not its name.
    text = json.dumps(config.to_dict(), default=plain_value)
    return plain_value(json.loads(text))


def generation_config_file(model: Any) -> dict[str, str]:
    """The text of generation_config.json under that name, or nothing if the model has no such config.

    Args:
        model: A model of transformers or peft.
    """
    config = getattr(model, "generation_config", None)
    if not hasattr(config, "to_json_string"):
        return {}
    values = _as_json(config)
    values.pop("compile_config", None)  # As transformers does, which cannot read it back.
    return {"generation_config.json": json.dumps(values, indent=2) + "\n"}


def _as_json(config: Any) -> dict[str, Any]:
    return json.loads(_with_builtin_values(config).to_json_string())


def _with_builtin_values(value: Any) -> Any:
    """A copy in which Python's own values replace those that scripts compute and JSON lacks, such as NumPy's."""
    if isinstance(value, type):
        return value
    if hasattr(value, "to_json_string"):  # A config, which may hold further ones.
        twin = copy.copy(value)
        # Not by assignment, which a config may check or pass on to the configs inside it.
        vars(twin).update(_with_builtin_values(vars(value)))
        return twin
    if type(value) is dict:
        return {_builtin_key(key): _with_builtin_values(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_with_builtin_values, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, set | frozenset | range | os.PathLike):
        return plain_value(value)
    return value


def _builtin_key(key: Any) -> Any:
    """A key may be a NumPy number too, as in an `id2label` that was made with `np.unique`."""
    return key.item() if hasattr(key, "item") else key
