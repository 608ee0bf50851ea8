"""A moving average of the trained weights, kept in the same shares as the optimizer's state."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from resumable.distributed.process_group import World
from resumable.lifecycle.state.model_state import ModelState
from resumable.lifecycle.state.shares import own_share
from resumable.storage.bundle.pieces import Shard
from resumable.storage.bundle.reader import Bundle


class MovingAverage:
    """An exponential moving average (EMA) of one model's trainable weights, in at least fp32.

    Args:
        state: The model's weights.
        decay: How much of the average each update keeps.
    """

    def __init__(self, state: ModelState, decay: float) -> None:
        self._state = state
        self.decay = decay
        self._trained = {name: state.stepped()[name] for name, each in state.parameters().items() if each.requires_grad}
        self.reset()

    def reset(self) -> None:
        """Start the average again from the current weights."""
        self._means: dict[str, torch.Tensor] = {}
        self.start_missing()

    def start_missing(self) -> None:
        """Start the average of each weight that has none yet. That of a lazy layer has to wait for its shape."""
        for name, parameter in self._trained.items():
            if name not in self._means and not is_lazy(parameter):
                live = parameter.detach()
                self._means[name] = live.to(torch.promote_types(live.dtype, torch.float32), copy=True)

    @torch.no_grad()
    def update(self, updates: int) -> None:
        """Move the average towards the current weights, after so many earlier `updates`."""
        if self._means:
            live = [self._trained[name].to(mean.dtype) for name, mean in self._means.items()]
            # The decay is lower at first, or the initial weights would linger.
            decay = min(self.decay, (1 + updates) / (10 + updates))
            torch._foreach_lerp_(list(self._means.values()), live, 1 - decay)

    def put_in(self) -> None:
        """Overwrite the model's weights with the average."""
        for name, mean in self._means.items():
            self._trained[name].detach().copy_(mean)

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Give the model the averaged weights, and afterwards its trained ones again."""
        trained = {name: self._trained[name].detach().clone() for name in self._means}
        try:
            self.put_in()
            yield
        finally:
            for name, value in trained.items():
                self._trained[name].detach().copy_(value)

    def weights(self, world: World) -> dict[str, Any]:
        """Return what this rank writes to a checkpoint."""
        return own_entries(self._state, self._means, world)

    def load(self, bundle: Bundle, name: str) -> None:
        """Load the average of the model `name` from a checkpoint, or start anew if it has none."""
        self.reset()  # For an average that the saved run did not have.
        load_entries(self._state, self._means, bundle, name)


def own_entries(state: ModelState, values: dict[str, torch.Tensor], world: World) -> dict[str, Any]:
    """Return what this rank writes of a second set of weights, under the keys of the model's state dict.

    Args:
        state: The model.
        values: By the name that each parameter had when it was prepared, a tensor like the one that is stepped.
        world: The ranks.
    """
    own = {}
    whole = {}
    for name, held in _held(state, values).items():
        if isinstance(held, Shard):
            own[name] = held.share(world.rank, world.size) if name in state.replicated else held
        else:
            whole[name] = held
    own |= own_share(whole, state.writers, world.rank)
    return {key: own[name] for key, name in state.first_names_by_key().items() if name in own}


def load_entries(state: ModelState, values: dict[str, torch.Tensor], bundle: Bundle, name: str) -> None:
    """Fill `values`, as `own_entries` takes them for `state`, with the averages in `bundle` of the model `name`."""
    if bundle.keys("average", name):
        held = _held(state, values)
        into = {key: held[first] for key, first in state.first_names_by_key().items() if first in held}
        bundle.load("average", name, into=into, strict=False)


def _held(state: ModelState, values: dict[str, torch.Tensor]) -> dict[str, Any]:
    """Return the values by name, as shards if the model is sharded."""
    shards = state.shards
    if not shards:
        return dict(values)
    return {name: Shard(value, shards[name].start, shards[name].shape) for name, value in values.items()}
