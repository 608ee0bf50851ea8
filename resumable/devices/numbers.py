"""Arithmetic on numbers that may still be on the accelerator, where an `if` would make the host wait for them."""

import torch

from resumable.devices.traits import has_streams, widest_float

# A Python number, or a tensor of no dimensions.
Number = torch.Tensor | float
Condition = torch.Tensor | bool


def as_number(tensor: torch.Tensor) -> Number:
    """Turn a `tensor` of one element into a float if that costs no wait, or else into a precise copy on its device."""
    if not has_streams(tensor.device):
        return float(tensor.item())
    return tensor.detach().reshape(()).to(widest_float(tensor.device), copy=True)


def as_tensor(number: Number, device: torch.device) -> torch.Tensor:
    """Put a `number` on a `device`, at full precision and without waiting."""
    dtype = widest_float(device)
    if isinstance(number, torch.Tensor) and not number.is_cpu:
        return number.to(device, dtype)
    return torch.full((), float(number), dtype=dtype, device=device)


def choose(condition: Condition, if_true: Number, if_false: Number) -> Number:
    """Return `if_true if condition else if_false`."""
    if isinstance(condition, torch.Tensor):
        return torch.where(condition, if_true, if_false)
    return if_true if condition else if_false


def or_one(number: Number) -> Number:
    """Return `number or 1`, which is safe to divide by."""
    return choose(number == 0, 1, number)


def is_known_zero(number: Number) -> bool:
    """Whether the host can tell, without waiting, that `number` is 0."""
    return not isinstance(number, torch.Tensor) and number == 0
