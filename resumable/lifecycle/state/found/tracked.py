"""A tracked object's attributes: all of them if it has no state dict, and otherwise those that have changed."""

from collections.abc import Mapping, Set
from typing import Any

import torch

from resumable.lifecycle.state.found.inventory import Inventory, without
from resumable.lifecycle.state.found.part import Found, lost_warnings
from resumable.lifecycle.state.tracked import Tracked
from resumable.objects.baseline import Baseline
from resumable.objects.copies import ABSENT
from resumable.objects.kinds import is_metric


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
        if self._tracked.has_state_dict:
            packer.findings.unstorable.clear()  # Its state dict may stand for them.
        stored = {}
        if (
            self._tracked.has_state_dict and not is_declared
        ):  # It holds objects, so a checkpoint cannot take it as it is.
            packed = packer.pack_value(f"{self._tracked.name}.state_dict()", self._tracked.state())
            stored = {} if packed is ABSENT else {"state_dict": packed}
        return Found(packer.packed() | stored if packer.changes or stored else {}, packer.findings)

    def restore(self, stored: Mapping[str, Any], changed: Set[str]) -> list[str]:
        """Put back what was `stored`, whatever has `changed`."""
        elsewhere = self._elsewhere(self._inventory.everything())
        device = self._inventory.models.world.device
        if "state_dict" in stored:
            applier = self._baseline.restore({**stored, "changes": {}}, elsewhere, device)
            if (state := applier.unpack_value(self._tracked.name, stored["state_dict"])) is not ABSENT:
                self._tracked.value.load_state_dict(state)
        return lost_warnings(self._baseline.restore(stored, elsewhere, device).lost)

    @property
    def may_differ_by_rank(self) -> bool:
        """False if the user has said that all ranks hold the same."""
        return self._tracked.may_differ_by_rank

    @property
    def is_all_state(self) -> bool:
        """Whether what is found in it is surely state. Beside a state dict, it is mostly timings and caches."""
        return is_metric(self._tracked.value) or not self._tracked.is_declared()

    def _elsewhere(self, kept: Mapping[str, Any]) -> dict[str, Any]:
        value = self._tracked.value
        elsewhere = without(kept, [value, *self._tracked.members().values()])
        if isinstance(value, torch.nn.Module):  # Its weights need not be searched for changes.
            entries = value.state_dict(keep_vars=True).items()
            elsewhere |= {f"declared {key}": each for key, each in entries if isinstance(each, torch.Tensor)}
        return elsewhere
