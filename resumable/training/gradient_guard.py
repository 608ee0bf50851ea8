"""Refusing a script's own writes to the gradients between its backward and its update."""

from resumable.engines import Decoy, Engine
from resumable.errors import ResumableError

# A leftover line is there in every step, so the checks that cost time are made only in a run's first steps.
_STEPS_CHECKED_CLOSELY = 3


class GradientGuard:
    """Watches the gradients of one step while the script's code runs.

    Args:
        engine: Holds the gradients.
        step: The step's number. It is not counted from the start, as a resume must run the same code in each step.
    """

    def __init__(self, engine: Engine, step: int) -> None:
        self._engine = engine
        self._compares_values = step <= _STEPS_CHECKED_CLOSELY
        self._uses_decoy = step == 1 and not engine.shows_gradients
        self._stamp: object = None
        self._decoy: Decoy | None = None

    def watch(self) -> None:
        """Begin to watch, after a backward pass."""
        if self._uses_decoy:
            self._decoy = self._engine.decoy()
        else:
            self._stamp = self._engine.gradient_stamp(self._compares_values)

    @property
    def is_watching(self) -> bool:
        """Whether `watch` has been called since the last `release` or `check`."""
        return self._decoy is not None or self._stamp is not None

    def release(self) -> bool:
        """Stop watching, and return whether the gradients were written to."""
        was_written = False
        if self._decoy:
            was_written = self._decoy.remove()
        elif self._stamp is not None:
            was_written = self._stamp != self._engine.gradient_stamp(self._compares_values)
        self._decoy = None
        self._stamp = None
        return was_written

    def check(self) -> None:
        """Stop watching, and raise if the gradients were written to."""
        if self.release():
            raise ResumableError(
                "The gradients were changed after step.backward(), when they are still one rank's scaled sums. "
                "Clip with step.update(clip_norm=...), give every loss to step.backward(), and remove zero_grad().",
                kind="gradients_changed",
            )
