"""Schedules in closed form: the rate is a function of the number of updates."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


class _ClosedForm(LRScheduler):
    def rate(self, base: float, step: int, group: int) -> float:
        raise NotImplementedError

    def get_lr(self) -> list[float | Tensor]:
        return [self.rate(float(base), self.last_epoch, group) for group, base in enumerate(self.base_lrs)]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._apply()

    def _apply(self) -> None:
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=False):
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate


def _require(is_sound: bool, rule: str) -> None:
    if not is_sound:
        raise ValueError(rule)


class WarmupLR(_ClosedForm):
    """Rises linearly to the base rate over `warmup_steps` (which may be per group), then falls as 1/sqrt(step)."""

    def __init__(self, optimizer: Optimizer, warmup_steps: float | Sequence[float] = 25000) -> None:
        groups = len(optimizer.param_groups)
        each = list(warmup_steps) if isinstance(warmup_steps, Sequence) else [warmup_steps] * groups
        rule = f"warmup_steps is a number from 0, or one for each of {groups} groups; not {warmup_steps}."
        _require(len(each) == groups and min(each) >= 0, rule)
        self.warmup_steps = each
        super().__init__(optimizer)

    def rate(self, base: float, step: int, group: int) -> float:
        warmup, step = self.warmup_steps[group], step + 1
        return base * (min(step / warmup, math.sqrt(warmup / step)) if warmup else 1 / math.sqrt(step))


class NoamHoldAnnealing(_ClosedForm):
    """Rises linearly, holds, falls as a power of the step, and is `min_lr` after `max_steps`."""

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_steps: int,
        hold_steps: int,
        max_steps: int,
        decay_rate: float = 0.5,
        min_lr: float = 0.0,
    ) -> None:
        _require(warmup_steps > 0 and hold_steps >= 0, "warmup_steps must be above 0, and hold_steps from 0.")
        self.warmup_steps, self.hold_steps, self.max_steps = warmup_steps, hold_steps, max_steps
        self.decay_rate, self.min_lr = decay_rate, min_lr
        super().__init__(optimizer)

    def rate(self, base: float, step: int, group: int) -> float:
        if step < self.warmup_steps + self.hold_steps or step <= self.warmup_steps:
            return base * min(1, (step + 1) / (self.warmup_steps + 1))
        decayed = base * (self.warmup_steps / (step - self.hold_steps)) ** self.decay_rate
        return max(self.min_lr, decayed) if step <= self.max_steps else self.min_lr


class Eden(_ClosedForm):
    """Falls with both updates and epochs. Those count from 1, and are the run's unless `epoch_steps` is given."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_batches: float,
        lr_epochs: float,
        warmup_batches: float = 500,
        epoch_steps: int | None = None,
    ) -> None:
        _require(min(lr_batches, lr_epochs) > 0 <= warmup_batches, "lr_batches and lr_epochs must be above 0.")
        self.lr_batches, self.lr_epochs, self.warmup_batches = lr_batches, lr_epochs, warmup_batches
        self.epoch_steps, self.epoch = epoch_steps, 1
        super().__init__(optimizer)

    def set_finished_epochs(self, epochs: int) -> None:
        self.epoch = epochs + 1
        self._apply()

    def rate(self, base: float, step: int, group: int) -> float:
        epoch = step // self.epoch_steps + 1 if self.epoch_steps else self.epoch
        warm = min(1, 0.5 + step / (2 * self.warmup_batches)) if self.warmup_batches else 1
        return base * warm * ((1 + (step / self.lr_batches) ** 2) * (1 + (epoch / self.lr_epochs) ** 2)) ** -0.25


class LinearWarmup(_ClosedForm):
    """From 0 up to the base rate, and down to 0 at `total_steps`. `warmup` is in steps, or below 1 a share of them."""

    def __init__(self, optimizer: Optimizer, total_steps: int, warmup: float = 0) -> None:
        _require(total_steps > 0 and warmup >= 0, "total_steps must be above 0, and warmup from 0.")
        self.total_steps, self.warmup = total_steps, warmup
        super().__init__(optimizer)

    def rate(self, base: float, step: int, group: int) -> float:
        warmup = math.ceil(round(self.warmup * self.total_steps, 6)) if self.warmup < 1 else self.warmup
        if step < warmup:
            return base * step / warmup
        return base * self._fall(min(1, (step - warmup) / max(1, self.total_steps - warmup)))

    def _fall(self, share: float) -> float:
        return 1 - share


class CosineWarmup(LinearWarmup):
    """The same, falling along half a cosine."""

    def _fall(self, share: float) -> float:
        return (1 + math.cos(math.pi * share)) / 2
