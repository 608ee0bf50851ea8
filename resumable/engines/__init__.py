"""Engines compute gradients and hold the weights. Nothing outside this package knows which one is in use."""

from resumable.cluster.world import World
from resumable.engines.base import Engine
from resumable.engines.ddp import DDP
from resumable.engines.precision import LossScale, Precision
from resumable.errors import ResumableError

__all__ = ["Engine", "LossScale", "Precision", "make_engine"]

_ENGINES = {"ddp": DDP}


def make_engine(name: str, world: World, precision: Precision) -> Engine:
    if name not in _ENGINES:
        raise ResumableError(f"There is no engine {name!r}. Choose from: {', '.join(_ENGINES)}.")
    return _ENGINES[name](world, precision)
