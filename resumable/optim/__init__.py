"""Learning-rate schedules."""

from resumable.optim.schedules import WarmupLR

__all__ = ["WarmupLR"]
