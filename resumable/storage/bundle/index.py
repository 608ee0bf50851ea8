"""The names of a run's bundles."""

from typing import NamedTuple


class CheckpointId(NamedTuple):
    """A bundle's name. A start saves a step once at most, so nothing is ever written over. Sorts oldest first."""

    start: int
    step: int
    # Left by a `break`: the weights can be read, but a run cannot go on from them.
    weights_only: bool = False

    @property
    def name(self) -> str:
        return f"step-{self.step:08d}-start-{self.start}" + "-weights" * self.weights_only
