"""Engines compute gradients and hold the weights. Nothing outside this package knows which one is in use."""

import importlib

from resumable.distributed.process_group import World
from resumable.engines.base import Batching, Engine, OtherClip, Update
from resumable.engines.decoy import Decoy
from resumable.engines.options import DDP, FSDP, DeepSpeed, Elastic, EngineOptions
from resumable.engines.precision import LossScale, Precision
from resumable.errors import ResumableError

__all__ = [
    "DDP",
    "FSDP",
    "Batching",
    "Decoy",
    "DeepSpeed",
    "Elastic",
    "Engine",
    "EngineOptions",
    "LossScale",
    "OtherClip",
    "Precision",
    "Update",
    "make_engine",
]

_OPTIONS: dict[str, type[EngineOptions]] = {"ddp": DDP, "elastic": Elastic, "fsdp": FSDP, "deepspeed": DeepSpeed}


def make_engine(choice: str | EngineOptions, world: World, precision: Precision) -> Engine:
    for name, kind in _OPTIONS.items():
        if choice == name or isinstance(choice, kind):
            engine = getattr(importlib.import_module(f"resumable.engines.{name}"), f"{kind.__name__}Engine")
            return engine(world, precision, kind() if choice == name else choice)
    raise ResumableError(f"There is no engine {choice!r}. Choose from: {', '.join(_OPTIONS)}.", kind="unknown_engine")
