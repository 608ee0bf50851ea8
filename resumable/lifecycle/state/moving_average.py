"""A moving average of the trained weights, kept in the same shares as the optimizer's state."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from resumable.distributed.process_group import World
from resumable.lifecycle.state.model_state import ModelState
from resumable.storage.bundle.pieces import Shard
from resumable.storage.bundle.reader import Bundle


class MovingAverage:
    def __init__(self, state: ModelState, decay: float) -> None:
        trained = [name for name, parameter in state.parameters().items() if parameter.requires_grad]
        self._state, self.decay = state, decay
        self._live = {name: state.stepped()[name].detach() for name in trained}
        self.reset()

    def reset(self) -> None:
        self._means = {
            name: live.to(torch.promote_types(live.dtype, torch.float32), copy=True)
            for name, live in self._live.items()
        }

    def update(self, updates: int) -> None:
        """The decay is lower at first, or the initial weights would linger."""
        if self._means:
            live = [self._live[name].to(mean.dtype) for name, mean in self._means.items()]
            torch._foreach_lerp_(list(self._means.values()), live, 1 - min(self.decay, (1 + updates) / (10 + updates)))

    def put_in(self) -> None:
        for name, mean in self._means.items():
            self._live[name].copy_(mean)

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        trained = {name: live.clone() for name, live in self._live.items()}
        try:
            self.put_in()
            yield
        finally:
            for name, value in trained.items():
                self._live[name].copy_(value)

    def weights(self, world: World) -> dict[str, Any]:
        """What this rank writes, under each name of a tied weight."""
        own = {}
        for name, held in self._held().items():
            if isinstance(held, Shard):
                own[name] = held.share(world.rank, world.size) if name in self._state.replicated else held
            elif world.rank == 0:
                own[name] = held
        return {alias: own[name] for alias, name in self._state.aliases.items() if name in own}

    def load(self, bundle: Bundle, name: str) -> None:
        self.reset()  # For an average that the saved run did not have.
        if bundle.keys("average", name):
            held = self._held()
            into = {alias: held[first] for alias, first in self._state.aliases.items() if first in held}
            bundle.load("average", name, into=into, strict=False)

    def _held(self) -> dict[str, Any]:
        shards = self._state.shards
        return {n: Shard(m, shards[n].start, shards[n].shape) if shards else m for n, m in self._means.items()}
