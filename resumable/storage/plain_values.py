"""Any value as plain JSON that is equal in two processes whenever the value is."""

import enum
import math
import os
import re
from argparse import Namespace
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

Settings = dict[str, Any]


def plain_value(value: Any) -> Any:
    """A JSON value that is equal in two processes whenever `value` is."""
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
    if not isinstance(value, dict):
        return {prefix: value}
    return {name: leaf for key, item in value.items() for name, leaf in flatten(f"{prefix}.{key}", item).items()}
