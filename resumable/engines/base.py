"""The boundary between the training loop and an engine, and what all engines do alike.

The loop speaks of weighted sums, decides, and never touches a gradient. So an engine is free to reduce in every
backward or only once, and to keep gradients and state whole, flat or sharded.

The package's docstring says how to add an engine.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Sequence, Set
from typing import Any, Literal

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from resumable.devices.numbers import Number, as_number, as_tensor, choose
from resumable.devices.traits import widest_float
from resumable.distributed.process_group import World, agreed
from resumable.engines.decoy import Decoy
from resumable.engines.gradients import multiply
from resumable.engines.meta_device import GivenWeights, InitialValues
from resumable.engines.precision import Precision
from resumable.engines.requests import Apply, Batching, Decide, MakeOptimizers, Update
from resumable.engines.undo import make_undo
from resumable.errors import ResumableError
from resumable.lifecycle.state.buffers import BufferCopy
from resumable.lifecycle.state.lazy_layers import LazyLayers, lazy_names
from resumable.lifecycle.state.model_state import ModelState, buffers_in
from resumable.lifecycle.state.models import Models
from resumable.lifecycle.state.optimizer_modes import has_stepped, in_evaluation_mode, with_modes
from resumable.lifecycle.state.optimizer_state import parameters_of
from resumable.storage.bundle.reader import Bundle
from resumable.storage.bundle.state_tree import digest
from resumable.storage.provider import State, StateProvider


class Engine(StateProvider, ABC):
    """Holds the models on their device, computes their gradients and steps their optimizers.

    The run calls `prepare` for each model, and then trains inside `training`. A step is `begin_step`, then
    `enter_batch` and `backward` for each micro-batch, then `update` and `clear`. `roll_back` undoes a step.

    Args:
        world: The ranks of this run.
        precision: Autocast and the loss scale.
    """

    name: str
    # Forward and backward passes hold collectives, so a rank that lacks a micro-batch must go through the motions.
    needs_lockstep = False
    # The model holds collectives, so every rank must run the same number of passes.
    needs_equal_shares = False
    # Whether `gradient_stamp` sees every write to the gradients.
    shows_gradients = True
    # Nothing that the run computes may depend on the number of ranks.
    is_rank_independent = False
    # How many CPU threads each rank must use, if the engine fixes that.
    threads: int | None = None
    models_class = Models
    # What the engine's own configuration names, if it has one.
    configured: Container[str] = ()
    make_optimizer: Callable[[nn.Module], Optimizer] | None = None
    make_scheduler: Callable[[Optimizer], Any] | None = None

    def __init__(self, world: World, precision: Precision) -> None:
        self.world = world
        self.precision = precision
        self.setup_notes: list[str] = []
        self.models = self.models_class(world)
        self._undo: list[Callable[[], None]] = []
        self._lazy_layers: list[LazyLayers] = []  # Until the end of the first step.
        self._equal_shares = False
        self._is_stepping = False

    def prepare(
        self, name: str, model: nn.Module, make_optimizers: MakeOptimizers, seed: int, given: GivenWeights
    ) -> dict[str, Optimizer]:
        """Get a model ready for training, in place, with the same weights on every rank.

        Args:
            name: The name under which its state is stored.
            model: The plain model, which may be on the meta device.
            make_optimizers: Builds its optimizers.
            seed: Governs the initial weights of a model on the meta device.
            given: Weights that take the place of the model's own.

        Returns:
            Its optimizers, by name.
        """
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise ResumableError(
                f"Give the plain model, not a {type(model).__name__}: the run does that work itself. "
                "Remove the wrapper, or pass its .module.",
                kind="wrapped_model",
            )
        if lazy_names(model):
            self._lazy_layers.append(LazyLayers(model, self.world.device, (seed, "init", name)))
        initial = InitialValues(model, (seed, "init", name), given)
        state = ModelState(model, self.world.device)
        self.models.states[name] = state
        shape_digests = self.world.gather(digest(state.shapes))
        if len(set(shape_digests)) > 1:
            raise agreed(
                ResumableError(
                    f"The ranks have built {name} with different parameters. "
                    "Build it with the same names and shapes on every rank.",
                    kind="ranks_differ",
                )
            )
        optimizers = self._place(state, initial, make_optimizers)
        self.world.broadcast(buffers_in(state.persistent_slots()))
        state.note_scratch()
        self.models.optimizers.update(optimizers)
        return optimizers

    def _place(
        self, state: ModelState, initial: InitialValues, make_optimizers: MakeOptimizers
    ) -> dict[str, Optimizer]:
        """Put the model on its device and build its optimizers. By default, each rank gets a whole copy."""
        initial.fill(state.assign)
        state.model.to(self.world.device)
        self.world.broadcast([parameter for parameter in state.model.parameters() if not is_lazy(parameter)])
        return make_optimizers(state.model)

    def capture(self) -> State:
        """The engine's own state, which is fp16's loss scale. The rest is in `models`."""
        return State(counters={"precision": self.precision.state_dict()})

    def restore(self, checkpoint: Bundle, changed: Set[str]) -> None:
        """Load the loss scale from `checkpoint`, whatever has `changed`."""
        self.precision.load_state_dict(checkpoint.load("run").get("precision", {}))

    def after_restore(self) -> None:
        """Bring each rank's working copy of the weights up to date."""
        self.spread_weights()

    def after_update(self, earlier_updates: int) -> None:
        """Move the loss scale and the moving averages on, after a step with so many `earlier_updates` before it."""
        self.precision.after_update()
        for average in self.models.averages.values():
            average.update(earlier_updates)

    def default_micro_batches(self) -> int:
        """Return how many micro-batches a step has, if neither the user nor a checkpoint says."""
        return self.world.size

    def clip_norm(self, given: float | None) -> float | None:
        """Return the norm to clip gradients to: the user's `given` one, unless the engine's config has one."""
        return given

    @contextlib.contextmanager
    def training(self, batching: Batching) -> Iterator[None]:
        """Surround the whole training loop. Entering it refuses models that cannot be trained correctly."""
        self._equal_shares = batching.equal_shares
        models = self.models.modules
        self._refuse_unsupported_modules(batching)
        self._buffers = BufferCopy(models)
        self._parameters = [p for model in models for p in model.parameters()]
        self._buffer_slots = [slot for state in self.models.states.values() for slot in state.persistent_slots()]
        with contextlib.ExitStack() as cleanup:
            for optimizer in self.models.optimizers.values():
                optimizer.zero_grad()
                if hasattr(optimizer, "_optimizer_step_pre_hooks"):  # A wrapper may skip torch's constructor.
                    cleanup.enter_context(optimizer.register_step_pre_hook(self._refuse_direct_step))
            yield

    def _refuse_unsupported_modules(self, batching: Batching) -> None:
        modules = [module for model in self.models.modules for module in model.modules()]
        has_sync_batch_norm = any(isinstance(module, nn.SyncBatchNorm) for module in modules)
        if has_sync_batch_norm and self.world.size > 1 and not batching.equal_shares:
            raise agreed(
                ResumableError(
                    "SyncBatchNorm needs every rank in every pass. Pass equal_shares=True.", kind="needs_equal_shares"
                )
            )
        has_max_norm = any(getattr(module, "max_norm", None) and hasattr(module, "sparse") for module in modules)
        if has_max_norm and (self.world.size > 1 or self.is_rank_independent):
            raise agreed(
                ResumableError(
                    "An embedding with max_norm rewrites its weights on each rank alone, so the ranks would differ. "
                    "Build it with max_norm=None.",
                    kind="embedding_max_norm",
                )
            )

    def _refuse_direct_step(self, *_: Any) -> None:
        if not self._is_stepping:
            raise ResumableError(
                "optimizer.step() would act on one rank's raw gradients. Call step.update() instead.",
                kind="direct_optimizer_step",
            )

    def begin_step(self, micro_batches: int) -> None:
        """Note what `roll_back` returns to."""
        self._undo.clear()
        self._buffers.take()

    def require_shapes(self, optimizers: Sequence[Optimizer] | None = None) -> None:
        """Refuse a lazy layer that has had no input: of these `optimizers`, or at the step's end with None, any."""
        if not self._lazy_layers:
            return
        stepped = {parameter for optimizer in optimizers or () for parameter in parameters_of(optimizer)}
        for name, state in self.models.states.items():
            for key, tensor in lazy_names(state.model).items():
                if optimizers is None or tensor in stepped:
                    raise ResumableError(
                        f"{name}.{key} belongs to a lazy layer that has had no input on rank {self.world.rank} in the "
                        "first step, so it has no shape. Call it once before the run gets the model, or remove it.",
                        kind="lazy_model",
                    )
            state.note_sizes()
        for average in self.models.averages.values():
            average.start_missing()
        if optimizers is None:
            self._lazy_layers = []

    def enter_batch(self, slot: int | None) -> None:
        """Before each of this rank's micro-batches, with its place in the step; and with None after the last."""

    def secure_gradients(self) -> None:
        """On an accelerator, before a further micro-batch: put the gradients so far out of a CUDA graph's reach."""

    def close(self) -> None:
        """When the run ends: undo whatever the engine has changed in the process."""

    def decoy(self) -> Decoy:
        """Put a stand-in in the gradients' place."""
        return Decoy(self._parameters)

    def gradient_stamp(self, compares_values: bool) -> object:
        """Changes when anything writes to a gradient. A write through `.data` shows only if it `compares_values`."""
        grads = [grad for parameter in self._parameters if (grad := parameter.grad) is not None]
        writes = sum(grad._version + 1 for grad in grads)
        if not (compares_values and self.shows_gradients):
            return writes
        sums = [self.world.readout.start(grad.detach().sum()) for grad in grads]
        return writes, [repr(reading.tensor().item()) for reading in sums]

    @abstractmethod
    def backward(self, loss: torch.Tensor, weight: Number, optimizers: Sequence[Optimizer], last: bool) -> None:
        """Add weight x gradient for these optimizers' parameters. A weight of 0 adds nothing, whatever the loss.

        It must not wait for the device, where the weight may be.
        `last` promises that this rank's next call is `update`, so communication may start.
        """

    def start_update(self) -> None:
        """Start to sum the gradients of a step that has had its `last` backward, without waiting for any rank.

        They then travel while the ranks meet. All that another rank has sent must be answered here, as a GPU that waits
        for a peer can block its own process, which would then never come to the meeting.
        """

    def update(self, update: Update, decide: Decide) -> list[Optimizer]:
        """Sum the gradients over the ranks, call `decide` once, and step each optimizer that it names.

        Args:
            update: Which optimizers, and how.
            decide: Gets the norms, which are the same on every rank, and are not finite if any term is not. It is a
                call back because DeepSpeed gives the norm only inside its own step.

        Returns:
            The optimizers that `decide` has named.
        """
        applied: list[Optimizer] = []

        def apply(optimizers: list[Optimizer]) -> None:
            clip = update.other_clip
            if clip:
                groups = [[optimizer] for optimizer in optimizers] if clip.is_for_each_alone else [optimizers]
                for group in groups:
                    self._clip(group, clip.limit, clip.order)
            if update.takes_step:
                for optimizer in optimizers:
                    self._step(optimizer, update.is_revocable, update.closure)
            applied.extend(optimizers)

        self._reduce(update.optimizers, decide, apply)
        return applied

    @abstractmethod
    def _reduce(self, optimizers: Sequence[Optimizer], decide: Decide, apply: Apply) -> None:
        """Sum the gradients and call `decide`. If it names any optimizer, scale the gradients and call `apply`."""

    @abstractmethod
    def clear(self, optimizer: Optimizer) -> None:
        """Forget this optimizer's gradient."""

    def _clip(self, optimizers: Sequence[Optimizer], limit: float, order: float) -> None:
        """By a norm other than the 2-norm, once `update` has put the gradient in place."""
        parameters = [parameter for optimizer in optimizers for parameter in parameters_of(optimizer)]
        grads = [grad for p in parameters if (grad := p.grad) is not None and grad.numel()]
        precise = [grad.to_dense().to(widest_float(grad.device)) for grad in grads]
        own_norm = torch.nn.utils.get_total_norm(precise, order)
        norm = as_number(self._norms_of_all_shards(own_norm).norm(order))
        factor = limit / (norm + 1e-6)
        multiply(grads, choose(factor < 1, factor, 1.0))

    def _norms_of_all_shards(self, own: Number) -> torch.Tensor:
        """Return the norm of each distinct shard of the gradient, given this rank's `own`."""
        return as_tensor(own, self.world.device)[None]

    def _step(self, optimizer: Optimizer, revocable: bool, closure: Callable[[], float] | None) -> None:
        """Step the optimizer, in a way that `roll_back` can undo if `revocable`."""
        if revocable:
            self._undo.append(make_undo(optimizer))
        self._is_stepping = True
        try:
            if closure:
                optimizer.step(closure)
            else:
                optimizer.step()
        finally:
            self._is_stepping = False

    def roll_back(self) -> None:
        """Leave no trace of this step in weights, optimizers or buffers. Needs no other rank."""
        while self._undo:
            undo = self._undo.pop()
            undo()
        for layers in self._lazy_layers:
            layers.put_back()
        self._buffers.put_back()

    def settle(self) -> None:
        """Make the ranks agree on what forward passes have written, such as running statistics."""
        if self.world.size > 1:
            self.world.broadcast(buffers_in(self._buffer_slots))

    @contextlib.contextmanager
    def evaluating(self, model: nn.Module) -> Iterator[None]:
        """Evaluation mode, which afterwards has changed nothing."""
        models = [model, *(state.model for state in self.models.states.values() if state.model is not model)]
        modes = {module: module.training for each in models for module in each.modules()}
        buffers = BufferCopy(models)
        buffers.take()
        try:
            for each in models:
                each.eval()
            with torch.no_grad(), self._with_weights_to_validate():
                yield
        finally:
            buffers.put_back()
            for each in models:
                each.train(modes[each])  # Some modules do work in train(), such as unmerging an adapter.
            for module, training in modes.items():
                module.training = training

    @contextlib.contextmanager
    def _with_weights_to_validate(self) -> Iterator[None]:
        optimizers = with_modes(self.models.optimizers.values())
        with contextlib.ExitStack() as swaps:
            if self.models.averages or optimizers:
                swaps.callback(self.spread_weights)
                for optimizer in optimizers:
                    swaps.enter_context(in_evaluation_mode(optimizer))
                for average in self.models.averages.values():
                    swaps.enter_context(average.swapped_in())
                self.spread_weights()
            yield

    def switch_optimizers(self, mode: Literal["train", "eval"]) -> None:
        """Put the optimizers that have modes, and so their weights, in this `mode`."""
        optimizers = with_modes(self.models.optimizers.values())
        for optimizer in optimizers:
            if mode == "train" or has_stepped(optimizer):
                getattr(optimizer, mode)()
        if optimizers:
            self.spread_weights()

    def spread_weights(self) -> None:
        """After the weights were loaded or swapped, bring each rank's working copy up to date."""


def require_gradient(loss: torch.Tensor) -> None:
    """Raise a ResumableError if `loss` has no gradient to compute."""
    if not loss.requires_grad:
        raise ResumableError(
            "The loss does not depend on any trainable parameter. Was it detached, or are all frozen?",
            kind="loss_without_gradient",
        )
