"""Giving every rank a copy of the state that only another rank has, so that any one of them can save for all.

Mostly there is little such state, and it never changes. If it does, it is sent again after each step, for as long as
that takes no more than its share of the time.
"""

import math
import time

from resumable.distributed.process_group import World
from resumable.errors import StateGone
from resumable.lifecycle.run_state import RunState

_SHARE_OF_TIME = 0.01
_SECONDS_IN_RESERVE = 0.5  # For state that changes only now and then.
_LARGEST_TOTAL = 256 << 20  # In bytes, over all ranks.


class Mirror:
    """Each rank's own state, as it was at the last mark.

    Args:
        state: The run's.
        world: The ranks.

    Attributes:
        parts: By rank, what `RunState.pack_own` has given. None while they are out of date.
    """

    def __init__(self, state: RunState, world: World) -> None:
        self.parts: list[bytes] | None = None
        self._state = state
        self._world = world
        self._is_due = True  # The same on every rank, as is the next.
        self._resting_until = 0  # A step.
        self._reserve = _SECONDS_IN_RESERVE
        self._last_refresh: tuple[float, int] | None = None  # When, and after which step.

    def wants_refresh(self) -> bool:
        """When the ranks meet, whether this one should tell the others that their copy of its state is out of date."""
        return not self._is_due and (self.parts is None or self._state.has_own_changes())

    def note_change(self) -> None:
        """Note that some rank has said so. Every rank calls it."""
        self._is_due = True
        self.parts = None

    def before_mark(self) -> None:
        """Look for a change since the ranks last met. If this rank has one, the others probably do too."""
        if self.parts is not None and self._state.has_own_changes():
            self.parts = None

    def refresh(self, step: int) -> None:
        """After the mark that follows a `step`, exchange the parts if that is due. Every rank calls it."""
        if not self._is_due or step < self._resting_until:
            return
        began = time.monotonic()
        try:
            own: bytes | None = self._state.pack_own(largest=_LARGEST_TOTAL // self._world.size)
        except StateGone:
            own = None
        everyones = self._world.gather_small(own)
        parts = [part for part in everyones if part is not None]
        is_complete = len(parts) == len(everyones)
        self.parts = parts if is_complete else None
        steps_of_rest = self._steps_of_rest(time.monotonic() - began, step, is_complete)
        self._resting_until = step + int(self._world.share(steps_of_rest)[0])
        self._is_due = not is_complete

    def _steps_of_rest(self, seconds_spent: float, step: int, is_complete: bool) -> int:
        """Once the reserve is used up, how many steps it takes to earn it again."""
        now = time.monotonic()
        then, earlier_step = self._last_refresh or (now, step)
        self._last_refresh = now, step
        self._reserve = min(_SECONDS_IN_RESERVE, self._reserve + _SHARE_OF_TIME * (now - then)) - seconds_spent
        if (self._reserve > 0 and is_complete) or step == earlier_step:
            return 0
        seconds_per_step = (now - then) / (step - earlier_step)
        return math.ceil((_SECONDS_IN_RESERVE - min(self._reserve, 0)) / _SHARE_OF_TIME / seconds_per_step)
