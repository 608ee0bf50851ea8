"""When a run saves, and how many checkpoints it keeps."""

import time
from collections.abc import Callable

from resumable.errors import ResumableError
from resumable.lifecycle.find_checkpoint import Origin
from resumable.lifecycle.options import SaveOptions
from resumable.lifecycle.settings import seconds
from resumable.storage.bundle.retention import Retention

_USUAL_RETENTION = Retention(last=2, best=1)
# With "auto", saves take this share of the time, as far as the seconds between them stay within these limits.
_SHARE_OF_TIME = 0.01
_SHORTEST_INTERVAL = 30.0
_LONGEST_INTERVAL = 600.0


class SavePolicy:
    """Decides when to save. A run saves:

    - at once, when it ends or has a score that is among the best, as such a save cannot be made up later;
    - every so many steps or so much time, and when it is asked to. Such a save waits while the store is silent.

    Args:
        save_every: A number of steps, or a time such as "90s", "15min" or "2h". "auto" follows what a save costs,
            and None means never.
    """

    def __init__(self, save_every: int | str | None) -> None:
        self._every_steps = 0
        self._every_seconds = 0.0
        self._follows_cost = save_every == "auto"
        if self._follows_cost:
            self._every_seconds = _SHORTEST_INTERVAL
        elif str(save_every).isdecimal() and int(str(save_every)):
            self._every_steps = int(str(save_every))
        elif save_every is not None:
            try:
                self._every_seconds = seconds("save_every", save_every)
            except ResumableError:
                raise ResumableError(
                    'save_every must be a number of steps, a time such as "90s", "15min" or "2h", "auto" or None, '
                    f"but got {save_every!r}.",
                    kind="bad_time",
                ) from None
        self._last_save = time.monotonic()
        self._is_due = False

    def is_time(self) -> bool:
        """Whether the time between two saves has passed. Only rank 0's clock counts, and it tells the others."""
        return self._every_seconds > 0 and time.monotonic() - self._last_save >= self._every_seconds

    @property
    def is_due(self) -> bool:
        """Whether a save has been asked for, or its steps have passed."""
        return self._is_due

    def note_step(self, step: int) -> None:
        """Count the finished `step`."""
        if self._every_steps and step % self._every_steps == 0:
            self._is_due = True

    def note_request(self) -> None:
        """Note that some rank has asked for a save."""
        self._is_due = True

    def note_save(self) -> None:
        """Note that a save has begun."""
        self._last_save = time.monotonic()
        self._is_due = False

    def note_cost(self, seconds: float) -> None:
        """Note that the last save has taken so many `seconds`, with those of its writing in the background."""
        if self._follows_cost:
            self._every_seconds = min(max(seconds / _SHARE_OF_TIME, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)

    def should_save(self, is_ending: bool, is_among_best: bool, wait_for_last_save: Callable[[], bool]) -> bool:
        """Decide whether to save now. Every rank calls it, and gets the same answer.

        Args:
            is_ending: Whether the run is about to finish, fail or be preempted.
            is_among_best: Whether the present score would be one of the `keep_best`.
            wait_for_last_save: Waits for the save before, and returns False if that is stuck on a silent store.
        """
        return is_ending or is_among_best or (self._is_due and wait_for_last_save())


def choose_retention(saving: SaveOptions, origin: Origin) -> Retention:
    """Keep what `saving` names, and otherwise what the run in `origin` has kept so far.

    Falling back to the defaults at a resume would delete checkpoints that the user has asked for.
    """
    if recorded := origin.latest_start.get("retention") or origin.past.get("retention"):
        earlier = Retention(recorded["last"], recorded["best"])
    else:
        earlier = Retention.sparing(origin.past.get("kept", []), _USUAL_RETENTION)
    return Retention(
        last=earlier.last if saving.keep_last is None else saving.keep_last,
        best=earlier.best if saving.keep_best is None else saving.keep_best,
    )
