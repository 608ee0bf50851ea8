"""What FSDP and DeepSpeed share: each rank holds a range of each parameter.

The user's optimizer steps those ranges as plain tensors, one for each parameter. Its state therefore has the same names
as on any engine, and a parameter that no sample has used is left alone.
"""

import contextlib
import copy
import functools
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from resumable.devices.numbers import Condition, Number, or_one
from resumable.devices.traits import is_device_error
from resumable.distributed.process_group import World
from resumable.engines.base import Engine, require_gradient
from resumable.engines.meta_device import InitialValues
from resumable.engines.precision import Precision
from resumable.engines.requests import Batching, MakeOptimizers
from resumable.engines.weighting import heaviest_weight, scale_loss, without_nan
from resumable.errors import ResumableError
from resumable.lifecycle.state.lazy_layers import lazy_names
from resumable.lifecycle.state.model_state import ModelState
from resumable.lifecycle.state.optimizer_modes import with_modes
from resumable.lifecycle.state.optimizer_state import parameters_of
from resumable.lifecycle.state.sharded_models import ShardedModels


class ShardedEngine(Engine):
    """The base of engines that shard. A "fragment" is this rank's range of one parameter, as a flat tensor."""

    needs_lockstep = True
    shows_gradients = False
    models_class = ShardedModels

    def __init__(self, world: World, precision: Precision) -> None:
        super().__init__(world, precision)
        world.ensure_group()
        self._multiplier: Number | None = None  # Set during a backward.
        self._is_weightless: Condition = False
        self._keeps_gradients = False  # Whether this backward's gradients need no change.
        self._excluded: set[torch.Tensor] = set()
        self._used: set[torch.Tensor] = set()

    @property
    @abstractmethod
    def _fragments_device(self) -> torch.device:
        """Where the optimizer will step."""

    @abstractmethod
    def _shard(self, state: ModelState, optimizers: Sequence[Optimizer]) -> None:
        """Shard the model, and give `state` its shards."""

    @abstractmethod
    def _backward(self, loss: torch.Tensor) -> None:
        """Run the backward pass of a loss that is already scaled."""

    def _place(
        self, state: ModelState, initial: InitialValues, make_optimizers: MakeOptimizers
    ) -> dict[str, Optimizer]:
        if any(isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse for m in state.model.modules()):
            raise ResumableError(
                f"The {self.name} engine takes no sparse gradients. Build embeddings with sparse=False.",
                kind="sparse_gradients",
            )
        if lazy := lazy_names(state.model):
            raise ResumableError(
                f"{next(iter(lazy))} has no shape yet, so the {self.name} engine cannot share it out. "
                "Call a lazy model once first.",
                kind="lazy_model",
            )
        # Before sharding, so that the user's function sees the parameters' true shapes.
        optimizers = make_optimizers(state.model)
        names = {parameter: name for name, parameter in state.parameters().items()}
        for optimizer in optimizers.values():
            if not names.keys() >= set(parameters_of(optimizer)):
                raise ResumableError(
                    f"With the {self.name} engine, an optimizer trains only the model it is built from. "
                    'Give each model its own optimizer, or use engine="ddp".',
                    kind="foreign_parameter",
                )
            for group in optimizer.param_groups:
                _require_elementwise(optimizer, group, self.name, self._fragments_device)
        for parameter in names:
            parameter.data = parameter.data.contiguous()
        self._shard(state, list(optimizers.values()))
        initial.fill(state.assign)
        self.spread_weights()
        for optimizer in optimizers.values():
            optimizer.state.clear()
            for group in optimizer.param_groups:
                group["params"] = [state.fragments[names[parameter]] for parameter in group["params"]]
        return optimizers

    @contextlib.contextmanager
    def training(self, batching: Batching) -> Iterator[None]:
        """Surround the loop, noting the optimizers' parameter groups, to which none may be added."""
        self._group_counts = self._optimizer_group_counts()
        with super().training(batching):
            yield

    def _optimizer_group_counts(self) -> list[int]:
        return [len(optimizer.param_groups) for optimizer in self.models.optimizers.values()]

    def backward(self, loss: torch.Tensor, weight: Number, optimizers: Sequence[Optimizer], last: bool) -> None:
        """Add weight x gradient. All ranks must call it together. See `Engine.backward`."""
        require_gradient(loss)
        if self._optimizer_group_counts() != self._group_counts:
            raise ResumableError(
                f"A parameter group was added during training, which the {self.name} engine cannot do. "
                'Give the optimizer all its groups from the start, or use engine="ddp".',
                kind="groups_added",
            )
        # fp16 has no room for the weight, which is then applied to the fp32 gradients.
        self._multiplier = 1.0
        if self.precision.is_scaled:
            self._multiplier = or_one(heaviest_weight(weight, self.world, self._equal_shares))
        others = (optimizer for optimizer in self.models.optimizers.values() if optimizer not in optimizers)
        self._excluded = {p for other in others for p in parameters_of(other)}
        self._is_weightless = weight == 0
        self._keeps_gradients = self._is_weightless is False and _is_known_one(self._multiplier)
        try:
            with self.precision.autocast(enabled=False):
                self._backward(scale_loss(loss, self.precision.scale * weight / self._multiplier))
        finally:
            self._multiplier = None

    def _intercept(self, parameter: torch.Tensor, fragment: torch.Tensor) -> None:
        """See the gradients of a working `parameter` before they are summed over the ranks."""
        parameter.register_hook(functools.partial(self._adjust, fragment))

    def _adjust(self, fragment: torch.Tensor, grad: torch.Tensor) -> torch.Tensor | None:
        if self._multiplier is None:
            raise ResumableError(
                "These gradients came from loss.backward(). Call step.backward(loss) instead.", kind="direct_backward"
            )
        if fragment in self._excluded:
            return torch.zeros_like(grad)
        if self._is_weightless is not True:
            self._used.add(fragment)
        if self._keeps_gradients:
            return None
        grad = without_nan(grad, self._is_weightless, self._equal_shares)
        return grad if _is_known_one(self._multiplier) else grad * self._multiplier

    @property
    def _unit(self) -> float:
        """What turns the engine's gradients, which are scaled and are means over the ranks, into weighted sums."""
        return self.world.size / self.precision.scale

    def clear(self, optimizer: Optimizer) -> None:
        """Forget this optimizer's gradient, and which of its parameters were used."""
        for fragment in parameters_of(optimizer):
            fragment.grad = None
            self._used.discard(fragment)


def _is_known_one(number: Number) -> bool:
    return not isinstance(number, torch.Tensor) and number == 1


def _require_elementwise(optimizer: Optimizer, group: dict[str, Any], engine: str, device: torch.device) -> None:
    """Try it: an optimizer that looks at whole matrices would go wrong on ranges, without any error."""

    def after_two_steps(cut: bool) -> torch.Tensor:
        values = torch.linspace(-1, 2, 24, device=device).square()
        parts = values.split([7, 17]) if cut else [values.view(4, 6)]
        parameters = [nn.Parameter(part.clone()) for part in parts]
        trial = copy.copy(optimizer)
        vars(trial).update({key: item for key, item in vars(optimizer).items() if key != "step"})
        trial.state = defaultdict(dict)
        trial_group = {**group, "params": parameters, "lr": 0.01}
        if device.type == "cpu":
            trial_group |= {key: False for key in ("fused", "capturable") if key in group}
        trial.param_groups = [trial_group]
        if with_modes([trial]):
            trial.train()  # type: ignore[attr-defined]
        for number in range(2):
            for parameter in parameters:
                parameter.grad = (parameter.detach() * 3 + number).sin()
            trial.step()
        return torch.cat([parameter.detach().flatten() for parameter in parameters]) - values

    refusal = ResumableError(
        f"{type(optimizer).__name__} needs whole parameters, and the {engine} engine gives each rank a range of them. "
        'Use an optimizer that treats each element alone, such as AdamW, or engine="ddp".',
        kind="needs_whole_parameters",
    )
    try:
        whole = after_two_steps(cut=False)
        cut = after_two_steps(cut=True)
    except Exception as error:
        if is_device_error(error):
            raise
        raise refusal from error
    if not torch.allclose(whole, cut, rtol=1e-3, atol=1e-6):
        raise refusal
