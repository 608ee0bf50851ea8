"""The mean of several checkpoints' weights."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from resumable.errors import ResumableError

# By a weight's name, its shape and a function that loads it.
LazyWeights = Mapping[str, tuple[Any, Callable[[], Any]]]


def mean_weights(bundles: list[LazyWeights]) -> dict[str, Any]:
    """Average the weights of several checkpoints, in double precision and one tensor at a time.

    Args:
        bundles: The weights of each checkpoint, oldest first.

    Returns:
        The means by name. Counters and other values that are not floating-point are the newest checkpoint's.

    Raises:
        ResumableError: The model has changed between the checkpoints.
    """
    means = {}
    for name, (shape, load) in bundles[-1].items():
        newest = load()
        if isinstance(newest, torch.Tensor) and (newest.is_floating_point() or newest.is_complex()):
            means[name] = _mean(name, shape, newest, bundles[:-1])
        else:
            means[name] = newest
    return means


def _mean(name: str, shape: Any, newest: torch.Tensor, earlier: list[LazyWeights]) -> torch.Tensor:
    total = newest.to(torch.promote_types(newest.dtype, torch.float64), copy=True)
    for weights in earlier:
        if name not in weights or weights[name][0] != shape:
            raise ResumableError(
                f"The checkpoints cannot be averaged, as not all have a {name} of shape {shape}. "
                "The model has changed between them: choose fewer.",
                kind="averaging_mismatch",
            )
        _, load = weights[name]
        total += load()
    return (total / (len(earlier) + 1)).to(newest.dtype)
