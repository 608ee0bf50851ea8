"""When to save."""

import time

from resumable.lifecycle.settings import seconds


class Cadence:
    """Every so many steps, or every so long: "90s", "15min", "2h". None saves only best and last states."""

    def __init__(self, every: int | str | None) -> None:
        self._steps, self._seconds, self._last = 0, 0.0, time.monotonic()
        if str(every).isdecimal() and int(str(every)):
            self._steps = int(str(every))
        elif every is not None:
            self._seconds = seconds("save_every is a number of steps, or", every)

    def is_due(self, step: int) -> bool:
        if self._steps:
            return step % self._steps == 0
        return bool(self._seconds) and time.monotonic() - self._last >= self._seconds

    def saved(self) -> None:
        self._last = time.monotonic()
