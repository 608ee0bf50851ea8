"""All of a run's undeclared state, as one part of its checkpoints."""

import types
from collections.abc import Mapping, Sequence, Set
from typing import Any

import torch

from resumable.distributed.process_group import agreed
from resumable.errors import UnstorableState
from resumable.lifecycle.lifecycle import Lifecycle
from resumable.lifecycle.state.found.forward import ForwardState
from resumable.lifecycle.state.found.inventory import Inventory
from resumable.lifecycle.state.found.optimizers import OptimizerState, SchedulerState
from resumable.lifecycle.state.found.part import Found, Part, summary
from resumable.lifecycle.state.found.tracked import TrackedState
from resumable.lifecycle.state.models import Models
from resumable.lifecycle.state.schedules import Schedules
from resumable.lifecycle.state.tracked import Tracked
from resumable.storage.bundle.content_hash import state_hash
from resumable.storage.bundle.reader import Bundle
from resumable.storage.plain_values import Settings
from resumable.storage.provider import Change, State, StateProvider

# Below it come a rank and a part's name. A rank whose part equals rank 0's stores none.
KEY = "found.state"
_FORWARD = "forward passes"


class FoundState(StateProvider):
    """Finds, saves and restores what changes in the objects that a run knows. Restore it after all else.

    Args:
        lifecycle: For the ranks, and to tell the user what was found.
        models: The models and their optimizers.
        schedules: The schedulers.
        patterns: The paths that the user has left out.

    Attributes:
        forward: The part for the models and the loss.
    """

    def __init__(self, lifecycle: Lifecycle, models: Models, schedules: Schedules, patterns: Sequence[str]) -> None:
        self.inventory = Inventory(models, schedules, patterns)
        self.forward = ForwardState(self.inventory, lifecycle.world)
        self._notes: list[str] = []
        self._lifecycle = lifecycle
        self._world = lifecycle.world
        self._schedules = schedules
        self._optimizers: dict[str, OptimizerState] = {}
        self._tracked: dict[str, TrackedState] = {}
        self._others: dict[str, Part] = {_FORWARD: self.forward}
        self._to_write: dict[str, Any] = {}
        self._has_told = False
        self._complained_of: set[str] = set()

    def add_model(self, name: str, optimizers: Sequence[str]) -> None:
        """Take in the model that has just been prepared under a `name`, and its `optimizers` by their names."""
        self.forward.add_model(name, self.inventory.models.states[name].model)
        self._optimizers |= {each: OptimizerState(each, self.inventory) for each in optimizers}

    def add_tracked(self, tracked: Tracked) -> None:
        """Take in an object that is now `tracked`."""
        self.inventory.tracked[tracked.key] = tracked.value
        self._tracked[tracked.key] = TrackedState(tracked, self.inventory)

    def restore_tracked(self, tracked: Tracked, checkpoint: Bundle) -> None:
        """Restore one `tracked` object from `checkpoint` ahead of the rest. What refers to the rest has to wait."""
        if stored := self._load(checkpoint, tracked.key):
            self._tracked[tracked.key].restore(stored, set())

    def begin_steps(self, loss: Any, callbacks: Mapping[str, Any], loop: types.FrameType | None) -> None:
        """Before anything is restored, take in the schedulers, the `loss`, the `callbacks` and the script's `loop`."""
        for schedule in self._schedules:
            if schedule.scheduler:
                self._others[schedule.scheduler_name] = SchedulerState(schedule, self.inventory)
        for optimizer in self._optimizers.values():
            optimizer.begin_steps()
        self.forward.begin_steps(loss, callbacks, loop)

    def hash_of_tracked(self, is_thorough: bool) -> str:
        """A hash of the tracked objects' undeclared state. Unless it `is_thorough`, only of what surely is state."""
        keys = [key for key, tracked in self._tracked.items() if is_thorough or tracked.is_all_state]
        kept = self.inventory.everything() if keys else {}
        return state_hash([self._tracked[key].find(kept).stored for key in keys])

    def check(self) -> None:
        """After the run's first update, refuse state that no checkpoint could hold. Every rank calls it."""
        saved, unstorable = self._pooled(self._find())
        if unstorable:
            raise agreed(UnstorableState(_cannot_store(unstorable)))
        self._tell(saved)

    def compare(self, saved: Settings, present: Settings, checkpoint: Bundle | None) -> dict[str, Change]:
        """Find the state in `checkpoint` that is tied to its ranks. Their number may go into `saved` and `present`."""
        if checkpoint:
            own = {key for rank in checkpoint.keys(KEY) if rank != "0" for key in checkpoint.keys(KEY, rank)}
            if any(tracked.is_all_state for key, tracked in self._tracked.items() if key in own):
                saved["ranks"] = checkpoint.manifest.info["environment"]["ranks"]
                present["ranks"] = self._world.size
        changes = {}
        for name, optimizer in self._optimizers.items():
            if not (checkpoint and name in checkpoint.keys(KEY, "0")):
                continue
            layout = checkpoint.load(KEY, "0", name, "layout")
            is_same_sharing = layout == f"shared out on {self._world.size} ranks" and optimizer.layout == "whole"
            if layout not in (None, optimizer.layout) and not is_same_sharing:
                changes[f"{name}.state"] = Change(
                    f"{name} has state that was saved {layout}, and cannot be rearranged for this engine and "
                    f"{self._world.size} ranks, so that it starts afresh"
                )
        return changes

    def before_capture(self) -> None:
        """Look for state, and agree on which rank writes what."""
        found = self._find()
        self._to_write = {name: each.stored for name, each in found.items() if each.stored}
        if self._world.size > 1:
            hashes = {name: state_hash(stored) for name, stored in self._to_write.items()}
            first = self._world.on_first(lambda: hashes)
            if self._world.rank > 0:
                differing = [name for name in found if hashes.get(name) != first.get(name)]
                self._to_write = {name: found[name].stored for name in differing}
        saved, unstorable = self._pooled(found)
        if not self._lifecycle.progress.updates:
            return
        self._tell(saved)
        if new := {path: why for path, why in unstorable.items() if path not in self._complained_of}:
            self._complained_of.update(new)
            self._lifecycle.note(f"NOT EXACT: checkpoints go on without some state. {_cannot_store(new)}")

    def capture(self) -> State:
        """What this rank writes."""
        to_write = self._to_write
        self._to_write = {}
        return State(entries={KEY: {str(self._world.rank): to_write}} if to_write else {})

    def capture_own(self) -> State:
        """The parts that see this rank's batches. Optimizers and schedulers do the same on every rank."""
        tracked = {key: part for key, part in self._tracked.items() if part.may_differ_by_rank}
        return self._as_parts({**tracked, _FORWARD: self.forward})

    def capture_alone(self) -> State:
        """All the parts, as this rank has them."""
        return self._as_parts(self._parts())

    def restore(self, checkpoint: Bundle, changed: Set[str]) -> None:
        """Put each part back as in `checkpoint`, as far as it does not belong to `changed` settings."""
        self._has_told = True
        for name, part in self._parts().items():
            if stored := self._load(checkpoint, name):
                self._notes += part.restore(stored, changed)

    def notes(self) -> list[str]:
        """What could not be restored as it was."""
        return self._notes

    def _parts(self) -> dict[str, Part]:
        return {**self._tracked, **self._optimizers, **self._others}

    def _load(self, checkpoint: Bundle, name: str) -> Any:
        for rank in (str(self._world.rank), "0"):
            if name in checkpoint.keys(KEY, rank):
                return checkpoint.load(KEY, rank, name, accelerator=self._world.device)
        return None

    def _find(self) -> dict[str, Found]:
        return self._world.together(lambda: self._find_in(self._parts()))

    def _find_in(self, parts: Mapping[str, Part]) -> dict[str, Found]:
        kept = self.inventory.everything()
        with torch.no_grad():
            return {name: part.find(kept) for name, part in parts.items()}

    def _as_parts(self, parts: Mapping[str, Part]) -> State:
        return State(parts={KEY: {name: found.stored for name, found in self._find_in(parts).items()}})

    def _pooled(self, found: Mapping[str, Found]) -> tuple[list[str], dict[str, str]]:
        """The paths of what is saved, and of what cannot be, on any rank."""
        everyones = self._world.gather([each.findings for each in found.values()])
        findings = [each for theirs in everyones for each in theirs]
        unstorable = {path: why for each in findings for path, why in each.unstorable.items()}
        return [path for each in findings for path in each.saved], unstorable

    def _tell(self, saved: list[str]) -> None:
        if saved and not self._has_told:
            self._has_told = True
            self._lifecycle.launch.console.info(
                f"Checkpoints also hold {summary(saved)}, which training changes. Run(leave_out=[...]) leaves any out."
            )


def _cannot_store(unstorable: Mapping[str, str]) -> str:
    path, obstacle = next(iter(unstorable.items()))
    others = f" The same goes for {summary(list(unstorable)[1:])}." if len(unstorable) > 1 else ""
    return (
        f"{path} is or holds a {obstacle}, which cannot be stored without pickling.{others} Keep such state as "
        f"numbers, tensors, containers or objects of them. If training does not depend on it, pass "
        f'Run(leave_out=["{path}"]).'
    )
