"""Noticing a GradScaler that is left over from a script's old training loop."""

import gc
from collections import deque
from typing import Any

import torch

from resumable.errors import ResumableError

# A scaler acts near the end of the graph, where the search begins, so a huge graph need not be searched to its start.
_MOST_NODES = 10_000


def refuse_scaled_loss(loss: torch.Tensor) -> None:
    """Raise if any part of the loss came through `scaler.scale`, as nothing would unscale its gradient again.

    Args:
        loss: The loss, before its backward pass.

    Raises:
        ResumableError: The loss's graph multiplies by the scale of a GradScaler that exists.
    """
    factors = _constant_factors(loss)
    if not factors:
        return  # The usual case, which spares the search for scalers.
    for scale in _scales_in_use():
        if any(factor.item() == scale for factor in factors):
            raise ResumableError(
                f"The loss has been multiplied by a GradScaler's {scale:g}, and the gradient would stay that much "
                'too large. Remove the scaler and pass the plain loss: Run(precision="fp16") does the scaling.',
                kind="scaled_loss",
            )


def _constant_factors(loss: torch.Tensor) -> list[torch.Tensor]:
    """The factors in the loss's graph that look like a scaler's, whatever operations come after them."""
    factors = []
    waiting: deque[Any] = deque([loss.grad_fn])
    seen: set[Any] = set()
    while waiting and len(seen) < _MOST_NODES:
        node = waiting.popleft()
        if node is None or node in seen:
            continue
        seen.add(node)
        waiting.extend(earlier for earlier, _ in node.next_functions)
        factor = _saved_factor(node)
        if factor is not None and factor.ndim == 0 and factor.dtype == torch.float32 and not factor.requires_grad:
            factors.append(factor)
    return factors


def _saved_factor(node: Any) -> torch.Tensor | None:
    """The second operand of a multiplication, if reading it has no side effect."""
    if node.name() != "MulBackward0":
        return None
    try:
        # Under activation checkpointing, the hook would run a part of the forward pass again.
        if node._raw_saved_other.unpack_hook is not None:
            return None
        return node._saved_other
    except RuntimeError:  # It has been freed or overwritten. If that matters, the backward pass will say so.
        return None


def _scales_in_use() -> list[float]:
    """The scale of each GradScaler in this process that has scaled something, other than by 1."""
    classes: list[type] = [torch.amp.GradScaler]
    for scaler_class in classes:  # The list grows, to cover the subclasses of subclasses.
        classes.extend(scaler_class.__subclasses__())
    scales = []
    for candidate in gc.get_referrers(*classes):  # An instance refers to its class.
        if not issubclass(type(candidate), torch.amp.GradScaler):
            continue
        scale = getattr(candidate, "_scale", None)
        if scale is not None and scale.item() != 1:
            scales.append(scale.item())
    return scales
