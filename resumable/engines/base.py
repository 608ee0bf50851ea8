"""The boundary between the loop and an engine, and what all engines do alike.

The loop speaks of weighted sums, decides, and never touches a gradient. So an engine is free to reduce in every
backward or only once, and to keep gradients and state whole, flat or sharded.
"""

import contextlib
import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from resumable.distributed.process_group import Carrier, World, agreed
from resumable.engines.average import MovingAverage
from resumable.engines.decoy import Decoy
from resumable.engines.gradients import multiply
from resumable.engines.meta import Given, InitialValues
from resumable.engines.precision import Precision
from resumable.errors import ResumableError
from resumable.lifecycle.state.buffers import BufferCopy
from resumable.lifecycle.state.model_state import ModelState, buffers_in
from resumable.lifecycle.state.optimizer_state import (
    add_later_groups,
    group_names,
    load_optimizer,
    optimizer_state,
    parameters_of,
)
from resumable.storage.bundle.reader import Bundle
from resumable.storage.bundle.state_tree import digest

# Builds a model's optimizers, by the names under which their state is stored.
MakeOptimizers = Callable[[nn.Module], dict[str, Optimizer]]
# From the 2-norm of each optimizer's summed gradient to the factor that makes that sum its gradient. An optimizer that
# is left out takes no step.
Decide = Callable[[dict[Optimizer, float]], dict[Optimizer, float]]


@dataclass(frozen=True)
class Batching:
    micro_batches: int
    batch_size: int | None  # None for dynamic batches.
    equal_shares: bool  # The loss may hold collectives of its own.


class Engine(ABC):
    name: str
    # Forward and backward passes hold collectives, so a rank that lacks a micro-batch must go through the motions.
    needs_lockstep = False
    needs_equal_shares = False
    # Whether `gradient_stamp` sees every write to the gradients.
    shows_gradients = True
    # Nothing that the run computes may depend on the number of ranks.
    is_rank_independent = False
    threads: int | None = None
    # What the engine's own configuration names, if it has one.
    configured: Container[str] = ()
    make_optimizer: Callable[[nn.Module], Optimizer] | None = None
    make_scheduler: Callable[[Optimizer], Any] | None = None

    def __init__(self, world: World, precision: Precision) -> None:
        self.world, self.precision = world, precision
        self.notes: list[str] = []
        self._models: dict[str, ModelState] = {}
        self._optimizers: dict[str, Optimizer] = {}
        self._averages: dict[str, MovingAverage] = {}
        self._undo: list[Callable[[], None]] = []
        self._equal_shares = self._applying = False

    def prepare(
        self, name: str, model: nn.Module, make_optimizers: MakeOptimizers, seed: int, given: Given
    ) -> dict[str, Optimizer]:
        """Ready the model in place, with the same weights on every rank. Returns its optimizers."""
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise ResumableError(
                f"Give the plain model, not a {type(model).__name__}: the run does that work itself.",
                kind="wrapped_model",
            )
        for key, tensor in [*model.named_parameters(), *model.named_buffers()]:
            if nn.parameter.is_lazy(tensor):
                raise ResumableError(f"{key} has no values yet. Call a lazy model once first.", kind="lazy_model")
        initial = InitialValues(model, (seed, "init", name), given)
        self._models[name] = state = ModelState(model)
        if len(set(self.world.gather(digest(state.shapes)))) > 1:
            raise agreed(
                ResumableError(
                    f"The ranks have built {name} with different parameters. It must be the same.", kind="ranks_differ"
                )
            )
        optimizers = self._place(state, initial, make_optimizers)
        self.world.broadcast(buffers_in(state.persistent_slots()))
        state.note_scratch()
        self._optimizers.update(optimizers)
        return optimizers

    def _place(
        self, state: ModelState, initial: InitialValues, make_optimizers: MakeOptimizers
    ) -> dict[str, Optimizer]:
        """By default, a whole copy on each rank."""
        initial.fill(state.assign)
        state.model.to(self.world.device)
        self.world.broadcast(list(state.model.parameters()))
        return make_optimizers(state.model)

    def leave_out(self, name: str, tensors: set[str]) -> None:
        self._models[name].left_out = tensors

    def keep_present(self, name: str, tensors: set[str]) -> None:
        self._models[name].not_loaded = tensors

    def keep_average(self, name: str, decay: float) -> None:
        self._averages[name] = MovingAverage(self._models[name], decay)

    def update_averages(self, updates: int) -> None:
        for average in self._averages.values():
            average.update(updates)

    def settings(self) -> dict[str, Any]:
        """Shapes, frozen parameters and parameter groups, by the plain model's names."""
        settings: dict[str, Any] = {}
        for name, state in self._models.items():
            settings |= {f"{name}.shapes": state.shapes, f"{name}.frozen": state.modes()["frozen"]}
            settings |= {f"{name}.average": self._averages[name].decay} if name in self._averages else {}
        names = self._names(as_prepared=True)
        for name, optimizer in self._optimizers.items():
            settings[f"{name}.groups"] = group_names(optimizer, names)
        return settings

    def micro_batches(self, given: int | None) -> int:
        """How many a step has. `given` is the user's or the saved number."""
        return given or self.world.size

    def clip_norm(self, given: float | None) -> float | None:
        return given

    @contextlib.contextmanager
    def training(self, batching: Batching) -> Iterator[None]:
        """Surrounds the whole loop."""
        self._equal_shares = batching.equal_shares
        models = [state.model for state in self._models.values()]
        synced = any(isinstance(module, nn.SyncBatchNorm) for model in models for module in model.modules())
        if synced and self.world.size > 1 and not batching.equal_shares:
            raise agreed(
                ResumableError(
                    "SyncBatchNorm needs every rank in every pass. Pass equal_shares=True.", kind="needs_equal_shares"
                )
            )
        rewriting = [
            m for model in models for m in model.modules() if getattr(m, "max_norm", None) and hasattr(m, "sparse")
        ]
        if rewriting and (self.world.size > 1 or self.is_rank_independent):
            raise agreed(
                ResumableError(
                    "An embedding with max_norm rewrites its weights on each rank alone. Remove it.",
                    kind="embedding_max_norm",
                )
            )
        self._buffers, self._parameters = BufferCopy(models), [p for model in models for p in model.parameters()]
        self._buffer_slots = [slot for state in self._models.values() for slot in state.persistent_slots()]
        with contextlib.ExitStack() as cleanup:
            for optimizer in self._optimizers.values():
                optimizer.zero_grad()
                cleanup.enter_context(optimizer.register_step_pre_hook(self._refuse_direct_step))
            yield

    def _refuse_direct_step(self, *_: Any) -> None:
        if not self._applying:
            raise ResumableError(
                "optimizer.step() would act on one rank's raw gradients. Call step.update() instead.",
                kind="direct_optimizer_step",
            )

    def begin_step(self, micro_batches: int) -> None:
        """Note what `roll_back` returns to."""
        self._undo.clear()
        self._buffers.take()

    def enter_batch(self, slot: int | None) -> None:  # noqa: B027
        """Before each of this rank's micro-batches, with its place in the step; and with None after the last."""

    def close(self) -> None:  # noqa: B027
        """When the run ends: undo whatever the engine has changed in the process."""

    def decoy(self) -> Decoy:
        """Put a stand-in in the gradients' place."""
        return Decoy(self._parameters)

    def gradient_stamp(self) -> int:
        """Changes when anything writes to a gradient."""
        return sum(grad._version + 1 for parameter in self._parameters if (grad := parameter.grad) is not None)

    @abstractmethod
    def backward(self, loss: torch.Tensor, weight: float, optimizers: Sequence[Optimizer], last: bool) -> None:
        """Add weight x gradient for these optimizers' parameters. A weight of 0 adds nothing, whatever the loss.

        `last` promises that this rank's next call is `update`, so communication may start.
        """

    @abstractmethod
    def update(self, optimizers: Sequence[Optimizer], decide: Decide, apply: Callable[[Optimizer], None]) -> None:
        """Sum the gradients over the ranks, call `decide` once, and `apply` for each optimizer that it names.

        The norms are the same on every rank, and are not finite if any term is not.
        """

    def carrier(self, optimizer: Optimizer) -> Carrier | None:
        """For numbers that may travel with this optimizer's gradients, in the `update` that comes next."""
        return None

    @abstractmethod
    def clear(self, optimizer: Optimizer) -> None:
        """Forget this optimizer's gradient."""

    def clip(self, optimizers: Sequence[Optimizer], limit: float, order: float) -> None:
        """By a norm other than the 2-norm, once `update` has put the gradient in place."""
        parameters = [parameter for optimizer in optimizers for parameter in parameters_of(optimizer)]
        grads = [grad for p in parameters if (grad := p.grad) is not None and grad.numel()]
        own = torch.nn.utils.get_total_norm([grad.to_dense().double() for grad in grads], order).item()
        norm = torch.tensor(self._of_all_shares(own), dtype=torch.float64).norm(order).item()
        multiply(grads, min(1.0, limit / (norm + 1e-6)))

    def _of_all_shares(self, number: float) -> list[float]:
        return [number]

    def step(self, optimizer: Optimizer, revocable: bool, closure: Callable[[], float] | None) -> None:
        """Step the optimizer, in a way that `roll_back` can undo if `revocable`."""
        if revocable:
            self._undo.append(_undoer(optimizer))
        self._applying = True
        try:
            optimizer.step(closure) if closure else optimizer.step()
        finally:
            self._applying = False

    def roll_back(self) -> None:
        """Leave no trace of this step in weights, optimizers or buffers. Needs no other rank."""
        while self._undo:
            self._undo.pop()()
        self._buffers.put_back()

    def settle(self) -> None:
        """Make the ranks agree on what forward passes have written, such as running statistics."""
        if self.world.size > 1:
            self.world.broadcast(buffers_in(self._buffer_slots))

    @contextlib.contextmanager
    def evaluating(self, model: nn.Module) -> Iterator[None]:
        """Evaluation mode, which afterwards has changed nothing."""
        models = [model, *(state.model for state in self._models.values() if state.model is not model)]
        modes = {module: module.training for each in models for module in each.modules()}
        buffers = BufferCopy(models)
        buffers.take()
        try:
            for each in models:
                each.eval()
            with torch.no_grad(), self._averaged():
                yield
        finally:
            buffers.put_back()
            for each in models:
                each.train(modes[each])  # Some modules do work in train(), such as unmerging an adapter.
            for module, training in modes.items():
                module.training = training

    @contextlib.contextmanager
    def _averaged(self) -> Iterator[None]:
        with contextlib.ExitStack() as swaps:
            if self._averages:
                swaps.callback(self.spread_weights)
                for average in self._averages.values():
                    swaps.enter_context(average.swapped_in())
                self.spread_weights()
            yield

    def counts(self) -> dict[str, dict[str, int]]:
        return {name: state.counts() for name, state in self._models.items()}

    def weights(self) -> dict[str, Any]:
        """What this rank writes of the models: whole tensors or `Shard`s, by the plain names."""
        weights = {name: own for name, state in self._models.items() if (own := state.weights(self.world)) is not None}
        averages = {name: average.weights(self.world) for name, average in self._averages.items() if name in weights}
        return weights | ({"average": averages} if averages else {})

    def state(self) -> dict[str, Any]:
        """The same for all that the engine holds."""
        if self.world.rank:
            return {}
        names = self._names()
        optimizers = {name: optimizer_state(optimizer, names) for name, optimizer in self._optimizers.items()}
        return {**self.weights(), **optimizers, "modes": self._modes()}

    def _modes(self) -> dict[str, Any]:
        return {name: state.modes() for name, state in self._models.items()}

    def local_state(self) -> dict[str, Any]:
        """State that may differ between the ranks. Mostly there is none."""
        return {name: buffers for name, state in self._models.items() if (buffers := state.changed_scratch())}

    def compare_tensors(self, bundle: Bundle) -> dict[str, tuple[dict[str, str], dict[str, str]]]:
        """For each model: the saved tensors that it has no place for, and its own that were not saved."""
        stored = bundle.keys()
        return {name: state.unmatched(bundle, name) for name, state in self._models.items() if name in stored}

    def load(self, bundle: Bundle, local_state: dict[str, Any], changed: set[str]) -> None:
        """Restore all of the above, without a collective. `changed` names the settings changed on purpose."""
        stored = bundle.keys()
        for name, state in self._models.items():
            if name in stored:
                state.load_weights(bundle, name)
                if name in self._averages:
                    self._averages[name].load(bundle, name)
                state.load_scratch(local_state.get(name, {}))
                if f"{name}.frozen" not in changed:
                    state.load_modes(bundle.load("modes", name))
        for name, optimizer in self._optimizers.items():
            if name in stored and f"{name}.class" not in changed:
                self._load_optimizer(optimizer, bundle, name, regrouped=f"{name}.groups" in changed)
            elif name in stored and f"{name}.groups" not in changed:  # Another class starts afresh, on all it trained.
                add_later_groups(optimizer, bundle.load(name, "members"), self._names())

    def load_weights(self, bundle: Bundle) -> None:
        """Those that were validated: the moving average, if there is one."""
        for name, state in self._models.items():
            state.load_weights(bundle, name)
            if name in self._averages:
                self._averages[name].load(bundle, name)
                self._averages[name].put_in()

    def spread_weights(self) -> None:  # noqa: B027
        """After loading: bring each rank's working copy up to date."""

    def _load_optimizer(self, optimizer: Optimizer, bundle: Bundle, name: str, regrouped: bool) -> None:
        load_optimizer(optimizer, bundle.load(name), self._names(), regrouped)

    def _names(self, as_prepared: bool = False) -> dict[torch.Tensor, str]:
        """Of what the optimizers step. The first model's go by their plain names, and another's by `model/name`."""
        names: dict[torch.Tensor, str] = {}
        for number, (owner, state) in enumerate(self._models.items()):
            for name, parameter in state.stepped().items():
                name = state.first_names.get(parameter, name) if as_prepared else name
                names.setdefault(parameter, f"{owner}/{name}" if number else name)
        return names


def require_gradient(loss: torch.Tensor) -> None:
    if not loss.requires_grad:
        raise ResumableError(
            "The loss does not depend on any trainable parameter. Was it detached, or are all frozen?",
            kind="loss_without_gradient",
        )


def times(loss: torch.Tensor, factor: float) -> torch.Tensor:
    return loss if factor == 1 else loss.to(torch.promote_types(loss.dtype, torch.float32)) * factor


def _undoer(optimizer: Optimizer) -> Callable[[], None]:
    parameters = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    values = [parameter.detach().clone() for parameter in parameters]
    state = {key: copy.deepcopy(entries) for key, entries in optimizer.state.items()}
    groups = [
        {key: copy.deepcopy(v) for key, v in group.items() if key != "params"} for group in optimizer.param_groups
    ]

    def undo() -> None:
        for parameter, value in zip(parameters, values, strict=True):
            parameter.detach().copy_(value)
        optimizer.state.clear()
        optimizer.state.update(state)
        for group, earlier in zip(optimizer.param_groups, groups, strict=False):
            group.update(earlier)

    return undo
