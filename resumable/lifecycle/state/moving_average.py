"""A moving average of the trained weights, kept in the same shares as the optimizer's state."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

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
        trained = [name for name, parameter in state.parameters().items() if parameter.requires_grad]
        self._state = state
        self.decay = decay
        self._live = {name: state.stepped()[name].detach() for name in trained}
        self.reset()

    def reset(self) -> None:
        """Start the average again from the current weights."""
        self._means = {
            name: live.to(torch.promote_types(live.dtype, torch.float32), copy=True)
            for name, live in self._live.items()
        }

    def update(self, updates: int) -> None:
        """Move the average towards the current weights, after so many earlier `updates`."""
        if self._means:
            live = [self._live[name].to(mean.dtype) for name, mean in self._means.items()]
            # The decay is lower at first, or the initial weights would linger.
            decay = min(self.decay, (1 + updates) / (10 + updates))
            torch._foreach_lerp_(list(self._means.values()), live, 1 - decay)

    def put_in(self) -> None:
        """Overwrite the model's weights with the average."""
        for name, mean in self._means.items():
            self._live[name].copy_(mean)

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Give the model the averaged weights, and afterwards its trained ones again."""
        trained = {name: live.clone() for name, live in self._live.items()}
        try:
            self.put_in()
            yield
        finally:
            for name, value in trained.items():
                self._live[name].copy_(value)

    def weights(self, world: World) -> dict[str, Any]:
        """Return what this rank writes to a checkpoint, under each name of a tied weight."""
        own = {}
        whole = {}
        for name, held in self._held().items():
            if isinstance(held, Shard):
                own[name] = held.share(world.rank, world.size) if name in self._state.replicated else held
            else:
                whole[name] = held
        own |= own_share(whole, self._state.writers, world.rank)
        return {alias: own[name] for alias, name in self._state.aliases.items() if name in own}

    def load(self, bundle: Bundle, name: str) -> None:
        """Load the average of the model `name` from a checkpoint, or start anew if it has none."""
        self.reset()  # For an average that the saved run did not have.
        if bundle.keys("average", name):
            held = self._held()
            into = {alias: held[first] for alias, first in self._state.aliases.items() if first in held}
            bundle.load("average", name, into=into, strict=False)

    def _held(self) -> dict[str, Any]:
        """Return this rank's averages by name, as shards if the model is sharded."""
        shards = self._state.shards
        if not shards:
            return dict(self._means)
        return {name: Shard(mean, shards[name].start, shards[name].shape) for name, mean in self._means.items()}
