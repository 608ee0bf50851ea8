"""What the training loop passes to an engine: how a step is cut, and which update it wants."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn
from torch.optim import Optimizer

# Builds a model's optimizers, by the names under which their state is stored.
MakeOptimizers = Callable[[nn.Module], dict[str, Optimizer]]
# From the 2-norm of each optimizer's summed gradient to the factor that makes that sum its gradient. An optimizer that
# is left out takes no step.
Decide = Callable[[dict[Optimizer, float]], dict[Optimizer, float]]
# Steps the optimizers whose gradients are in place.
Apply = Callable[[list[Optimizer]], None]


@dataclass(frozen=True)
class Batching:
    """How a step is cut into micro-batches.

    Args:
        micro_batches: How many a step has, over all ranks.
        batch_size: Samples in each, or None for dynamic batches.
        equal_shares: Whether all ranks run the same number of passes, so that the loss may hold collectives.
    """

    micro_batches: int
    batch_size: int | None  # None for dynamic batches.
    equal_shares: bool  # The loss may hold collectives of its own.


class OtherClip(NamedTuple):
    """Clipping by a norm other than the 2-norm, which needs the tensors and so is the engine's to do.

    Args:
        limit: The largest norm.
        order: Which norm.
        is_for_each_alone: Whether each optimizer's gradient is clipped by its own norm.
    """

    limit: float
    order: float
    is_for_each_alone: bool


class Update(NamedTuple):
    """What the loop asks of `Engine.update`.

    Args:
        optimizers: Whose gradients to sum over the ranks and apply.
        other_clip: Clipping that the factors from `decide` cannot do.
        is_revocable: Whether `roll_back` must be able to undo the optimizers' steps.
        closure: For an optimizer that evaluates the loss again.
        takes_step: Inside such a closure it is False, and the gradient is only put in place.
    """

    optimizers: Sequence[Optimizer]
    other_clip: OtherClip | None = None
    is_revocable: bool = False
    closure: Callable[[], float] | None = None
    takes_step: bool = True
