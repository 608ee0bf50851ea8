"""Finding lines that are left over from a script's old loop: a GradScaler, and clipping by hand."""

import gc
from typing import Any

import torch

from resumable.errors import ResumableError

# The operations between a model's loss and the number that a script passes on: factors, sums and casts.
_ARITHMETIC = ("MulBackward", "DivBackward", "AddBackward", "SubBackward", "ToCopyBackward")
_MOST_NODES = 64


def refuse_scaled_loss(loss: torch.Tensor) -> None:
    """Raise if `loss` came through `scaler.scale`, as nothing would take the scale out of its gradient again."""
    nodes: list[Any] = [loss.grad_fn]
    for node in nodes:
        if node is None or not node.name().startswith(_ARITHMETIC) or len(nodes) > _MOST_NODES:
            continue
        nodes += [earlier for earlier, _ in node.next_functions]
        if node.name().startswith("MulBackward") and _is_a_scalers(factor := getattr(node, "_saved_other", None)):
            assert factor is not None
            raise ResumableError(
                f"The loss has been multiplied by a GradScaler's {factor.item():g}, and the gradient would stay that "
                'much too large. Remove the scaler and give the plain loss: Run(precision="fp16") does the scaling.',
                kind="scaled_loss",
            )


def _is_a_scalers(factor: Any) -> bool:
    if not isinstance(factor, torch.Tensor) or factor.ndim or factor.dtype != torch.float32 or factor.requires_grad:
        return False
    scalers = (each for each in gc.get_objects() if issubclass(type(each), torch.amp.GradScaler))
    scales = (getattr(scaler, "_scale", None) for scaler in scalers)
    return any(scale is not None and scale.item() == factor.item() != 1 for scale in scales)
