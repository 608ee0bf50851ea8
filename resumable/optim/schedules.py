"""Schedules in closed form: the rate is a function of the number of updates."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


class WarmupLR(LRScheduler):
    """Rises linearly to the base rate over `warmup_steps` (which may be per group), then falls as 1/sqrt(step)."""

    def __init__(self, optimizer: Optimizer, warmup_steps: float | Sequence[float] = 25000) -> None:
        groups = len(optimizer.param_groups)
        each = list(warmup_steps) if isinstance(warmup_steps, Sequence) else [warmup_steps] * groups
        if len(each) != groups or min(each) < 0:
            raise ValueError(
                f"warmup_steps is a number from 0, or one for each of {groups} groups; not {warmup_steps}."
            )
        self.warmup_steps = each
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        step = self.last_epoch + 1
        return [
            rate * (min(step / warmup, math.sqrt(warmup / step)) if warmup else 1 / math.sqrt(step))
            for rate, warmup in zip(self.base_lrs, self.warmup_steps, strict=True)
        ]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate
