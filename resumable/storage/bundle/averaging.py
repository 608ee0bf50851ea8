"""The mean of several bundles' weights."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from resumable.errors import ResumableError


def mean_weights(bundles: list[Mapping[str, tuple[Any, Callable[[], Any]]]]) -> dict[str, Any]:
    """Oldest first. Counters and other values that are not floating-point are the newest bundle's."""
    means = {}
    for name, (shape, load) in bundles[-1].items():
        means[name] = newest = load()
        if isinstance(newest, torch.Tensor) and (newest.is_floating_point() or newest.is_complex()):
            total = newest.to(torch.promote_types(newest.dtype, torch.float64), copy=True)
            for earlier in bundles[:-1]:
                if name not in earlier or earlier[name][0] != shape:
                    raise ResumableError(
                        f"The bundles cannot be averaged, as not all have a {name} of shape {shape}. "
                        "The model has changed between them: choose fewer.",
                        kind="averaging_mismatch",
                    )
                total += earlier[name][1]()
            means[name] = (total / len(bundles)).to(newest.dtype)
    return means
