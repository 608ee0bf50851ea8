"""The user's own state: what `run.track` accepts, and how it is restored in place."""

from collections import deque
from collections.abc import Iterator, Set
from typing import Any

import numpy as np
import torch

from resumable.distributed.process_group import World
from resumable.errors import ResumableError, UnstorableState
from resumable.objects import generators
from resumable.objects.copies import assign
from resumable.objects.kinds import Kind, kind_of
from resumable.storage.bundle.reader import Bundle
from resumable.storage.bundle.state_tree import Place, digest, is_storable
from resumable.storage.plain_values import Settings
from resumable.storage.provider import Change, RankCopy, State, StateProvider, find_copy

_FILLABLE = (dict, list, set, deque, torch.Tensor, np.ndarray)
_DEEPEST = 20
_CHANGEABLE = (Kind.CONTAINER, Kind.TENSOR, Kind.ARRAY, Kind.GENERATOR, Kind.OBJECT)


class TrackedObjects(StateProvider):
    """All the objects that the user has tracked.

    Args:
        world: The ranks, each of which has its own copy of them.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._objects: dict[str, Tracked] = {}

    def __iter__(self) -> Iterator["Tracked"]:
        return iter(self._objects.values())

    def add(self, name: str, value: Any, per_rank: bool | None) -> "Tracked":
        """Begin to track an object.

        Args:
            name: One that no other has.
            value: The object.
            per_rank: Whether the ranks' copies differ, or None to compare them at each save.
        """
        if name in self._objects:
            raise ResumableError(f"{name!r} is tracked already. Give each thing its own name.", kind="tracked_twice")
        self._objects[name] = Tracked(name, value, per_rank)
        return self._objects[name]

    def note_members(self) -> None:
        """Note what the containers hold now, which the user may hold on to, as with the tensors of a state dict."""
        for tracked in self._objects.values():
            tracked.note_members()

    def digest(self) -> str:
        """A hash of all their declared state, to see whether some code has changed it."""
        return digest([tracked.state() for tracked in self if tracked.is_declared()])

    def settings(self) -> Settings:
        """The objects' names."""
        return {tracked.key: True for tracked in self._objects.values()}

    def compare(self, saved: Settings, present: Settings, checkpoint: Bundle | None) -> dict[str, Change]:
        """If the ranks' copies in `checkpoint` differ, add the number of ranks to `saved` and `present`."""
        if checkpoint and any(key.startswith("tracked.") for key in checkpoint.keys("ranks", "0")):
            saved["ranks"] = checkpoint.manifest.info["environment"]["ranks"]
            present["ranks"] = self._world.size
        return {}

    def capture(self) -> State:
        """This rank's copy of each object."""
        return State(copies={key: copy for tracked in self._objects.values() for key, copy in tracked.copies()})

    def capture_own(self) -> State:
        """The same, but for those that the user has declared equal on all ranks."""
        own = [tracked for tracked in self if tracked.may_differ_by_rank]
        return State(copies={key: copy for tracked in own for key, copy in tracked.copies()})

    def restore(self, checkpoint: Bundle, changed: Set[str]) -> None:
        """Fill each object in place from `checkpoint`, whatever has `changed`."""
        for tracked in self._objects.values():
            tracked.restore(checkpoint, self._world)


class Tracked:
    """One tracked object, and the state that it declares. All else in it is among the found state.

    Args:
        name: The user's name for it.
        value: The object.
        per_rank: Whether the ranks' copies differ, or None to compare them at each save.
    """

    def __init__(self, name: str, value: Any, per_rank: bool | None) -> None:
        if isinstance(value, torch.optim.Optimizer):
            raise ResumableError(
                f"{name!r} is an optimizer. Build it through run.prepare, which saves it too.", kind="tracked_optimizer"
            )
        self.has_state_dict = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
        self.is_data_set = isinstance(value, torch.utils.data.Dataset)
        if not (self.has_state_dict or kind_of(value) in _CHANGEABLE):
            raise UnstorableState(
                f"{name!r} is a {type(value).__name__}, which cannot be restored in place. Track a dict or an object "
                "that holds it, or give it state_dict and load_state_dict."
            )
        self.name = name
        self.key = f"tracked.{name}"
        self.value = value
        self._members_key = f"members.{name}"
        self._per_rank = per_rank
        self.may_differ_by_rank = per_rank is not False
        self.note_members()

    def note_members(self) -> None:
        """Note the containers and tensors that it holds now."""
        self._members = dict(_members(self.value))

    def members(self) -> dict[Place, Any]:
        """Those that `note_members` has found, by their places."""
        return self._members

    def is_declared(self) -> bool:
        """Whether it is plain data, or has a state dict that is."""
        return is_storable(self.state())

    def copies(self) -> Iterator[tuple[str, RankCopy]]:
        """The declared state, and which members have been changed in place and not replaced."""
        state = self.state()
        if not is_storable(state):
            return
        yield self.key, RankCopy(state, self._per_rank)
        if self._members:
            unreplaced = [place for place, member in _members(self.value) if self._members.get(place) is member]
            yield self._members_key, RankCopy(unreplaced)

    def state(self) -> Any:
        """What it declares. For an object with no state dict, that is the object itself."""
        value = self.value
        if self.has_state_dict:
            return value.state_dict()
        if isinstance(value, np.random.RandomState):
            return value.get_state()  # As a tuple, which is how format 1 has it.
        return generators.state_of(value) if kind_of(value) is Kind.GENERATOR else value

    def restore(self, checkpoint: Bundle, world: World) -> None:
        """Load the declared state that `checkpoint` has for this rank of the `world`, if it has any."""
        if not (where := find_copy(checkpoint, self.key, world.rank)):
            return
        state = checkpoint.load(*where, accelerator=world.device)
        value = self.value
        if self.has_state_dict:
            value.load_state_dict(state)
        elif kind_of(value) is Kind.GENERATOR:
            generators.set_state(value, state)
        else:
            where_members = find_copy(checkpoint, self._members_key, world.rank)
            unreplaced = set(checkpoint.load(*where_members)) if where_members else set()
            self._fill(value, state, (), unreplaced & self._members.keys())

    def _fill(self, live: Any, state: Any, place: Place, unreplaced: set[Place]) -> None:
        for key, item in _items(state):
            inner = (*place, key)
            if inner in unreplaced:
                self._fill(self._members[inner], item, inner, unreplaced)
                state[key] = self._members[inner]
        if isinstance(live, torch.Tensor):
            assign(live, state)
        elif isinstance(live, np.ndarray):
            live[...] = state
        elif isinstance(live, list | deque):
            live.clear()
            live.extend(state)
        else:
            live.clear()
            live.update(state)


def _items(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list) else []


def _members(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """The containers, tensors and arrays inside `value`, each with its place."""
    if len(place) >= _DEEPEST:
        return
    for key, item in _items(value):
        if isinstance(item, _FILLABLE):
            yield (*place, key), item
            yield from _members(item, (*place, key))
