"""Any value as plain JSON that is equal in two processes whenever the value is."""

import enum
import math
import os
import re
from argparse import Namespace
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

# By a key with dots, such as "config.model.width", a plain value.
Settings = dict[str, Any]


def plain_value(value: Any) -> Any:
    """Turn any value into JSON that is equal in two processes whenever the value is.

    Args:
        value: Anything. A function or a class becomes its name, and an unknown object its repr without the address.
    """
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Namespace):
        return plain_value(vars(value))
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: plain_value(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {str(key): plain_value(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(plain_value, value), key=repr)
    if hasattr(value, "tolist") and not isinstance(value, type):
        return plain_value(value.tolist())
    if isinstance(value, Iterable) and hasattr(value, "__len__") and not isinstance(value, type | bytes):
        return [plain_value(item) for item in value]
    return getattr(value, "__qualname__", None) or re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def flatten(prefix: str, value: Any) -> Settings:
    """Turn nested dicts into one dict, whose keys are joined with dots.

    Args:
        prefix: Begins every key.
        value: A plain value. Anything but a dict is a single setting, named `prefix`.
    """
    if not isinstance(value, dict):
        return {prefix: value}
    settings: Settings = {}
    for key, item in value.items():
        settings |= flatten(f"{prefix}.{key}", item)
    return settings
