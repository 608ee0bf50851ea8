"""Learning-rate schedules in closed form: the learning rate is a function of the number of updates.

Checkpoints store each scheduler's class name and its attributes, in the order in which they are assigned.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


class _ClosedForm(LRScheduler):
    """A scheduler that needs no earlier learning rate to compute the next."""

    def rate(self, base: float, step: int, group: int) -> float:
        """The learning rate at one point of the schedule.

        Args:
            base: The learning rate that the optimizer was given for the group.
            step: The number of updates so far.
            group: The index of the parameter group.
        """
        raise NotImplementedError

    def get_lr(self) -> list[float | Tensor]:
        """The present learning rate of each parameter group."""
        return [self.rate(float(base), self.last_epoch, group) for group, base in enumerate(self.base_lrs)]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the scheduler, and unlike torch's schedulers also the optimizer's learning rates.

        Args:
            state_dict: What `state_dict` returned.
        """
        super().load_state_dict(state_dict)
        self._set_learning_rates()

    def _set_learning_rates(self) -> None:
        self._last_lr = self.get_lr()
        for group, learning_rate in zip(self.optimizer.param_groups, self._last_lr, strict=False):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(learning_rate)
            else:
                group["lr"] = learning_rate


class WarmupLR(_ClosedForm):
    """Rise linearly to the optimizer's learning rate, and then fall as 1/sqrt(step).

    Args:
        optimizer: The optimizer, whose learning rate is the peak.
        warmup_steps: The update at which the peak is reached, or one such number for each parameter group. With 0,
            the learning rate falls from the start.

    Raises:
        ValueError: `warmup_steps` is negative, or does not have one number for each group.

    Example:
        >>> optimizer = torch.optim.SGD(nn.Linear(4, 1).parameters(), lr=1.0)
        >>> scheduler = rs.optim.WarmupLR(optimizer, warmup_steps=4)
        >>> [scheduler.rate(1.0, step, group=0) for step in (0, 1, 3, 15)]
        [0.25, 0.5, 1.0, 0.5]
    """

    def __init__(self, optimizer: Optimizer, warmup_steps: float | Sequence[float] = 25000) -> None:
        group_count = len(optimizer.param_groups)
        per_group = list(warmup_steps) if isinstance(warmup_steps, Sequence) else [warmup_steps] * group_count
        if len(per_group) != group_count:
            raise ValueError(
                f"warmup_steps must be one number, or one for each of the optimizer's {group_count} parameter groups, "
                f"but got {warmup_steps}."
            )
        _require_not_negative("warmup_steps", min(per_group))
        self.warmup_steps = per_group
        super().__init__(optimizer)

    def rate(self, base: float, step: int, group: int) -> float:
        """The learning rate of parameter group `group` after `step` updates, for a peak of `base`."""
        warmup = self.warmup_steps[group]
        update = step + 1
        if not warmup:
            return base * (1 / math.sqrt(update))
        rising = update / warmup
        falling = math.sqrt(warmup / update)
        return base * min(rising, falling)


class NoamHoldAnnealing(_ClosedForm):
    """Rise linearly to the optimizer's learning rate, hold it, and then fall as a power of the step.

    Args:
        optimizer: The optimizer, whose learning rate is the peak.
        warmup_steps: The number of updates before the peak.
        hold_steps: The number of updates for which the peak is held.
        max_steps: After this many updates, the learning rate is `min_lr`.
        decay_rate: The power. With 0.5, the learning rate falls as 1/sqrt(step).
        min_lr: The learning rate never falls below this.

    Raises:
        ValueError: `warmup_steps` is not above 0, or `hold_steps` is negative.

    Example:
        >>> optimizer = torch.optim.SGD(nn.Linear(4, 1).parameters(), lr=1.0)
        >>> scheduler = rs.optim.NoamHoldAnnealing(optimizer, warmup_steps=3, hold_steps=2, max_steps=20, min_lr=0.1)
        >>> [scheduler.rate(1.0, step, group=0) for step in (0, 3, 5, 14, 21)]
        [0.25, 1.0, 1.0, 0.5, 0.1]
    """

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_steps: int,
        hold_steps: int,
        max_steps: int,
        decay_rate: float = 0.5,
        min_lr: float = 0.0,
    ) -> None:
        _require_positive("warmup_steps", warmup_steps)
        _require_not_negative("hold_steps", hold_steps)
        self.warmup_steps = warmup_steps
        self.hold_steps = hold_steps
        self.max_steps = max_steps
        self.decay_rate = decay_rate
        self.min_lr = min_lr
        super().__init__(optimizer)

    def rate(self, base: float, step: int, group: int) -> float:
        """The learning rate of any parameter group after `step` updates, for a peak of `base`."""
        if step < self.warmup_steps + self.hold_steps or step <= self.warmup_steps:
            return base * min(1, (step + 1) / (self.warmup_steps + 1))
        if step > self.max_steps:
            return self.min_lr
        decay = (self.warmup_steps / (step - self.hold_steps)) ** self.decay_rate
        return max(self.min_lr, base * decay)


class Eden(_ClosedForm):
    """Fall with both the updates and the epochs. This is the schedule that goes with `ScaledAdam`.

    With epochs counted from 1, the optimizer's learning rate is multiplied by
    `((1 + (step / lr_batches)**2) * (1 + (epoch / lr_epochs)**2))**-0.25`.

    Args:
        optimizer: The optimizer.
        lr_batches: The number of updates from which the learning rate falls markedly, such as 5000.
        lr_epochs: The number of epochs from which it falls markedly, such as 6.
        warmup_batches: Over this many updates, a further factor rises from 0.5 to 1. With 0, there is no warm-up.
        epoch_steps: Count this many updates as an epoch. None uses the run's own epochs.

    Raises:
        ValueError: `lr_batches` or `lr_epochs` is not above 0, or `warmup_batches` is negative.

    Example:
        >>> optimizer = rs.optim.ScaledAdam(nn.Linear(4, 1).parameters(), lr=0.04)
        >>> scheduler = rs.optim.Eden(optimizer, lr_batches=5000, lr_epochs=6, epoch_steps=1000)
        >>> [round(scheduler.rate(0.04, step, group=0), 3) for step in (0, 500, 20_000)]
        [0.02, 0.04, 0.01]
    """

    def __init__(
        self,
        optimizer: Optimizer,
        lr_batches: float,
        lr_epochs: float,
        warmup_batches: float = 500,
        epoch_steps: int | None = None,
    ) -> None:
        _require_positive("lr_batches", lr_batches)
        _require_positive("lr_epochs", lr_epochs)
        _require_not_negative("warmup_batches", warmup_batches)
        self.lr_batches = lr_batches
        self.lr_epochs = lr_epochs
        self.warmup_batches = warmup_batches
        self.epoch_steps = epoch_steps
        self.epoch = 1
        super().__init__(optimizer)

    def set_finished_epochs(self, epochs: int) -> None:
        """Move on to the next epoch's learning rate. A run calls this itself.

        Args:
            epochs: The number of epochs that are over.
        """
        self.epoch = epochs + 1
        self._set_learning_rates()

    def rate(self, base: float, step: int, group: int) -> float:
        """The learning rate of any parameter group after `step` updates, if the optimizer was given `base`."""
        epoch = step // self.epoch_steps + 1 if self.epoch_steps else self.epoch
        warmup_factor = min(1, 0.5 + step / (2 * self.warmup_batches)) if self.warmup_batches else 1
        step_term = 1 + (step / self.lr_batches) ** 2
        epoch_term = 1 + (epoch / self.lr_epochs) ** 2
        return base * warmup_factor * (step_term * epoch_term) ** -0.25


class LinearWarmup(_ClosedForm):
    """Rise linearly from 0 to the optimizer's learning rate, and then fall linearly to 0.

    A run fills in `total_steps` with its own length if you pass the class itself as `scheduler=`, or
    `functools.partial(rs.optim.LinearWarmup, warmup=0.1)`.

    Args:
        optimizer: The optimizer, whose learning rate is the peak.
        total_steps: The number of updates after which the learning rate is 0.
        warmup: The number of updates before the peak, or if it is below 1, their fraction of `total_steps`.

    Raises:
        ValueError: `total_steps` is not above 0, or `warmup` is negative.

    Example:
        >>> optimizer = torch.optim.SGD(nn.Linear(4, 1).parameters(), lr=1.0)
        >>> scheduler = rs.optim.LinearWarmup(optimizer, total_steps=10, warmup=0.2)
        >>> [scheduler.rate(1.0, step, group=0) for step in (0, 1, 2, 4, 10)]
        [0.0, 0.5, 1.0, 0.75, 0.0]
    """

    def __init__(self, optimizer: Optimizer, total_steps: int, warmup: float = 0) -> None:
        _require_positive("total_steps", total_steps)
        _require_not_negative("warmup", warmup)
        self.total_steps = total_steps
        self.warmup = warmup
        super().__init__(optimizer)

    def rate(self, base: float, step: int, group: int) -> float:
        """The learning rate of any parameter group after `step` updates, for a peak of `base`."""
        warmup_steps = self.warmup
        if self.warmup < 1:
            # Rounded first, or 0.07 * 100 would come to 8 steps.
            warmup_steps = math.ceil(round(self.warmup * self.total_steps, 6))
        if step < warmup_steps:
            return base * step / warmup_steps
        falling_steps = max(1, self.total_steps - warmup_steps)
        progress = min(1, (step - warmup_steps) / falling_steps)
        return base * self._decay(progress)

    def _decay(self, progress: float) -> float:
        """The factor on the peak, as `progress` goes from 0 to 1."""
        return 1 - progress


class CosineWarmup(LinearWarmup):
    """Rise linearly from 0 to the optimizer's learning rate, and then fall to 0 along half a cosine.

    A run fills in `total_steps` with its own length if you pass the class itself as `scheduler=`, or
    `functools.partial(rs.optim.CosineWarmup, warmup=0.1)`.

    Args:
        optimizer: The optimizer, whose learning rate is the peak.
        total_steps: The number of updates after which the learning rate is 0.
        warmup: The number of updates before the peak, or if it is below 1, their fraction of `total_steps`.

    Raises:
        ValueError: `total_steps` is not above 0, or `warmup` is negative.

    Example:
        >>> optimizer = torch.optim.SGD(nn.Linear(4, 1).parameters(), lr=1.0)
        >>> scheduler = rs.optim.CosineWarmup(optimizer, total_steps=10, warmup=2)
        >>> [round(scheduler.rate(1.0, step, group=0), 2) for step in (0, 1, 2, 4, 10)]
        [0.0, 0.5, 1.0, 0.85, 0.0]
    """

    def _decay(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2


def _require_positive(name: str, value: float) -> None:
    if not value > 0:  # Also true of NaN.
        raise ValueError(f"{name} must be greater than 0, but got {value}.")


def _require_not_negative(name: str, value: float) -> None:
    if not value >= 0:
        raise ValueError(f"{name} must be 0 or greater, but got {value}.")
