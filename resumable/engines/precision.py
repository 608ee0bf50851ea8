"""Mixed precision, and fp16's loss scale."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch

from resumable.errors import ResumableError

DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True, kw_only=True)
class LossScale:
    """fp16's loss scale halves when a gradient overflows, and doubles after `growth_interval` good steps."""

    initial: float = 2.0**16
    growth_interval: int = 2000


class Precision:
    def __init__(self, name: str, loss_scale: LossScale, device: torch.device) -> None:
        if name not in DTYPES:
            raise ResumableError(
                f"There is no precision {name!r}. Choose from: {', '.join(DTYPES)}.", kind="unknown_precision"
            )
        self._dtype, self._device, self.interval = DTYPES[name], device, loss_scale.growth_interval
        self.name, self.is_scaled = name, name == "fp16"
        self.scale, self._good_steps = float(loss_scale.initial) if self.is_scaled else 1.0, 0

    def autocast(self, enabled: bool = True) -> contextlib.AbstractContextManager[Any]:
        if self._dtype is None:
            return contextlib.nullcontext()
        # The cache would hand a cast made under no_grad to a later pass that needs its gradient.
        return torch.autocast(self._device.type, self._dtype, enabled, cache_enabled=False)

    def after_update(self) -> None:
        if self.is_scaled:
            self._good_steps += 1
            if self._good_steps >= self.interval:
                self.scale, self._good_steps = self.scale * 2, 0

    def after_overflow(self) -> None:
        if self.is_scaled:
            # Below 1 the scale is not the cause, and going on down would only flush good gradients to zero.
            self.scale, self._good_steps = max(self.scale / 2, 1.0), 0

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "good_steps": self._good_steps} if self.is_scaled else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state and self.is_scaled:
            self.scale, self._good_steps = state["scale"], state["good_steps"]
