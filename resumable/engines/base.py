"""The boundary between the loop and an engine.

The loop speaks of weighted sums, decides, and never touches a gradient. So an engine is free to reduce in every
backward or only once, and to keep gradients and state whole, flat or sharded.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from resumable.bundle.read import Bundle
from resumable.cluster.world import World
from resumable.engines.precision import Precision

# Builds a model's optimizers, by the names under which their state is stored.
MakeOptimizers = Callable[[nn.Module], dict[str, Optimizer]]


class Engine(ABC):
    name: str

    def __init__(self, world: World, precision: Precision) -> None:
        self.world, self.precision = world, precision

    @abstractmethod
    def prepare(
        self, name: str, model: nn.Module | Callable[[], nn.Module], make_optimizers: MakeOptimizers
    ) -> tuple[nn.Module, dict[str, Optimizer]]:
        """The model to call, with the same weights on every rank, and its optimizers."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Shapes, frozen parameters and parameter groups, by the plain model's names."""

    @abstractmethod
    def training(self, equal_shares: bool) -> AbstractContextManager[None]:
        """Surrounds the whole loop. With `equal_shares`, the loss may hold collectives of its own."""

    @abstractmethod
    def begin_step(self) -> None:
        """Note what `roll_back` returns to."""

    @abstractmethod
    def backward(self, loss: torch.Tensor, weight: float, optimizers: Sequence[Optimizer], last: bool) -> None:
        """Add weight x gradient for these optimizers' parameters. A weight of 0 adds nothing, whatever the loss.

        `last` promises that this rank's next collective is `reduce`, so communication may start.
        """

    @abstractmethod
    def reduce(self, optimizer: Optimizer) -> float:
        """Sum over the ranks. Returns the 2-norm of that sum, the same on each; it is not finite if any term is not."""

    @abstractmethod
    def rescale(self, optimizer: Optimizer, factor: float) -> None:
        """Make factor x the reduced sum the gradient that the optimizer sees."""

    @abstractmethod
    def apply(self, optimizer: Optimizer, revocable: bool, closure: Callable[[], float] | None) -> None:
        """Step the optimizer, in a way that `roll_back` can undo if `revocable`."""

    @abstractmethod
    def clear(self, optimizer: Optimizer) -> None:
        """Forget this optimizer's gradient."""

    @abstractmethod
    def roll_back(self) -> None:
        """Leave no trace of this step in weights, optimizers or buffers. Needs no other rank."""

    @abstractmethod
    def settle(self) -> None:
        """Make the ranks agree on what forward passes have written, such as running statistics."""

    @abstractmethod
    def evaluating(self, model: nn.Module) -> AbstractContextManager[None]:
        """Evaluation mode, which afterwards has changed nothing."""

    @abstractmethod
    def state(self) -> dict[str, Any]:
        """What this rank writes of the models and optimizers: whole tensors or `Shard`s, by the plain names."""

    @abstractmethod
    def weights(self) -> dict[str, Any]:
        """The part of `state` that holds the models."""

    @abstractmethod
    def local_state(self) -> dict[str, Any]:
        """State that may differ between the ranks. Mostly there is none."""

    @abstractmethod
    def load(self, bundle: Bundle, local_state: dict[str, Any], changed: set[str]) -> None:
        """Restore all of the above. `changed` names the settings that the user has changed on purpose."""
