"""A tracked object's attributes: all of them if it has no state dict, and otherwise those that have changed."""

from collections.abc import Mapping, Set
from typing import Any

import torch

from resumable.lifecycle.state.found.inventory import Inventory, without
from resumable.lifecycle.state.found.part import Found, lost_warnings
from resumable.lifecycle.state.tracked import Tracked
from resumable.objects.baseline import Baseline


class TrackedState:
    """What a tracked object does not declare.

    Args:
        tracked: The object, before anything is restored.
        inventory: What the run keeps in other ways.
    """

    def __init__(self, tracked: Tracked, inventory: Inventory) -> None:
        self._tracked = tracked
        self._inventory = inventory
        self._baseline = Baseline()
        scope = inventory.scope(self._elsewhere(inventory.everything()), longest=None, enters_data=tracked.is_data_set)
        self._baseline.add(tracked.name, tracked.value, scope)

    def find(self, kept: Mapping[str, Any]) -> Found:
        """The object's state, apart from what it declares and what is `kept` in another way."""
        is_declared = self._tracked.is_declared()
        if is_declared and not self._tracked.has_state_dict:
            return Found()  # A container or a generator is stored as it is.
        packer = self._baseline.packer(self._elsewhere(kept), is_whole=not is_declared)
        packer.findings.saved.clear()  # The user knows.
        if is_declared:
            packer.findings.unstorable.clear()  # Its state dict may stand for them.
        return Found(packer.packed() if packer.changes else {}, packer.findings)

    def restore(self, stored: Mapping[str, Any], changed: Set[str]) -> list[str]:
        """Put back what was `stored`, whatever has `changed`."""
        elsewhere = self._elsewhere(self._inventory.everything())
        return lost_warnings(self._baseline.restore(stored, elsewhere, self._inventory.models.world.device).lost)

    def _elsewhere(self, kept: Mapping[str, Any]) -> dict[str, Any]:
        value = self._tracked.value
        elsewhere = without(kept, [value, *self._tracked.members().values()])
        if isinstance(value, torch.nn.Module):  # Its weights need not be searched for changes.
            entries = value.state_dict(keep_vars=True).items()
            elsewhere |= {f"declared {key}": each for key, each in entries if isinstance(each, torch.Tensor)}
        return elsewhere
