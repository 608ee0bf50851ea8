"""The state that forward passes keep outside the state dicts: in models' plain attributes, and in the loss."""

import inspect
import types
from collections.abc import Mapping, Set
from typing import Any

from torch import nn

from resumable.distributed.process_group import World
from resumable.lifecycle.state.found.inventory import Inventory, without
from resumable.lifecycle.state.found.part import Found, lost_warnings, summary
from resumable.objects.baseline import Baseline
from resumable.objects.changes import ChangeApplier, ChangePacker
from resumable.objects.kinds import Kind
from resumable.objects.snapshot import Roots, Snapshot
from resumable.objects.walk import Scope


class ForwardState:
    """The models, and the functions that the run calls with them.

    Args:
        inventory: What the run keeps in other ways.
        world: The ranks.
    """

    def __init__(self, inventory: Inventory, world: World) -> None:
        self.baseline = Baseline()
        self._inventory = inventory
        self._world = world
        self._roots: Roots = []

    def add_model(self, name: str, model: nn.Module) -> None:
        """Take in a prepared `model` under its `name`."""
        self._roots.append((name, model))
        self.baseline.add(name, model, self._scope(), keeps_constants=True)

    def begin_steps(self, loss: Any, callbacks: Mapping[str, Any], loop: types.FrameType | None) -> None:
        """Take in the rest of the user's code.

        Args:
            loss: The loss, if the run is given one.
            callbacks: By name, the functions that are called with a validation's results.
            loop: Where the script goes through the steps itself.
        """
        if loss is not None:
            self._roots.append(("loss", loss))
        for name, function in {"loss": loss, **callbacks}.items():
            self.baseline.add(name, function, self._scope())
        if loop:
            self.baseline.code.add_frame(loop)
        self.baseline.begin_steps()

    def snapshot(self) -> Snapshot:
        """Make a snapshot of the models and the loss, which is still to be taken."""
        return Snapshot(lambda: (self._roots, self._scope()))

    def take_from_first(self, snapshot: Snapshot) -> None:
        """Make rank 0's changes since `snapshot` on every rank, in place of their own. Every rank calls it."""
        world = self._world
        if world.size == 1:
            return
        changed = snapshot.changed_copies()
        if not any(world.share(len(changed))):
            return
        known = {node.path: node.value for node in snapshot.nodes if node.kind is not Kind.TUPLE}
        known |= self._inventory.all_but_modules()

        def pack() -> dict[str, Any]:
            packer = ChangePacker(known, self.baseline.code, self.baseline.first_hook)
            for copy in changed:
                packer.add(copy)
            return packer.packed()

        packed = world.on_first(pack)
        if world.rank > 0:
            snapshot.put_back()
            packed["blocks"] = [block if block.is_cpu else block.to(world.device) for block in packed["blocks"]]
            ChangeApplier(packed, known, self.baseline.code, world.device).apply(packed["changes"], snapshot.nodes)

    def find(self, kept: Mapping[str, Any]) -> Found:
        """What has changed, apart from what is `kept` in another way, and the models' constants."""
        own_modules = [node.value for node in self.baseline.nodes if isinstance(node.value, nn.Module)]
        packer = self.baseline.packer(without(kept, own_modules))
        for node in self.baseline.nodes:
            is_used_up = inspect.isgenerator(node.value) and node.value.gi_frame is None
            if node.kind is Kind.ITERATOR and not is_used_up and not self.baseline.code.is_only_written(node.name):
                packer.findings.unstorable[node.path] = f"running iterator ({type(node.value).__name__})"
        constants = self.baseline.constants(packer.changes)
        stored = packer.packed() | {"constants": constants} if packer.changes or constants else {}
        return Found(stored, packer.findings)

    def restore(self, stored: Mapping[str, Any], changed: Set[str]) -> list[str]:
        """Put back what was `stored`. If any setting has `changed`, the script's own constants stay."""
        applier = self.baseline.restore(stored, self._inventory.all_but_modules(), self._world.device)
        warnings = lost_warnings(applier.lost)
        restored, too_large = ([], []) if changed else self.baseline.restore_constants(stored["constants"])
        if restored:
            warnings.append(
                f"The script has built {summary(restored)} with other values than before, so the run takes the saved "
                "ones. To use the new ones, name them in Run(leave_out=[...])."
            )
        if too_large:
            warnings.append(
                f"NOT EXACT: the script has built {summary(too_large)} with other values than before. Build the model "
                "inside the run, where the seed governs it, or make the tensor a buffer."
            )
        return warnings

    def _scope(self) -> Scope:
        inventory = self._inventory
        prepared = set(map(id, inventory.modules().values()))
        return inventory.scope(inventory.all_but_modules(), prepared=prepared)
