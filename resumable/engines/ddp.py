"""Data parallelism with a whole copy of the model on each rank. One process is the case of one rank."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from resumable.bundle import digest
from resumable.bundle.read import Bundle
from resumable.cluster.world import World, agreed
from resumable.engines.base import Engine, MakeOptimizers
from resumable.engines.buffers import BufferCopy
from resumable.engines.gradients import Gradients, SharedGradients
from resumable.engines.precision import Precision
from resumable.engines.state import ModelState, buffers_in, group_names, load_optimizer, optimizer_state
from resumable.errors import ResumableError

_BROADCAST_BYTES = 64 << 20


class DDP(Engine):
    name = "ddp"

    def __init__(self, world: World, precision: Precision) -> None:
        super().__init__(world, precision)
        self._models: dict[str, ModelState] = {}
        self._optimizers: dict[str, Optimizer] = {}
        self._gradients: dict[Optimizer, Gradients] = {}
        self._undo: list[Callable[[], None]] = []
        self._equal_shares = self._applying = False

    def prepare(
        self, name: str, model: nn.Module | Callable[[], nn.Module], make_optimizers: MakeOptimizers
    ) -> tuple[nn.Module, dict[str, Optimizer]]:
        built = model if isinstance(model, nn.Module) else model()
        if isinstance(built, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise ResumableError(f"Give the plain model, not a {type(built).__name__}: the run does that work itself.")
        for key, tensor in itertools.chain(built.named_parameters(), built.named_buffers()):
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise ResumableError(
                    f"{key} has no values yet. Call a lazy model once first, and do not build on the meta device."
                )
        built.to(self.world.device)
        self._models[name] = state = ModelState(built)
        if len(set(self.world.gather(digest(_shapes(state))))) > 1:
            raise agreed(ResumableError(f"The ranks have built {name} with different parameters. It must be the same."))
        self._broadcast([*built.parameters(), *buffers_in(state.persistent_slots())])
        optimizers = make_optimizers(built)
        self._optimizers.update(optimizers)
        return built, optimizers

    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        for name, state in self._models.items():
            settings |= {f"{name}.shapes": _shapes(state), f"{name}.frozen": state.modes()["frozen"]}
        names = self._names()
        for name, optimizer in self._optimizers.items():
            if any(parameter not in names for group in optimizer.param_groups for parameter in group["params"]):
                raise ResumableError(
                    f"{name} trains a parameter that belongs to no prepared model, so no bundle would hold it. "
                    "Make it part of the model, and build the optimizer from the model that its function is given."
                )
            settings[f"{name}.groups"] = group_names(optimizer, names)
        return settings

    @contextlib.contextmanager
    def training(self, equal_shares: bool) -> Iterator[None]:
        self._equal_shares = equal_shares
        models = [state.model for state in self._models.values()]
        modules = [module for model in models for module in model.modules()]
        if self.world.size > 1 and not equal_shares and any(isinstance(m, nn.SyncBatchNorm) for m in modules):
            raise agreed(ResumableError("SyncBatchNorm needs every rank in every pass. Pass equal_shares=True."))
        sparse = {m.weight for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse}
        self._buffers = BufferCopy(models)
        self._buffer_slots = [slot for state in self._models.values() for slot in state.persistent_slots()]
        with contextlib.ExitStack() as cleanup:
            for optimizer in self._optimizers.values():
                optimizer.zero_grad()
                gradients = SharedGradients(optimizer, sparse) if self.world.size > 1 else Gradients(optimizer)
                self._gradients[optimizer] = cleanup.enter_context(contextlib.closing(gradients))
                cleanup.enter_context(optimizer.register_step_pre_hook(self._refuse_direct_step))
            yield

    def _refuse_direct_step(self, *_: Any) -> None:
        if not self._applying:
            raise ResumableError("optimizer.step() would act on one rank's raw gradients. Call step.update() instead.")

    def begin_step(self) -> None:
        self._undo.clear()
        self._buffers.take()

    def backward(self, loss: torch.Tensor, weight: float, optimizers: Sequence[Optimizer], last: bool) -> None:
        if not weight and not self._equal_shares:
            return
        gradients = [self._gradients[optimizer] for optimizer in optimizers]
        for each in gradients:
            if not each.unit:
                self._open(each)
            factor = each.admit(weight, self.precision.scale)
        # Early buckets would interleave with the loss's own collectives, or another optimizer's, in no fixed order.
        if last and not self._equal_shares and len(self._gradients) == 1:
            gradients[0].expect_last_backward()
        if not loss.requires_grad:
            raise ResumableError(
                "The loss does not depend on any trainable parameter. Was it detached, or are all frozen?"
            )
        parameters = [parameter for each in gradients for parameter in each.parameters]
        if not parameters:
            return
        with self.precision.autocast(enabled=False), contextlib.nullcontext() if weight else _ignoring_nan(parameters):
            scaled = loss if factor == 1 else loss.to(torch.promote_types(loss.dtype, torch.float32)) * factor
            scaled.backward(inputs=None if len(gradients) == len(self._gradients) else parameters)

    def _open(self, gradients: Gradients) -> None:
        gradients.refresh()
        for other in self._gradients.values():
            if other is not gradients and other.unit and not set(other.parameters).isdisjoint(gradients.parameters):
                raise ResumableError(
                    "Two optimizers share a parameter, so their gradients would mix. "
                    "Name one in backward and update it, then do the same for the other."
                )

    def reduce(self, optimizer: Optimizer) -> float:
        gradients = self._gradients[optimizer]
        if not gradients.unit:
            gradients.refresh()
        return gradients.reduce()

    def rescale(self, optimizer: Optimizer, factor: float) -> None:
        self._gradients[optimizer].rescale(factor)

    def apply(self, optimizer: Optimizer, revocable: bool, closure: Callable[[], float] | None) -> None:
        if revocable:
            self._undo.append(_undoer(optimizer, self._gradients[optimizer].parameters))
        self._applying = True
        try:
            optimizer.step(closure) if closure else optimizer.step()
        finally:
            self._applying = False

    def clear(self, optimizer: Optimizer) -> None:
        self._gradients[optimizer].clear()

    def roll_back(self) -> None:
        while self._undo:
            self._undo.pop()()
        self._buffers.put_back()

    def settle(self) -> None:
        if self.world.size > 1:
            self._broadcast(buffers_in(self._buffer_slots))

    def _broadcast(self, tensors: Sequence[torch.Tensor]) -> None:
        dense = [tensor.detach() for tensor in tensors if not tensor.is_sparse and 0 not in tensor.stride()]
        if self.world.size > 1 and dense:
            dist._broadcast_coalesced(dist.group.WORLD, dense, _BROADCAST_BYTES, 0)  # type: ignore[arg-type]

    @contextlib.contextmanager
    def evaluating(self, model: nn.Module) -> Iterator[None]:
        models = [model, *(state.model for state in self._models.values() if state.model is not model)]
        modes = {module: module.training for each in models for module in each.modules()}
        buffers = BufferCopy(models)
        buffers.take()
        try:
            for each in models:
                each.eval()
            with torch.no_grad():
                yield
        finally:
            buffers.put_back()
            for each in models:
                each.train(modes[each])  # Some modules do work in train(), such as unmerging an adapter.
            for module, training in modes.items():
                module.training = training

    def weights(self) -> dict[str, Any]:
        return {name: state.weights() for name, state in self._models.items()} if self.world.rank == 0 else {}

    def state(self) -> dict[str, Any]:
        if self.world.rank:
            return {}
        names = self._names()
        return {
            **self.weights(),
            **{name: optimizer_state(optimizer, names) for name, optimizer in self._optimizers.items()},
            "modes": {name: state.modes() for name, state in self._models.items()},
        }

    def local_state(self) -> dict[str, Any]:
        return {name: buffers for name, state in self._models.items() if (buffers := state.changed_scratch())}

    def load(self, bundle: Bundle, local_state: dict[str, Any], changed: set[str]) -> None:
        stored, names = bundle.keys(), self._names()
        for name, state in self._models.items():
            if name in stored:
                state.load_weights(bundle, name)
                state.load_scratch(local_state.get(name, {}))
                if f"{name}.frozen" not in changed:
                    state.load_modes(bundle.load("modes", name))
        for name, optimizer in self._optimizers.items():
            if name in stored and f"{name}.class" not in changed:
                load_optimizer(optimizer, bundle.load(name), names, regrouped=f"{name}.groups" in changed)

    def _names(self) -> dict[nn.Parameter, str]:
        """The first model's parameters go by their plain names, and another's by `model/name`."""
        names: dict[nn.Parameter, str] = {}
        for number, (owner, state) in enumerate(self._models.items()):
            for name, parameter in state.parameters().items():
                names.setdefault(parameter, f"{owner}/{name}" if number else name)
        return names


def _shapes(state: ModelState) -> dict[str, str]:
    return {name: f"{str(p.dtype).removeprefix('torch.')}{list(p.shape)}" for name, p in state.parameters().items()}


def _undoer(optimizer: Optimizer, parameters: list[nn.Parameter]) -> Callable[[], None]:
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


@contextlib.contextmanager
def _ignoring_nan(parameters: list[nn.Parameter]) -> Iterator[None]:
    """For a batch of weight 0 whose backward other ranks wait for: its own 0/0 must not spoil the step."""
    with contextlib.ExitStack() as hooks:
        for parameter in parameters:
            hooks.enter_context(parameter.register_hook(lambda grad: grad.nan_to_num(0.0, 0.0, 0.0)))
        yield
