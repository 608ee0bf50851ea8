"""PyTorch training that you can kill at any moment: the resumed run ends on the same bits."""

from typing import TYPE_CHECKING, Any

from resumable import bundle, collector
from resumable.comparison import diff
from resumable.errors import (
    DamagedBundle,
    Diverged,
    Fenced,
    NewerFormat,
    ResumableError,
    SampleError,
    SettingsChanged,
    UnstorableState,
)
from resumable.forks import fork
from resumable.progress import Progress
from resumable.scoring import EarlyStop
from resumable.view import RunView, read

if TYPE_CHECKING:
    from resumable import optim, samplers
    from resumable.arguments import argument_parser
    from resumable.engines import DDP, FSDP, DeepSpeed, Elastic, LossScale
    from resumable.loader import Loader
    from resumable.model import Model, Weights
    from resumable.output import Mean, Output, Sum
    from resumable.replaying import replay
    from resumable.run import Run
    from resumable.shards import Shards
    from resumable.step import Step
    from resumable.trackers import Tracker, WandB
    from resumable.validation import Validation

__all__ = [
    "DDP",
    "FSDP",
    "DamagedBundle",
    "DeepSpeed",
    "Diverged",
    "EarlyStop",
    "Elastic",
    "Fenced",
    "Loader",
    "LossScale",
    "Mean",
    "Model",
    "NewerFormat",
    "Output",
    "Progress",
    "ResumableError",
    "Run",
    "RunView",
    "SampleError",
    "SettingsChanged",
    "Shards",
    "Step",
    "Sum",
    "Tracker",
    "UnstorableState",
    "Validation",
    "WandB",
    "Weights",
    "argument_parser",
    "bundle",
    "diff",
    "fork",
    "optim",
    "read",
    "replay",
    "samplers",
]

# These need torch, which takes seconds to import. Reading a run's status should not wait for it.
_ON_USE = {
    "Loader": "loader",
    **dict.fromkeys(["DDP", "DeepSpeed", "Elastic", "FSDP", "LossScale"], "engines"),
    "Mean": "output",
    "Output": "output",
    "Run": "run",
    "Step": "step",
    "Sum": "output",
    "Validation": "validation",
    **dict.fromkeys(["Model", "Weights"], "model"),
    **dict.fromkeys(["Tracker", "WandB"], "trackers"),
    "Shards": "shards",
    "argument_parser": "arguments",
    "optim": "optim",
    "replay": "replaying",
    "samplers": "samplers",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _ON_USE:
            raise AttributeError(f"module 'resumable' has no attribute {name!r}")
        module = collector.import_lastingly(f"resumable.{_ON_USE[name]}")
        globals()[name] = module if name in ("optim", "samplers") else getattr(module, name)
        return globals()[name]
