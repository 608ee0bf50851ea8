from . import bundle, optim, samplers, testing
from .data.loader import Loader
from .data.packing.packed import pack
from .data.packing.rows import collate_rows
from .data.shards.corpus import Shards
from .data.shards.mixture import ShardMixture
from .engines.options import DDP, FSDP, DeepSpeed, Elastic
from .engines.precision import LossScale
from .errors import (
    DamagedBundle,
    Diverged,
    Fenced,
    NewerFormat,
    ResumableError,
    SampleError,
    SettingsChanged,
    UnstorableState,
)
from .history.fork import fork
from .history.progress import Progress
from .history.run_view import RunView, read
from .history.trackers.base import Tracker
from .history.trackers.wandb import WandB
from .integrations.loops.run import ProtectedRun
from .integrations.protection import protect
from .lifecycle.best_score import EarlyStop
from .tools.arguments import argument_parser
from .tools.diff import diff
from .tools.replay import replay
from .tools.reproduce.command import reproduce
from .training.loss_output import Mean, Output, Sum
from .training.model_setup import Model, Weights
from .training.run import Run
from .training.spike_guard import SpikeGuard
from .training.step import Step
from .training.validation import Validation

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
    "ProtectedRun",
    "ResumableError",
    "Run",
    "RunView",
    "SampleError",
    "SettingsChanged",
    "ShardMixture",
    "Shards",
    "SpikeGuard",
    "Step",
    "Sum",
    "Tracker",
    "UnstorableState",
    "Validation",
    "WandB",
    "Weights",
    "argument_parser",
    "bundle",
    "collate_rows",
    "diff",
    "fork",
    "optim",
    "pack",
    "protect",
    "read",
    "replay",
    "reproduce",
    "samplers",
    "testing",
]
