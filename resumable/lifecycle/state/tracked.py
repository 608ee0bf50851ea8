"""The user's own state: what `run.track` accepts, and where in a bundle each rank finds its copy."""

import random
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from resumable.distributed.process_group import World
from resumable.errors import ResumableError, UnstorableState
from resumable.lifecycle.state.buffers import assign
from resumable.storage.bundle.reader import Bundle
from resumable.storage.bundle.state_tree import Place, digest

_FILLABLE = (dict, list, set, deque, torch.Tensor, np.ndarray)
_DEEPEST = 20
_GET_AND_SET = (torch.Generator, np.random.RandomState)
_GENERATORS = (*_GET_AND_SET, np.random.Generator, random.Random)


class Tracked:
    def __init__(self, name: str, value: Any, per_rank: bool | None) -> None:
        """With `per_rank` None, the ranks' copies are compared at each save, and stored apart only if they differ."""
        self.name, self.value, self.per_rank = name, value, per_rank
        if isinstance(self.value, torch.optim.Optimizer):
            raise ResumableError(
                f"{self.name!r} is an optimizer. Build it through run.prepare, which saves it too.",
                kind="tracked_optimizer",
            )
        stateful = hasattr(self.value, "state_dict") and hasattr(self.value, "load_state_dict")
        if not stateful and not isinstance(self.value, (*_FILLABLE, *_GENERATORS)):
            raise UnstorableState(
                f"{self.name!r} is a {type(self.value).__name__}, which cannot be restored in place. Give it "
                "state_dict and load_state_dict, or track a dict, list, set, deque, tensor, array or random generator."
            )

        self.key, self._members_key = f"tracked.{name}", f"members.{name}"
        self.note_members()

    def note_members(self) -> None:
        """The user may hold on to what a container holds now, as with the tensors of a state dict."""
        self._members = dict(_members(self.value))

    def entries(self) -> dict[str, tuple[Any, bool | None]]:
        """For a bundle: the state, and which members have been changed in place and not replaced."""
        same = [place for place, member in _members(self.value) if self._members.get(place) is member]
        return {self.key: (self.state(), self.per_rank)} | ({self._members_key: (same, None)} if self._members else {})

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
            same = locate(bundle, self._members_key, world.rank)
            self._load(bundle.load(*place, accelerator=world.device), set(bundle.load(*same) if same else ()))

    def _load(self, state: Any, same: set[Place]) -> None:
        value = self.value
        if hasattr(value, "load_state_dict"):
            value.load_state_dict(state)
        elif isinstance(value, np.random.Generator):
            value.bit_generator.state = state
        elif isinstance(value, random.Random):
            value.setstate(state)
        elif isinstance(value, _GET_AND_SET):
            value.set_state(state)
        else:
            self._fill(value, state, (), same & self._members.keys())

    def _fill(self, live: Any, state: Any, place: Place, same: set[Place]) -> None:
        for key, item in _items(state):
            if (inner := (*place, key)) in same:
                self._fill(self._members[inner], item, inner, same)
                state[key] = self._members[inner]
        if isinstance(live, torch.Tensor):
            assign(live, state)
        elif isinstance(live, np.ndarray):
            live[...] = state
        else:
            live.clear()
            live.extend(state) if isinstance(live, list | deque) else live.update(state)


def _items(value: Any) -> list[tuple[Any, Any]]:
    return list(value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ())


def _members(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    for key, item in _items(value) if len(place) < _DEEPEST else ():
        if isinstance(item, _FILLABLE):
            yield (*place, key), item
            yield from _members(item, (*place, key))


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
