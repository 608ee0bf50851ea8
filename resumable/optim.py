"""Learning-rate schedules, parameter groups and ScaledAdam."""

from resumable.training.optim.groups import groups
from resumable.training.optim.scaled_adam import ScaledAdam
from resumable.training.optim.schedules import CosineWarmup, Eden, LinearWarmup, NoamHoldAnnealing, WarmupLR

__all__ = ["CosineWarmup", "Eden", "LinearWarmup", "NoamHoldAnnealing", "ScaledAdam", "WarmupLR", "groups"]
