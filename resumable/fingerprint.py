"""A fingerprint of one batch, to notice at a resume that the data has changed.

A bundle holds that of the batch which comes next, so the check reads no sample that the run would not read anyway.
"""

import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
import xxhash

from resumable.bundle import digest

# Other hardware may compute the same features with other rounding, which is not a change of data.
_TOLERANCE = 1e-4


def fingerprint(batch: Any) -> dict[str, Any]:
    """Shapes, integers and text are hashed. Each float tensor gives its size, and a sum that depends on its order."""
    exact, floats = xxhash.xxh3_64(), []

    def visit(value: Any) -> None:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            value = torch.from_numpy(np.array(value))
        if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
            exact.update(repr(tuple(value.shape)).encode())
            if value.is_floating_point() or value.is_complex():
                numbers = value.detach().real.cpu().double().flatten().nan_to_num(0, 0, 0).numpy().clip(-1e30, 1e30)
                wave = np.sin(np.arange(1, len(numbers) + 1))
                floats.append([math.sqrt(np.square(numbers).sum()), float((numbers * wave).sum())])
            else:
                exact.update(digest(value).encode())
        elif isinstance(value, str | bytes | int):
            exact.update(ascii(value).encode())
        elif isinstance(value, Mapping):
            visit([value[key] for key in sorted(value, key=str)])
        elif isinstance(value, list | tuple):
            for item in value:
                visit(item)
        elif is_dataclass(value):
            visit([getattr(value, field.name) for field in fields(value)])

    visit(batch)
    return {"exact": exact.hexdigest(), "floats": floats}


def same(saved: dict[str, Any], present: dict[str, Any]) -> bool:
    return saved["exact"] == present["exact"] and all(
        max(abs(size - new_size), abs(wave - new_wave)) <= _TOLERANCE * size
        for (size, wave), (new_size, new_wave) in zip(saved["floats"], present["floats"], strict=False)
    )
