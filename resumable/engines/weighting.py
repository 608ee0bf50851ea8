"""Applying a micro-batch's weight to its gradient, also while the weight is a number on the accelerator.

A micro-batch of weight 0 must add nothing, although its mean loss is 0/0. Its backward pass is left out where the host
knows the weight and no other rank waits for it. Otherwise the pass runs, and its NaNs are removed.
"""

import torch

from resumable.devices.numbers import Condition, Number
from resumable.distributed.process_group import World


def heaviest_weight(weight: Number, world: World, equal_shares: bool) -> Number:
    """Return the largest weight among the ranks that must count in the same unit as this one.

    Args:
        weight: This rank's.
        world: The ranks.
        equal_shares: Whether the loss may hold a collective, which carries gradients between the ranks.
    """
    return world.largest(weight) if equal_shares else weight


def scale_loss(loss: torch.Tensor, factor: Number) -> torch.Tensor:
    """Return `loss` times `factor`, multiplied in at least fp32 so that a half-precision loss cannot overflow."""
    dtype = torch.promote_types(loss.dtype, torch.float32)
    if isinstance(factor, torch.Tensor):
        return loss.to(dtype) * factor.to(loss.device, dtype)
    return loss if factor == 1 else loss.to(dtype) * factor


def without_nan(grad: torch.Tensor, is_weightless: Condition, equal_shares: bool) -> torch.Tensor:
    """Keep a micro-batch of weight 0 from spoiling the step.

    Args:
        grad: One parameter's gradient from that micro-batch, whose loss was multiplied by its weight.
        is_weightless: Whether the weight is 0. If not, the gradient stays as it is.
        equal_shares: Whether the gradient may hold terms of other ranks' losses, which must stay.
    """
    if not isinstance(is_weightless, torch.Tensor):
        return grad.nan_to_num(0.0, 0.0, 0.0) if is_weightless else grad
    if grad.is_sparse:
        values = without_nan(grad._values(), is_weightless, equal_shares)
        return torch.sparse_coo_tensor(grad._indices(), values, grad.shape, check_invariants=False)
    if equal_shares:
        return torch.where(is_weightless, grad.nan_to_num(0.0, 0.0, 0.0), grad)
    return torch.where(is_weightless, 0, grad)
