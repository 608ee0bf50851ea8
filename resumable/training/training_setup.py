"""All that a run trains with: its engine, models, optimizers, schedulers and tracked objects."""

import gc
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from resumable.data.validation_batches import ValidationStreams
from resumable.devices.traits import has_streams
from resumable.distributed.seeding import Seeds
from resumable.engines import Engine
from resumable.errors import ResumableError
from resumable.lifecycle.lifecycle import Lifecycle
from resumable.lifecycle.state.found.provider import FoundState
from resumable.lifecycle.state.models import RESERVED_NAMES
from resumable.lifecycle.state.moving_average import MovingAverage
from resumable.lifecycle.state.output_file import is_output_file
from resumable.lifecycle.state.output_files import OutputFiles
from resumable.lifecycle.state.schedule import Pace, Schedule
from resumable.lifecycle.state.schedules import Schedules
from resumable.lifecycle.state.structure import Structures
from resumable.lifecycle.state.tracked import TrackedObjects
from resumable.objects.kinds import is_optimizer
from resumable.training.loss_rules import LossRules
from resumable.training.model_setup import Model
from resumable.training.provenance import Provenance

MakeOptimizer = Callable[[Any], Optimizer | Sequence[Optimizer]]
MakeScheduler = Callable[..., Any]  # From an optimizer, and `total_steps` if it asks for them.
AnyModel = nn.Module | Callable[[], nn.Module] | Model


def default_optimizer(model: nn.Module) -> Optimizer:
    """AdamW with torch's defaults, for all the parameters of `model`."""
    return AdamW(model.parameters())


class TrainingSetup:
    """What `run.prepare` and `run.track` have been given. It registers all of that with the life cycle.

    Args:
        lifecycle: Saves and restores it.
        engine: Holds the models, and computes their gradients.
        leave_out: Patterns of the paths in which the run does not look for state.
    """

    def __init__(self, lifecycle: Lifecycle, engine: Engine, leave_out: Sequence[str]) -> None:
        self.lifecycle = lifecycle
        self.engine = engine
        self.world = lifecycle.world
        self.schedules = Schedules()
        self.tracked = TrackedObjects(self.world)
        self.notes: list[str] = []
        self._modules: dict[str, nn.Module] = {}
        self.loss_rules = LossRules(self._modules)
        self._provenance = Provenance(engine.models, self.loss_rules)
        self.validation_streams = ValidationStreams(self.world)
        self.found = FoundState(lifecycle, engine.models, self.schedules, leave_out)
        self.structures = Structures(engine.models, self.found.forward.baseline.code)
        lifecycle.register("provenance", self._provenance)
        lifecycle.register("structures", self.structures)
        lifecycle.register("models", engine.models)
        lifecycle.register("schedules", self.schedules)
        lifecycle.register("engine", engine)
        lifecycle.register("tracked", self.tracked)
        lifecycle.register("found", self.found)
        self._outputs = OutputFiles(lifecycle.launch.path, self.world, lifecycle.launch.guide)
        lifecycle.register("outputs", self._outputs)

    @property
    def seeds(self) -> Seeds:
        """The run's seeds."""
        return self.lifecycle.launch.settings.seeds

    def prepare(
        self,
        model: AnyModel,
        optimizer: MakeOptimizer | None,
        scheduler: MakeScheduler | None,
        pace: Pace,
        name: str | None,
    ) -> tuple[nn.Module, Any]:
        """Ready a model, and build its optimizers and their schedulers. `Run.prepare` documents the arguments."""
        name = self._checked_name(name)
        _require_function("optimizer", optimizer, example="model: AdamW(model.parameters())")
        _require_function("scheduler", scheduler, example="optimizer: StepLR(optimizer, 10)")
        if not self._modules:
            self._free_earlier_runs()
            optimizer = self._or_from_engine("optimizer", optimizer, self.engine.make_optimizer)
            scheduler = self._or_from_engine("scheduler", scheduler, self.engine.make_scheduler)

        setup = model if isinstance(model, Model) else Model(model)
        is_first_start = self.lifecycle.checkpoint is None
        built = setup.build(is_first_start)
        self._modules[name] = built.module
        self.notes += built.notes
        self._provenance.add(name, setup, built, is_first_start)

        builder = _OptimizerBuilder(optimizer, f"{name}.optimizer" if self.schedules else "optimizer")
        optimizers = self.engine.prepare(name, built.module, builder.build, self.seeds.init, built.given)
        state = self.engine.models.states[name]
        state.left_out = built.left_out
        if setup.average:
            self.engine.models.averages[name] = MovingAverage(state, setup.average)
        if optimizers and not built.module.training:
            built.module.train()  # Pretrained models often come in evaluation mode.
        for full_name, each in optimizers.items():
            tag = f"train/{full_name.removesuffix('.optimizer')}" if self.schedules else "train"
            self.schedules.add(Schedule(full_name, tag, each, scheduler, pace))
        self.structures.add(name)
        self.found.add_model(name, list(optimizers))
        return built.module, builder.as_returned

    def track(self, name: str, value: Any, per_rank: bool | None) -> None:
        """Put an object in the checkpoints. `Run.track` documents the arguments."""
        for schedule in self.schedules:
            # A scheduler is saved with its optimizer, and stays the user's to step.
            if isinstance(value, LRScheduler) and value.optimizer is schedule.optimizer and not schedule.scheduler:
                schedule.scheduler = value
                schedule.pace = "user"
                return
        if is_output_file(value):
            self._outputs.add(value, place=0, is_in_checkpoint=self.lifecycle.checkpoint is not None)
            return
        tracked = self.tracked.add(name, value, per_rank)
        self.found.add_tracked(tracked)
        # At once, so that data can be encoded with a saved vocabulary, and again when the steps begin.
        if (checkpoint := self.lifecycle.checkpoint) and not isinstance(value, nn.Module):
            tracked.restore(checkpoint, self.world)
            self.found.restore_tracked(tracked, checkpoint)

    def hash_of_tracked(self, is_thorough: bool) -> str:
        """A hash of the tracked objects. Only if it `is_thorough` does it look behind any state dict but a metric's."""
        return self.tracked.digest() + self.found.hash_of_tracked(is_thorough)

    def _free_earlier_runs(self) -> None:
        """A finished run's model is held by reference cycles. Python collects those by the host's memory alone."""
        device = self.world.device
        if has_streams(device) and torch.accelerator.memory_allocated(device):
            gc.collect()

    def _checked_name(self, name: str | None) -> str:
        if not name:
            name = f"model{len(self._modules) + 1}" if self._modules else "model"
        if name in self._modules or name in RESERVED_NAMES or not name.isidentifier():
            taken = ", ".join(sorted({*self._modules, *RESERVED_NAMES}))
            raise ResumableError(
                f"A model cannot be named {name!r}. Give name= an identifier that is not one of: {taken}.",
                kind="bad_model_name",
            )
        return name

    def _or_from_engine(self, what: str, from_script: Any, from_engine: Any) -> Any:
        """The function that builds the optimizer or the scheduler, which an engine's own config may name."""
        is_in_script = from_script not in (None, default_optimizer)
        if from_engine and is_in_script:
            raise ResumableError(
                f"Both the script and the engine's config name the {what}. Leave it out of one.", kind="named_twice"
            )
        if what in self.engine.configured and not (from_engine or is_in_script):
            raise ResumableError(
                f'The engine\'s config leaves the {what} to the script ("auto"). Pass {what}=.', kind="left_to_script"
            )
        return from_engine or from_script


class _OptimizerBuilder:
    """Calls the user's function when the engine is ready for it, and keeps what that returned for the user."""

    def __init__(self, function: MakeOptimizer | None, name: str) -> None:
        self.as_returned: Any = None
        self._function = function
        self._name = name

    def build(self, model: nn.Module) -> dict[str, Optimizer]:
        if self._function is None:
            return {}
        self.as_returned = self._function(model)
        optimizers = self.as_returned if isinstance(self.as_returned, list | tuple) else [self.as_returned]
        if not all(is_optimizer(each) for each in optimizers):
            raise ResumableError(
                f"The optimizer function must return one or more torch optimizers, but returned {self.as_returned!r}.",
                kind="bad_optimizer",
            )
        return {self._name if n == 1 else f"{self._name}{n}": each for n, each in enumerate(optimizers, 1)}


def _require_function(what: str, function: Any, example: str) -> None:
    if function is not None and not callable(function):
        raise ResumableError(
            f"{what}= must be a function that builds the {what}, but got a {type(function).__name__}. "
            f"Write, for example, {what}=lambda {example}.",
            kind="needs_factory",
        )
