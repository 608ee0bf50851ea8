"""Learning-rate schedules, parameter groups and ScaledAdam."""

from resumable.optim.groups import groups
from resumable.optim.scaled_adam import ScaledAdam
from resumable.optim.schedules import CosineWarmup, Eden, LinearWarmup, NoamHoldAnnealing, WarmupLR

__all__ = ["CosineWarmup", "Eden", "LinearWarmup", "NoamHoldAnnealing", "ScaledAdam", "WarmupLR", "groups"]
