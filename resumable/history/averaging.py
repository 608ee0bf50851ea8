"""The mean of several checkpoints' weights."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from resumable.errors import ResumableError
from resumable.history.saved_weights import SavedWeights
from resumable.storage.bundle.manifest import well_formed
from resumable.storage.bundle.raw_reader import batches
from resumable.storage.bundle.tensor_file import from_raw


def mean_weights(checkpoints: list[SavedWeights]) -> dict[str, Any]:
    """Average the weights of several checkpoints in double precision: one tensor at a time, or a batch of small ones.

    Args:
        checkpoints: The weights of each checkpoint, oldest first.

    Returns:
        The means by name. Counters and other values that are not floating-point are the newest checkpoint's.

    Raises:
        ResumableError: The model has changed between the checkpoints.
    """
    means: dict[str, torch.Tensor] = {}
    for names in _batches_of_names(checkpoints):
        means.update(zip(names, _means_of_batch(names, checkpoints), strict=True))
    return {name: means[name] if name in means else _mean_of_one(name, checkpoints) for name in checkpoints[-1].nodes}


def _batches_of_names(checkpoints: list[SavedWeights]) -> list[list[str]]:
    """The dense, real tensors that every checkpoint has stored alike. Those of a batch have one dtype."""
    newest = checkpoints[-1]
    forms = newest.forms()
    for weights in checkpoints[:-1]:
        earlier_forms = weights.forms()
        forms = {name: form for name, form in forms.items() if earlier_forms.get(name) == form}
    by_dtype: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, (_, dtype, _) in forms.items():
        # torch may round a complex quotient in another way at another place in a tensor.
        if dtype != "complex64":
            by_dtype[dtype][name] = newest.sources[name]
    with well_formed(newest.folder):
        return [list(batch) for nodes in by_dtype.values() for batch in batches(nodes)]


def _means_of_batch(names: list[str], checkpoints: list[SavedWeights]) -> list[torch.Tensor]:
    joined = _load_joined(checkpoints[-1], names)
    if joined.is_floating_point():
        joined = _mean(joined, (_load_joined(weights, names) for weights in checkpoints[:-1]))
    shapes = [checkpoints[-1].nodes[name]["shape"] for name in names]
    parts = joined.split([math.prod(shape) for shape in shapes])
    # Copies, as those who save a state dict take tensors that share memory for tied ones.
    return [part.view(shape).clone() for part, shape in zip(parts, shapes, strict=True)]


def _load_joined(weights: SavedWeights, names: list[str]) -> torch.Tensor:
    """A batch's elements in one flat tensor."""
    stored = weights.read_joined(names)
    return from_raw(stored).to(getattr(torch, weights.nodes[names[0]]["dtype"]))


def _mean_of_one(name: str, checkpoints: list[SavedWeights]) -> Any:
    newest = checkpoints[-1].load(name)
    if not isinstance(newest, torch.Tensor) or not (newest.is_floating_point() or newest.is_complex()):
        return newest
    shape = checkpoints[-1].shape(name)
    if any(name not in weights.nodes or weights.shape(name) != shape for weights in checkpoints[:-1]):
        raise ResumableError(
            f"The checkpoints cannot be averaged, as not all have a {name} of shape {shape}. "
            "The model has changed between them: choose fewer.",
            kind="averaging_mismatch",
        )
    return _mean(newest, (weights.load(name) for weights in checkpoints[:-1]))


def _mean(newest: torch.Tensor, earlier: Iterable[torch.Tensor]) -> torch.Tensor:
    total = newest.to(torch.complex128 if newest.is_complex() else torch.float64, copy=True)
    count = 1
    for tensor in earlier:
        is_float8 = tensor.is_floating_point() and tensor.element_size() == 1
        total += tensor.float() if is_float8 else tensor  # torch does not widen these by itself.
        count += 1
    return (total / count).to(newest.dtype)
