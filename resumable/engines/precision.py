"""Mixed precision, and fp16's loss scale."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch

from resumable.errors import ResumableError

DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True, kw_only=True)
class LossScale:
    """The loss scale of `precision="fp16"`, which replaces torch's GradScaler.

    The scale halves when a gradient overflows, and doubles after enough good steps.

    Args:
        initial: The scale at the first step.
        growth_interval: How many steps in a row must pass without overflow before the scale doubles.

    Example:
        >>> loss_scale = rs.LossScale(initial=1024, growth_interval=500)  # For rs.Run(..., loss_scale=loss_scale).
    """

    initial: float = 2.0**16
    growth_interval: int = 2000


class Precision:
    """A run's autocast setting and its current loss scale, which is always 1 except in fp16.

    Args:
        name: "fp32", "bf16" or "fp16".
        loss_scale: How fp16's scale starts and grows.
        device: Where the model computes.
    """

    def __init__(self, name: str, loss_scale: LossScale, device: torch.device) -> None:
        if name not in DTYPES:
            raise ResumableError(
                f"There is no precision {name!r}. Choose from: {', '.join(DTYPES)}.", kind="unknown_precision"
            )
        self._dtype = DTYPES[name]
        self._device = device
        self.interval = loss_scale.growth_interval
        self.name = name
        self.is_scaled = name == "fp16"
        self.scale = float(loss_scale.initial) if self.is_scaled else 1.0
        self._good_steps = 0

    def autocast(self, enabled: bool = True) -> contextlib.AbstractContextManager[Any]:
        """Return a context that turns autocast on, or off if not `enabled`. In fp32 it does nothing."""
        if self._dtype is None:
            return contextlib.nullcontext()
        # The cache would hand a cast made under no_grad to a later pass that needs its gradient.
        return torch.autocast(self._device.type, self._dtype, enabled, cache_enabled=False)

    def after_update(self) -> None:
        """Count a step without overflow, and double the scale after enough of them."""
        if self.is_scaled:
            self._good_steps += 1
            if self._good_steps >= self.interval:
                self.scale = self.scale * 2
                self._good_steps = 0

    def after_overflow(self) -> None:
        """Halve the scale."""
        if self.is_scaled:
            # Below 1 the scale is not the cause, and going on down would only flush good gradients to zero.
            self.scale = max(self.scale / 2, 1.0)
            self._good_steps = 0

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint stores, which is nothing except in fp16."""
        return {"scale": self.scale, "good_steps": self._good_steps} if self.is_scaled else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a saved scale, if there is one and this run uses fp16."""
        if state and self.is_scaled:
            self.scale = state["scale"]
            self._good_steps = state["good_steps"]
