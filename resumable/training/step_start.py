"""The run's models and objects as they were when the step in progress began, for a save after an error."""

import contextlib
from collections.abc import Iterator, Sequence, Set
from typing import Any

from resumable.lifecycle.state.found.inventory import without
from resumable.lifecycle.state.model_mark import ModelMark, scheduler_parts
from resumable.objects.copies import version_of
from resumable.objects.rewind_point import RewindPoint, data_scope
from resumable.objects.snapshot import Roots
from resumable.objects.walk import Scope
from resumable.storage.bundle.reader import Bundle
from resumable.storage.provider import StateProvider
from resumable.training.training_setup import TrainingSetup


class StepStart(StateProvider):
    """Takes half a step back. It has no state of its own: the other providers capture what it has rewound.

    Args:
        setup: The models, their engine and the tracked objects, once they have been restored.
        samplers: The training sampler, if it is the user's own, which a step may change.
    """

    def __init__(self, setup: TrainingSetup, samplers: Sequence[Any]) -> None:
        self._setup = setup
        self._inventory = setup.found.inventory
        self._samplers = samplers
        self._is_shared = setup.world.size > 1
        self._has_engine_begun = False
        self._begin_anew()

    def restore(self, checkpoint: Bundle, changed: Set[str]) -> None:
        """Forget all copies, as torch does not count the writes that a `checkpoint` makes, whatever has `changed`."""
        self._begin_anew()

    def mark(self) -> None:
        """Note how all is between two steps. The engine copies the buffers itself, when the next begins."""
        for point in self._points:
            point.take()
        self._models.take()
        self._has_engine_begun = False
        if self._is_shared:
            self._scratch = self._present_scratch()

    def begin_step(self) -> None:
        """Note that the engine has begun a step, which its `roll_back` takes back."""
        self._has_engine_begun = True

    @contextlib.contextmanager
    def updating(self, is_revocable: bool) -> Iterator[None]:
        """Surround an update. Unless it `is_revocable`, the caller gives up the mark before any weight changes."""
        self._models.end_trial()
        with self._models.changing_weights() if is_revocable else contextlib.nullcontext():
            yield

    def changing_weights(self) -> contextlib.AbstractContextManager[None]:
        """Return a context after which the weights are as at the mark, such as a validation with other weights."""
        return self._models.changing_weights()

    def rewind(self, undo: contextlib.ExitStack) -> None:
        """Go back to the mark. Attributes and tracked objects get their present values again when `undo` is closed."""
        self._models.rewind(undo)
        for point in self._points:
            point.rewind(undo)
        if self._has_engine_begun:
            with self.changing_weights():
                self._setup.engine.roll_back()

    def has_own_changes(self) -> bool:
        """Whether this rank's attributes, tracked objects or unshared buffers may have changed since the mark."""
        return self._present_scratch() != self._scratch or self._points[0].has_changed()

    def _begin_anew(self) -> None:
        setup = self._setup
        trusts_versions = not setup.found.forward.baseline.code.may_write_uncounted()
        schedulers = [part for schedule in setup.schedules for part in scheduler_parts(schedule.scheduler)]
        self._models = ModelMark([setup.engine.models], [setup.engine.precision, *schedulers], trusts_versions)
        trusts_versions &= not setup.engine.is_rank_independent  # That engine writes rank 0's values to attributes.
        self._points = [RewindPoint(self._survey, trusts_versions)]
        data = [(tracked.name, tracked.value) for tracked in setup.tracked if tracked.is_data_set]
        data += [("sampler", sampler) for sampler in self._samplers]
        if data:
            scope = data_scope(self._inventory.scope(self._elsewhere_but([value for _, value in data])))
            self._points.append(RewindPoint(lambda: (data, scope), trusts_versions))

    def _survey(self) -> tuple[Roots, Scope]:
        self._models.look_again()
        self._scratch_slots = [
            slot for state in self._inventory.models.states.values() for slot in state.scratch_slots()
        ]
        tracked = [(each.name, each.value) for each in self._setup.tracked]
        prepared = set(map(id, self._inventory.modules().values()))
        elsewhere = self._elsewhere_but(list(self._inventory.tracked.values()))
        return [*self._setup.found.forward.roots, *tracked], self._inventory.scope(elsewhere, prepared=prepared)

    def _elsewhere_but(self, things: list[Any]) -> dict[str, Any]:
        return without(self._inventory.all_but_modules(), things)

    def _present_scratch(self) -> list[tuple[int, int | None]]:
        buffers = [module._buffers.get(name) for module, name in self._scratch_slots]
        return [(id(buffer), version_of(buffer)) for buffer in buffers]
