"""Engines compute gradients and hold the weights. Nothing outside this package knows which one is in use.

To add an engine (`ddp.py` is the shortest one to read):

1. Subclass `base.Engine`, set `name`, and write `backward`, `_reduce` and `clear`. Override `_place` unless each
rank holds a whole copy of the model. If each rank holds a range of each parameter, subclass `sharded.ShardedEngine`
instead, and write `_fragments_device`, `_shard`, `_backward`, `_reduce` and `_norms_of_all_shards`.
2. Give it a constructor that takes `(world, precision, options)`.
3. Add its options class to `options.py`, to `EngineOptions` there, and to `resumable/__init__.pyi`.
4. Register it in `_ENGINES` below, and name it in the docstring of `Run`.

An engine that differs little from another can subclass that one, and its options class too.
"""

import importlib

from resumable.distributed.process_group import World
from resumable.engines.base import Engine
from resumable.engines.decoy import Decoy
from resumable.engines.options import DDP, FSDP, DeepSpeed, Elastic, EngineOptions
from resumable.engines.precision import LossScale, Precision
from resumable.engines.requests import Batching, OtherClip, Update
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

# By name: the options class, the module and the engine class. A module is imported only when its engine is chosen.
_ENGINES: dict[str, tuple[type[EngineOptions], str, str]] = {
    "ddp": (DDP, "resumable.engines.ddp", "DDPEngine"),
    "elastic": (Elastic, "resumable.engines.elastic", "ElasticEngine"),
    "fsdp": (FSDP, "resumable.engines.fsdp", "FSDPEngine"),
    "deepspeed": (DeepSpeed, "resumable.engines.deepspeed.engine", "DeepSpeedEngine"),
}


def make_engine(choice: str | EngineOptions, world: World, precision: Precision) -> Engine:
    """Build the engine that `Run(engine=...)` asks for.

    Args:
        choice: An engine's name, or its options.
        world: The ranks of this run.
        precision: The run's mixed precision.
    """
    # One engine's options may be a subclass of another's, so an engine with the very class comes first.
    for name in sorted(_ENGINES, key=lambda name: _ENGINES[name][0] is not type(choice)):
        options_class, module, class_name = _ENGINES[name]
        if choice == name or isinstance(choice, options_class):
            engine_class = getattr(importlib.import_module(module), class_name)
            options = options_class() if choice == name else choice
            return engine_class(world, precision, options)
    raise ResumableError(f"There is no engine {choice!r}. Choose from: {', '.join(_ENGINES)}.", kind="unknown_engine")
