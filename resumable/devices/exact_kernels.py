"""Deterministic stand-ins for the accelerator's kernels that speech and language models need, and torch lacks.

They take the place of torch's own for as long as a run is open, so a model gets them without any change to its code.
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from resumable.devices.ctc import ctc_loss_backward

# torch's numbers for `reduction=`.
_NO_REDUCTION = 0
_MEAN = 1
# These have a deterministic form, which torch uses only while it also refuses every kernel that has none.
_ATTENTION_BACKWARD = ("_flash_attention_backward", "_efficient_attention_backward")


@contextlib.contextmanager
def installed(device: torch.device) -> Iterator[None]:
    """Use the stand-ins on `device` until the `with` block ends. The CPU needs none."""
    if device.type == "cpu":
        yield
        return
    key = torch._C._dispatch_key_for_device(device.type)
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl("_ctc_loss_backward", ctc_loss_backward, key, allow_override=True)
            library.impl("nll_loss2d_forward", nll_loss2d_forward, key, allow_override=True)
            if device.type == "cuda":
                for name in _ATTENTION_BACKWARD:
                    own_kernel = torch.library.get_kernel(f"aten::{name}", key)
                    strict_kernel = functools.partial(_call_strictly, own_kernel)
                    library.impl(name, strict_kernel, key, with_keyset=True, allow_override=True)
        yield


def nll_loss2d_forward(
    log_probs: torch.Tensor, target: torch.Tensor, weight: torch.Tensor | None, reduction: int, ignore_index: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The kernel behind `cross_entropy` and `nll_loss` over (N, C, T) and more dimensions, with a fixed order of sums.

    Args:
        log_probs: Of shape (samples, classes, height, width).
        target: The class of each position.
        weight: Of each class, if they differ.
        reduction: torch's number for "none", "mean" or "sum".
        ignore_index: The target of a position that does not count.

    Returns:
        The loss, and the total weight of the positions.
    """
    _check_forms(log_probs, target, weight)
    counts = target.long() != ignore_index
    classes = target.long().where(counts, 0)
    weights = counts if weight is None else weight.gather(0, classes.flatten()).view_as(classes) * counts
    losses = (-log_probs.gather(1, classes[:, None])[:, 0] * weights).where(counts, 0)
    if reduction == _NO_REDUCTION:
        return losses, log_probs.new_zeros(())
    sum_dtype = torch.promote_types(log_probs.dtype, torch.float32)
    total_weight = weights.sum(dtype=sum_dtype)
    loss = losses.sum(dtype=sum_dtype)
    if reduction == _MEAN:
        # The backward pass divides by the weight in this type. If that overflows, the step must not look sound.
        loss = (loss / total_weight).where(total_weight.to(log_probs.dtype).isfinite(), torch.nan)
    return loss.to(log_probs.dtype), total_weight.to(log_probs.dtype)


def _check_forms(log_probs: torch.Tensor, target: torch.Tensor, weight: torch.Tensor | None) -> None:
    """Refuse what torch's own kernel refuses, with the same class of error."""
    if log_probs.ndim != 4 or target.shape != (log_probs.shape[0], *log_probs.shape[2:]):
        raise RuntimeError(f"The input has the shape {list(log_probs.shape)}, but the target {list(target.shape)}.")
    if target.dtype not in (torch.int64, torch.uint8):
        raise RuntimeError(f"The target must be of type torch.int64, but is of {target.dtype}.")
    if weight is not None and weight.shape != log_probs.shape[1:2]:
        raise RuntimeError(f"There are {log_probs.shape[1]} classes, but weight has the shape {list(weight.shape)}.")


def _call_strictly(kernel: Any, *arguments: Any, **keywords: Any) -> Any:
    is_on = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(is_on, warn_only=False)
    try:
        return kernel.call_boxed(*arguments, **keywords)
    finally:
        torch.use_deterministic_algorithms(is_on, warn_only=warn_only)
