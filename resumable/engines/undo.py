"""Undoing an optimizer's step, for a training step that is rolled back after one of its updates."""

from collections.abc import Callable

from torch.optim import Optimizer

from resumable.lifecycle.state.optimizer_state import copy_weights, parameters_of
from resumable.objects.snapshot import Snapshot
from resumable.objects.walk import Scope


def make_undo(optimizer: Optimizer) -> Callable[[], None]:
    """Copy the optimizer's weights and all that it holds, and return a function that puts them back."""
    put_back_weights = copy_weights(optimizer)
    scope = Scope(elsewhere=set(map(id, parameters_of(optimizer))), longest=None, follows_code=False)
    snapshot = Snapshot(lambda: ([("optimizer", optimizer)], scope), is_thorough=True)
    snapshot.take()

    def undo() -> None:
        put_back_weights()
        snapshot.put_back()

    return undo
