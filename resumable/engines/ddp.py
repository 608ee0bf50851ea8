"""Data parallelism with a whole copy of the model on each rank. One process is the case of one rank."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from resumable.devices.numbers import Number, is_known_zero
from resumable.distributed.process_group import World
from resumable.engines import sync_batch_norm
from resumable.engines.base import Engine, require_gradient
from resumable.engines.gradients import Gradients
from resumable.engines.meta_device import InitialValues
from resumable.engines.options import DDP
from resumable.engines.precision import DTYPES, Precision
from resumable.engines.requests import Apply, Batching, Decide, MakeOptimizers
from resumable.engines.shared_gradients import SharedGradients
from resumable.engines.weighting import heaviest_weight, scale_loss, without_nan
from resumable.errors import ResumableError
from resumable.lifecycle.state.model_state import ModelState


class DDPEngine(Engine):
    """Accumulates gradients on each rank, and sums them over the ranks once for each update."""

    name = "ddp"

    def __init__(self, world: World, precision: Precision, options: DDP) -> None:
        super().__init__(world, precision)
        self._options = options
        self.needs_equal_shares = options.sync_batch_norm
        if options.compress:
            self.name += f", gradients in {options.compress}"
        if options.sync_batch_norm:
            self.name += ", synchronised BatchNorm"
        self._gradients: dict[Optimizer, Gradients] = {}

    def _place(
        self, state: ModelState, initial: InitialValues, make_optimizers: MakeOptimizers
    ) -> dict[str, Optimizer]:
        if self._options.sync_batch_norm and self.world.size > 1:
            sync_batch_norm.convert(state.model)
        return super()._place(state, initial, make_optimizers)

    @contextlib.contextmanager
    def training(self, batching: Batching) -> Iterator[None]:
        """Keep track of each optimizer's gradients for as long as the loop runs."""
        modules = [module for state in self.models.states.values() for module in state.model.modules()]
        sparse = {m.weight for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse}
        with super().training(batching), contextlib.ExitStack() as cleanup:
            for optimizer in self.models.optimizers.values():
                gradients = self._make_gradients(optimizer, sparse)
                cleanup.callback(gradients.close)
                self._gradients[optimizer] = gradients
            yield

    def _make_gradients(self, optimizer: Optimizer, sparse: set[torch.Tensor]) -> Gradients:
        if self.world.size == 1:
            return Gradients(optimizer, self.world)
        return SharedGradients(optimizer, sparse, self.world, DTYPES[self._options.compress or "fp32"])

    def secure_gradients(self) -> None:
        """Copy each gradient that autograd has just made."""
        for gradients in self._gradients.values():
            gradients.move_to_own_memory()

    def backward(self, loss: torch.Tensor, weight: Number, optimizers: Sequence[Optimizer], last: bool) -> None:
        """Add weight x gradient on this rank. See `Engine.backward`."""
        if is_known_zero(weight) and not self._equal_shares:
            return
        heaviest = heaviest_weight(weight, self.world, self._equal_shares)
        gradients = [self._gradients[optimizer] for optimizer in optimizers]
        may_be_weightless = isinstance(weight, torch.Tensor) or weight == 0
        needs_guard = may_be_weightless and (
            self._equal_shares or not all(each.keeps_apart(last) for each in gradients)
        )
        for each in gradients:
            if not each.has_begun:
                self._begin_accumulating(each)
            factor = each.admit(weight, heaviest, self.precision.scale)
        if last and self._sends_early:
            gradients[0].expect_last_backward()
        require_gradient(loss)
        parameters = [parameter for each in gradients for parameter in each.parameters]
        if not parameters:
            return
        is_for_all_optimizers = len(gradients) == len(self._gradients)
        nan_guard = self._ignoring_nan(parameters, weight) if needs_guard else contextlib.nullcontext()
        with self.precision.autocast(enabled=False), nan_guard:
            scale_loss(loss, factor).backward(inputs=None if is_for_all_optimizers else parameters)
        for each in gradients:
            each.after_backward()

    @contextlib.contextmanager
    def _ignoring_nan(self, parameters: list[nn.Parameter], weight: Number) -> Iterator[None]:
        hook = functools.partial(without_nan, is_weightless=weight == 0, equal_shares=self._equal_shares)
        with contextlib.ExitStack() as hooks:
            for parameter in parameters:
                hooks.enter_context(parameter.register_hook(hook))
            yield

    def start_update(self) -> None:
        """Send all the buckets that did not leave during the backward pass, which on an idle rank is every one."""
        if self._sends_early:
            (gradients,) = self._gradients.values()
            gradients.start_reducing()

    @property
    def _sends_early(self) -> bool:
        # Early buckets would interleave with the loss's own collectives, or another optimizer's, in no fixed order.
        return not self._equal_shares and len(self._gradients) == 1

    def _begin_accumulating(self, gradients: Gradients) -> None:
        """Before an update's first backward, find the trainable parameters and check that none is shared."""
        gradients.refresh()
        for other in self._gradients.values():
            if (
                other is not gradients
                and other.has_begun
                and not set(other.parameters).isdisjoint(gradients.parameters)
            ):
                raise ResumableError(
                    "Two optimizers share a parameter, so their gradients would mix. "
                    "Name one in backward and update it, then do the same for the other.",
                    kind="shared_parameter",
                )

    def _reduce(self, optimizers: Sequence[Optimizer], decide: Decide, apply: Apply) -> None:
        for optimizer in optimizers:
            if not self._gradients[optimizer].has_begun:
                self._gradients[optimizer].refresh()
            self._gradients[optimizer].reduce()
        factors = decide({optimizer: self._gradients[optimizer].norm() for optimizer in optimizers})
        for optimizer, factor in factors.items():
            self._gradients[optimizer].rescale(factor)
        if factors:
            apply(list(factors))

    def clear(self, optimizer: Optimizer) -> None:
        """Forget this optimizer's gradient."""
        self._gradients[optimizer].clear()
