"""A script's objects as they were when the step in progress began, for a save after an error."""

import contextlib
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from resumable.errors import StateGone
from resumable.lifecycle.state.buffers import BufferCopy
from resumable.lifecycle.state.model_mark import ModelMark, scheduler_parts
from resumable.lifecycle.state.optimizer_state import wrapped_optimizers
from resumable.lifecycle.state.script.gradient_mark import GradientMark
from resumable.lifecycle.state.script.group import Group
from resumable.objects.known_code import KnownCode, Use, uses_in
from resumable.objects.ownership import package_of
from resumable.objects.rewind_point import RewindPoint, data_scope
from resumable.objects.snapshot import Roots
from resumable.objects.walk import Scope


class ScriptMark:
    """Takes half a step of the script's back.

    Args:
        groups: The script's objects, outermost first.
        code: The script's.

    Attributes:
        groups: Those that it was made for.
    """

    def __init__(self, groups: Sequence[Group], code: KnownCode) -> None:
        self.groups = list(groups)
        found = [group.found for group in groups]
        optimizers = [optimizer for each in found for optimizer in each.optimizers.values()]
        # From the id of an optimizer, or of one that it wraps, to its own.
        self._optimizers = {id(level): id(each) for each in optimizers for level in wrapped_optimizers(each)}
        self._not_updated: set[int] = set()
        self._scalers = [scaler for each in found for scaler in each.scalers.values()]
        self._variables = types.SimpleNamespace()
        self._has_updated = False

        self._reads_gradients = any(Use.READ in uses_in(each, "grad") for each, _ in code.users_code())
        trusts_versions = not code.may_write_uncounted()
        self._models = ModelMark([group.models for group in groups], _holders_in(groups), trusts_versions)
        self._points = [RewindPoint(self._survey, trusts_versions)]
        if data := [root for group in groups for root in group.data_roots]:
            scope = data_scope(self._scope())
            self._points.append(RewindPoint(lambda: (data, scope), trusts_versions))

    def take(self, values: Mapping[str, Any]) -> None:
        """Note how all is now, with some further `values` by name, which the groups may not have."""
        variables = vars(self._variables)
        variables.clear()
        variables.update(values)
        for number, scaler in enumerate(self._scalers):
            variables[f"scale{number}"] = scaler._scale
            variables[f"growth{number}"] = scaler._growth_tracker
        for point in self._points:
            point.take()
        self._models.take()
        self._buffers.take()
        self._gradients.take(may_be_pending=not self._has_updated or bool(self._not_updated))
        self._not_updated = set(self._optimizers.values())
        self._has_updated = False

    def before_optimizer_step(self, optimizer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """As torch's hook, note that an `optimizer` is called with some `arguments` and `keywords`."""
        if id(optimizer) not in self._optimizers:
            return None
        self._not_updated.discard(self._optimizers[id(optimizer)])
        closure = keywords.get("closure") or next(iter(arguments[1:]), None)
        if not (callable(closure) and package_of(type(optimizer)) == "torch"):
            self._note_update()
            return None
        # Lightning runs the forward and backward passes in a closure, which torch's optimizers call first.
        return (optimizer,), {**keywords, "closure": self._followed_by_update(closure)}

    def rewind(self, undo: contextlib.ExitStack) -> None:
        """Go back to the last `take`, until `undo` is closed. Raises StateGone if that cannot be done."""
        if self._has_updated:
            raise StateGone("the optimizer had begun its update")
        self._models.rewind(undo)
        self._gradients.rewind(undo)
        for point in self._points:
            point.rewind(undo)
        present = self._new_buffer_copy()
        present.take()
        undo.callback(present.put_back)
        self._buffers.put_back()

    def _note_update(self) -> None:
        self._has_updated = True
        self._models.end_trial()

    def _followed_by_update(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def evaluate() -> Any:
            loss = closure()
            self._note_update()
            return loss

        return evaluate

    def _survey(self) -> tuple[Roots, Scope]:
        self._models.look_again()
        self._buffers = self._new_buffer_copy()
        loose = [tensor for group in self.groups for tensor in group.loose_leaves().values()]
        self._gradients = GradientMark(self._models.parameters + loose, self._reads_gradients)
        roots = [root for group in self.groups for root in group.other_roots]
        return [*roots, ("the script", self._variables)], self._scope()

    def _new_buffer_copy(self) -> BufferCopy:
        return BufferCopy(model for group in self.groups for model in group.models.modules)

    def _scope(self) -> Scope:
        return Scope(
            elsewhere={*self.groups[0].older, *(each for group in self.groups for each in group.kept_ids())},
            prepared={each for group in self.groups for each in group.layer_ids()},
            patterns=self.groups[0].patterns,
        )


def _holders_in(groups: Sequence[Group]) -> list[Any]:
    holders = []
    for found in (group.found for group in groups):
        holders += [part for scheduler in found.schedulers.values() for part in scheduler_parts(scheduler)]
        holders += found.ddp_wrappers.values()
        holders += [part for each in found.accelerators.values() for part in (each, each.gradient_state)]
    return holders
