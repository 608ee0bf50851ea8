"""`rs.SpikeGuard`: leaving out an update that is far outside the usual, and going back when training has diverged.

Every decision follows from the steps' own numbers, and never from the clock or from which checkpoints there are. So a
run that is killed at any point decides the same again.
"""

import collections
import math
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any

from resumable.errors import ResumableError
from resumable.samplers import whole_number
from resumable.storage.bundle.reader import Bundle
from resumable.storage.plain_values import Settings
from resumable.storage.provider import State, StateProvider

_KEY = "spike_guard"
_LEAST_SPREAD = 0.01  # Of the mean. A value that has hardly varied must not make every rise a spike.


@dataclass(frozen=True, kw_only=True)
class SpikeGuard:
    """Skips an update whose loss or gradient norm is far above its recent range, and recovers from a divergence.

    Args:
        deviations: A value is a spike if it is this many standard deviations above the recent mean.
        window: How many steps are recent. Nothing is a spike until half of them have passed.
        patience: Training has diverged after this many skipped steps in a row, whether spikes or not finite.
        go_back: The run then goes back to this many steps before the first of them, and passes over the data of all
            the steps since.
        max_rollbacks: How often it may. One more divergence raises `rs.Diverged`. With 0, it only skips.

    Example:
        >>> with rs.Run("runs/guarded", verbose=False) as run:
        ...     data = rs.Loader(torch.randn(8, 2), batch_size=2)
        ...     model = run.fit(nn.Linear(2, 1), lambda net, x: net(x).square().mean(), train=data,
        ...                     spike_guard=rs.SpikeGuard())
    """

    deviations: float = 6.0
    window: int = 128
    patience: int = 10
    go_back: int = 100
    max_rollbacks: int = 3

    def __post_init__(self) -> None:
        if not (isinstance(self.deviations, int | float) and self.deviations > 0):
            raise ResumableError(
                f"SpikeGuard.deviations must be a number above 0, but got {self.deviations!r}.", kind="bad_spike_guard"
            )
        for name, least in {"window": 4, "patience": 1, "go_back": 0, "max_rollbacks": 0}.items():
            whole_number(f"SpikeGuard.{name}", getattr(self, name), least)


class SpikeHistory(StateProvider):
    """What a guard remembers.

    Args:
        guard: The user's.

    Attributes:
        passed_over: The first and the last step of each stretch whose data a rollback has left out.
    """

    def __init__(self, guard: SpikeGuard) -> None:
        self.guard = guard
        self.passed_over: list[list[int]] = []
        self._recent: dict[str, collections.deque[float]] = {}
        self._skips_in_a_row = 0
        self._first_step: int | None = None  # Under the present settings. The run cannot go back beyond it.

    def limits(self) -> dict[str, float]:
        """By tag, the largest value that is no spike."""
        limits = {}
        for tag, values in self._recent.items():
            if len(values) >= self.guard.window // 2:
                mean = math.fsum(values) / len(values)
                spread = math.dist(values, [mean] * len(values)) / math.sqrt(len(values))
                limits[tag] = mean + self.guard.deviations * max(spread, _LEAST_SPREAD * abs(mean))
        return limits

    def observe(self, step: int, measured: Mapping[str, float], is_bad: bool) -> bool:
        """Count a finished `step`, with its `measured` values by tag, and whether it `is_bad` and was skipped.

        Returns:
            Whether it is the first under the present settings, so that the run must save it in order to get back.
        """
        limits = self.limits() if is_bad else {}
        for tag, value in measured.items():
            if math.isfinite(value):
                recent = self._recent.setdefault(tag, collections.deque(maxlen=self.guard.window))
                # In full, one spike would hide the next. Left out, a lasting rise would be a spike for ever.
                recent.append(min(value, limits.get(tag, math.inf)))
        self._skips_in_a_row = self._skips_in_a_row + 1 if is_bad else 0
        if self._first_step is not None:
            return False
        self._first_step = step
        return self.guard.max_rollbacks > 0

    def is_passed_over(self, step: int) -> bool:
        """Whether a rollback has left out the data of this `step`."""
        return any(first <= step <= last for first, last in self.passed_over)

    def earliest_way_back(self, step: int) -> int | None:
        """After a `step`, the earliest one whose state a rollback may still need. None if there can be none."""
        if self._first_step is None or len(self.passed_over) >= self.guard.max_rollbacks:
            return None
        return max(self._first_step, step - self._skips_in_a_row - self.guard.go_back)

    @property
    def has_diverged(self) -> bool:
        """Whether so many steps in a row have been skipped that the run should go back."""
        return self.guard.max_rollbacks > 0 and self._skips_in_a_row >= self.guard.patience

    def settings(self) -> Settings:
        """The guard's, apart from how often it may go back, which a resume is free to raise."""
        return {f"{_KEY}.{name}": value for name, value in vars(self.guard).items() if name != "max_rollbacks"}

    def capture(self) -> State:
        """The recent values, and what has been decided."""
        stored = {
            "recent": {tag: list(values) for tag, values in self._recent.items()},
            "skips_in_a_row": self._skips_in_a_row,
            "first_step": self._first_step,
            "passed_over": self.passed_over,
        }
        return State(counters={_KEY: stored})

    def restore(self, checkpoint: Bundle, changed: Set[str]) -> None:
        """Go back to `checkpoint`. If any setting has `changed`, no rollback will go back beyond the next step."""
        if _KEY not in checkpoint.keys("run"):
            return
        stored: dict[str, Any] = checkpoint.load("run", _KEY)
        self._recent = {tag: collections.deque(each, self.guard.window) for tag, each in stored["recent"].items()}
        self._skips_in_a_row = 0 if changed else stored["skips_in_a_row"]
        self._first_step = None if changed else stored["first_step"]
        # In a rollback, this process knows of more than the checkpoint does.
        self.passed_over = max(self.passed_over, stored["passed_over"], key=len)
