"""Finding the models, optimizers, schedulers and loaders among a script's objects."""

import itertools
import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from resumable.errors import ResumableError
from resumable.lifecycle.state.models import RESERVED_NAMES
from resumable.lifecycle.state.optimizer_state import parameters_of, wrapped_optimizers
from resumable.lifecycle.state.schedule_state import takes_counts
from resumable.objects.kinds import Kind, is_optimizer, kind_of
from resumable.objects.ownership import package_of
from resumable.objects.walk import Node, Scope, walk

_PREPARED = ("_models", "_optimizers", "_schedulers", "_dataloaders")  # The lists that an Accelerator has.
# By class name, what keeps its state in a form that only its own library can read, and what to use in its place.
_REFUSED = {
    "DeepSpeedEngine": 'rs.Run(engine="deepspeed")',
    "FullyShardedDataParallel": 'fully_shard, or rs.Run(engine="fsdp")',
}


@dataclass
class Discovered:
    """What `discover` has found. Models and optimizers go by names that a checkpoint can have as keys.

    Args:
        models: Without the wrappers of DDP and torch.compile. Those that are trained come first.
        optimizers: Without Accelerate's wrappers.
        schedulers: By the name of its optimizer, one scheduler for each that has any.
        loaders: The `DataLoader`s, by path.
        ddp_wrappers: Each `DistributedDataParallel`, by path.
        scalers: Each `GradScaler`, by path.
        accelerators: Each `Accelerator`, by path.
        wrappers: Everything that has been taken off a model, an optimizer or a scheduler, by path.
    """

    models: dict[str, nn.Module] = field(default_factory=dict)
    optimizers: dict[str, Any] = field(default_factory=dict)
    schedulers: dict[str, Any] = field(default_factory=dict)
    loaders: dict[str, Any] = field(default_factory=dict)
    ddp_wrappers: dict[str, DistributedDataParallel] = field(default_factory=dict)
    scalers: dict[str, Any] = field(default_factory=dict)
    accelerators: dict[str, Any] = field(default_factory=dict)
    wrappers: dict[str, Any] = field(default_factory=dict)


def discover(roots: Iterable[tuple[str, Any]], scope: Scope, taken: Container[str]) -> Discovered:
    """Look through some objects.

    Args:
        roots: The objects, each after its name.
        scope: Where not to look.
        taken: The names that other models and optimizers have.

    Raises:
        ResumableError: One of them is of a kind that cannot be saved.
    """
    found = Discovered()
    nodes = _all_nodes(roots, scope, found)
    for path, wrapper in found.ddp_wrappers.items():
        if wrapper._join_config.enable:
            raise ResumableError(
                f"{path} is inside a Join, whose ranks would wait for each other when the run asks whether to save. "
                "Give every rank equally many batches, as DistributedSampler does, and remove the Join.",
                kind="cannot_protect",
            )
    names: set[str] = set()

    def name_for(node: Node, kind: str) -> str:
        name = re.sub(r"\W+", "_", node.path.removeprefix("self.")).strip("_") or kind
        if name in (*RESERVED_NAMES, "gradients") and name != kind:
            name = f"{name}_{kind}"
        candidates = itertools.chain([name], (f"{name}{number}" for number in itertools.count(2)))
        names.add(free := next(each for each in candidates if each not in names and each not in taken))
        return free

    optimizers = [node for node in nodes if node.kind is Kind.OBJECT and _is_real_optimizer(node.value)]
    inner = {id(level) for node in optimizers for level in wrapped_optimizers(node.value)[1:]}
    found.optimizers = {name_for(node, "optimizer"): node.value for node in optimizers if id(node.value) not in inner}

    trained = {id(parameter) for optimizer in found.optimizers.values() for parameter in parameters_of(optimizer)}
    models = _outermost_models(nodes)
    models.sort(key=lambda node: trained.isdisjoint(map(id, node.value.parameters())))
    found.models = {name_for(node, "model"): node.value for node in models}

    schedulers = [node.value for node in nodes if node.kind is Kind.OBJECT and _is_scheduler(node.value)]
    chained = {id(each) for scheduler in schedulers for each in getattr(scheduler, "_schedulers", ())}
    for name, optimizer in found.optimizers.items():
        for scheduler in schedulers:
            if id(scheduler) not in chained and _unwrapped(scheduler.optimizer) is optimizer:
                found.schedulers.setdefault(name, scheduler)
    return found


def device_among(values: Iterable[Any]) -> torch.device:
    """Where the models among some `values` compute. With none, that is wherever torch would."""
    nodes = walk((("", value) for value in values), Scope(follows_code=False))
    parameters = (each for node in nodes if isinstance(node.value, nn.Module) for each in node.value.parameters(False))
    devices = {parameter.device for parameter in parameters if not parameter.is_meta}
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if devices or accelerator is None:
        return min(devices, key=lambda device: (device.type == "cpu", str(device)), default=torch.device("cpu"))
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def _all_nodes(roots: Iterable[tuple[str, Any]], scope: Scope, found: Discovered) -> list[Node]:
    """All that can be reached, also behind wrappers. What needs no further sorting goes into `found`."""
    seen: set[int] = set()
    nodes: list[Node] = []
    pending = list(roots)
    while pending:
        hidden: dict[str, Any] = {}
        for node in walk([(path, _note_wrappers(path, value, found)) for path, value in pending], scope, seen):
            value = node.value
            cls = type(value)
            if instead := next((_REFUSED[each.__name__] for each in cls.__mro__ if each.__name__ in _REFUSED), None):
                raise ResumableError(
                    f"{node.path} is a {cls.__name__}, whose state rs.protect cannot save. Use {instead}.",
                    kind="cannot_protect",
                )
            if (inner := _note_wrappers(node.path, value, found)) is not value:
                hidden[node.path] = inner
                continue
            nodes.append(node)
            if isinstance(value, DataLoader):
                found.loaders[node.path] = value
            elif isinstance(value, torch.amp.GradScaler):
                found.scalers[node.path] = value
            elif cls.__name__ == "Accelerator" and package_of(cls) == "accelerate":
                found.accelerators[node.path] = value
                hidden |= _held_by_accelerator(node.path, value)
        pending = list(hidden.items())
    return nodes


def _held_by_accelerator(path: str, accelerator: Any) -> Mapping[str, Any]:
    prepared = [each for kind in _PREPARED for each in getattr(accelerator, kind)]
    return {f"{path}.scaler": accelerator.scaler} | {f"{path}.{n}": each for n, each in enumerate(prepared)}


def _note_wrappers(path: str, value: Any, found: Discovered) -> Any:
    while (inner := _inside(value)) is not value:
        if not any(value is each for each in found.wrappers.values()):
            found.wrappers[f"{path} {type(value).__name__}"] = value
            if isinstance(value, DistributedDataParallel):
                found.ddp_wrappers[path] = value
        value = inner
    return value


def _unwrapped(value: Any) -> Any:
    return _note_wrappers("", value, Discovered())


def _inside(value: Any) -> Any:
    """What a wrapper holds. Any other `value` is returned as it is."""
    cls = type(value)
    if issubclass(cls, DistributedDataParallel | nn.DataParallel):
        return value.module
    if issubclass(cls, nn.Module):
        return value._modules.get("_orig_mod", value)
    if package_of(cls) == "accelerate" and cls.__name__.endswith(("Optimizer", "OptimizerWrapper", "Scheduler")):
        return vars(value).get("scheduler") or vars(value).get("optimizer") or value
    return value


def _outermost_models(nodes: list[Node]) -> list[Node]:
    modules = [node for node in nodes if isinstance(node.value, nn.Module)]
    children = {id(child) for node in modules for child in map(_unwrapped, node.value.children())}
    return [node for node in modules if id(node.value) not in children and any(True for _ in node.value.parameters())]


def _is_real_optimizer(value: Any) -> bool:
    return is_optimizer(value) and not isinstance(value, nn.Module)


def _is_scheduler(value: Any) -> bool:
    is_timms = kind_of(value) is Kind.OBJECT and takes_counts(type(value)) and "optimizer" in vars(value)
    return is_timms or (isinstance(value, LRScheduler) and hasattr(value, "optimizer"))
