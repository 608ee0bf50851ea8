"""The state that forward passes keep outside the state dicts: in models' plain attributes, and in the loss."""

import argparse
import inspect
import types
from collections.abc import Mapping, Set
from typing import Any

from torch import nn

from resumable.distributed.process_group import World
from resumable.lifecycle.state.found.inventory import Inventory, without
from resumable.lifecycle.state.found.part import Found, lost_warnings, summary
from resumable.lifecycle.state.model_state import plain_name
from resumable.objects.baseline import Baseline
from resumable.objects.changes import ChangeApplier, ChangePacker
from resumable.objects.kinds import Kind
from resumable.objects.slots import forward_hooks
from resumable.objects.snapshot import LONGEST_COPIED, Roots, Snapshot
from resumable.objects.walk import Scope


class ForwardState:
    """The models, and the functions that the run calls with them.

    Args:
        inventory: What the run keeps in other ways.
        world: The ranks.

    Attributes:
        roots: The models and the loss, each after its path.
    """

    def __init__(self, inventory: Inventory, world: World) -> None:
        self.baseline = Baseline()
        self._inventory = inventory
        self._world = world
        self.roots: Roots = []
        self._first_layers: dict[int, nn.Module] = {}

    def add_model(self, name: str, model: nn.Module) -> None:
        """Take in a prepared `model` under its `name`."""
        self.roots.append((name, model))
        scope = self._scope()
        self.baseline.add(name, model, scope, keeps_constants=True)
        if self._inventory.models.states[name].shards:
            return  # A sharded engine keeps attributes of its own on the parameters.
        for key, parameter in model.named_parameters():
            attributes = argparse.Namespace()
            attributes.__dict__ = vars(parameter)
            self.roots.append((f"{name}.{plain_name(key)}", attributes))
            self.baseline.add(f"{name}.{plain_name(key)}", attributes, scope)

    def begin_steps(self, loss: Any, callbacks: Mapping[str, Any], loop: types.FrameType | None) -> None:
        """Take in the rest of the user's code.

        Args:
            loss: The loss, if the run is given one.
            callbacks: By name, the functions that are called with a validation's results.
            loop: Where the script goes through the steps itself.
        """
        self._first_layers = {id(layer): layer for layer in self._inventory.modules().values()}
        if loss is not None:
            self.roots.append(("loss", loss))
        if loop:
            self.baseline.code.add_frame(loop)
        scope = self._scope()
        functions = {"loss": loss, **callbacks}
        for name, state in self._inventory.models.states.items():
            for path, layer in state.model.named_modules(prefix=name):
                functions |= {f"{plain_name(path)}.{key}": hook for key, hook in forward_hooks(layer).items()}
        for name, function in functions.items():
            self.baseline.add(name, function, scope, may_hold_data=True)
        self.baseline.begin_steps(scope)

    def snapshot(self) -> Snapshot:
        """Make a snapshot of the models and the loss, which is still to be taken."""
        return Snapshot(lambda: (self.roots, self._scope(longest=LONGEST_COPIED)))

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
        # A layer that the loop has put in would, by its name, stand for the one that it has replaced.
        layers = self._inventory.modules().values()
        new_layers = [each for each in layers if id(each) not in self._first_layers and not each.state_dict()]
        packer = self.baseline.packer(without(kept, own_modules + new_layers))
        for node in self.baseline.nodes:
            is_used_up = inspect.isgenerator(node.value) and node.value.gi_frame is None
            if node.kind is Kind.ITERATOR and not is_used_up and self.baseline.code.draws_from(node.name):
                packer.findings.unstorable[node.path] = f"running iterator ({type(node.value).__name__})"
        constants = self.baseline.constants(packer.changes)
        stored = packer.packed() | {"constants": constants} if constants or not packer.is_empty else {}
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

    def _scope(self, **options: Any) -> Scope:
        inventory = self._inventory
        prepared = set(map(id, inventory.modules().values()))
        return inventory.scope(inventory.all_but_modules(), prepared=prepared, **options)
