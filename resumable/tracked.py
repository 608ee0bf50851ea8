"""The user's own state: what `run.track` accepts, and where in a bundle each rank finds its copy."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from resumable.bundle import digest
from resumable.bundle.read import Bundle
from resumable.cluster.world import World
from resumable.engines.buffers import assign
from resumable.errors import ResumableError, UnstorableState

_CONTAINERS = (dict, list, set)
_GET_AND_SET = (torch.Generator, np.random.RandomState)
_GENERATORS = (*_GET_AND_SET, np.random.Generator, random.Random)


@dataclass(frozen=True)
class Tracked:
    name: str
    value: Any
    # None: the ranks' copies are compared at each save, and stored apart only if they differ.
    per_rank: bool | None

    def __post_init__(self) -> None:
        if isinstance(self.value, torch.optim.Optimizer):
            raise ResumableError(f"{self.name!r} is an optimizer. Build it through run.prepare, which saves it too.")
        stateful = hasattr(self.value, "state_dict") and hasattr(self.value, "load_state_dict")
        if not stateful and not isinstance(self.value, (torch.Tensor, *_CONTAINERS, *_GENERATORS)):
            raise UnstorableState(
                f"{self.name!r} is a {type(self.value).__name__}, which cannot be restored in place. Give it "
                "state_dict and load_state_dict, or track a dict, list, set, tensor or random generator."
            )

    @property
    def key(self) -> str:
        return f"tracked.{self.name}"

    def state(self) -> Any:
        value = self.value
        if hasattr(value, "state_dict"):
            return value.state_dict()
        if isinstance(value, np.random.Generator):
            return value.bit_generator.state
        if isinstance(value, random.Random):
            return value.getstate()
        return value.get_state() if isinstance(value, _GET_AND_SET) else value

    def restore(self, bundle: Bundle, world: World) -> None:
        if place := locate(bundle, self.key, world.rank):
            self._load(bundle.load(*place, accelerator=world.device))

    def _load(self, state: Any) -> None:
        value = self.value
        if hasattr(value, "load_state_dict"):
            value.load_state_dict(state)
        elif isinstance(value, np.random.Generator):
            value.bit_generator.state = state
        elif isinstance(value, random.Random):
            value.setstate(state)
        elif isinstance(value, _GET_AND_SET):
            value.set_state(state)
        elif isinstance(value, torch.Tensor):
            assign(value, state)
        else:
            value.clear()
            value.extend(state) if isinstance(value, list) else value.update(state)


def arrange(states: dict[str, tuple[Any, bool | None]], world: World) -> dict[str, Any]:
    """This rank's part of a bundle. State that all ranks agree on is written once, and the rest by each rank."""
    hashes = world.together(
        lambda: {
            key: digest({key: state}) for key, (state, apart) in states.items() if apart is None and world.size > 1
        }
    )
    everyones = world.gather(hashes)
    own = {
        key: state
        for key, (state, apart) in states.items()
        if apart or any(theirs.get(key) != hashes.get(key) for theirs in everyones)
    }
    shared = {key: state for key, (state, _) in states.items() if key not in own and world.rank == 0}
    return {**shared, "ranks": {str(world.rank): own}} if own else shared


def locate(bundle: Bundle, key: str, rank: int) -> tuple[str, ...] | None:
    return next((place for place in (("ranks", str(rank), key), (key,)) if key in bundle.keys(*place[:-1])), None)
