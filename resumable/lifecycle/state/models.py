"""A run's models and their optimizers as state, by the plain models' names."""

import contextlib
from collections.abc import Set
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils._pytree import tree_map

from resumable.distributed.process_group import World
from resumable.errors import StateGone
from resumable.lifecycle.state.model_state import ModelState
from resumable.lifecycle.state.moving_average import MovingAverage, load_entries, own_entries
from resumable.lifecycle.state.optimizer_modes import in_evaluation_mode, with_modes
from resumable.lifecycle.state.optimizer_state import (
    add_later_groups,
    device_of,
    group_names,
    has_torchs_state_dict,
    load_optimizer,
    optimizer_state,
    parameters_of,
    storable_part,
    wrapped_optimizers,
)
from resumable.lifecycle.state.shares import own_share
from resumable.objects.ownership import package_of
from resumable.storage.bundle.content_hash import state_hash
from resumable.storage.bundle.reader import Bundle
from resumable.storage.bundle.state_tree import is_storable
from resumable.storage.plain_values import Settings
from resumable.storage.provider import Change, RankCopy, State, StateProvider, find_copy

# A model's name is a key at the top of a checkpoint and of the settings, beside these.
RESERVED_NAMES = {"run", "modes", "ranks", "local", "tracked", "members", "average", "optimizer", "scheduler"}
RESERVED_NAMES |= {"config", "train", "data"}


class Models(StateProvider):
    """Weights, buffers, moving averages and optimizer state, of which every rank holds the same whole copy.

    Args:
        world: The ranks.

    Attributes:
        rank_local: The optimizers whose state differed between the ranks at the last save, as they share out work.
    """

    def __init__(self, world: World) -> None:
        self.world = world
        self.states: dict[str, ModelState] = {}
        self.optimizers: dict[str, Optimizer] = {}
        self.averages: dict[str, MovingAverage] = {}
        self.rank_local: set[str] = set()

    def add(self, name: str, model: nn.Module, optimizers: dict[str, Optimizer]) -> None:
        """Take in a `model` that is ready on its device under a `name`, with its `optimizers` by their names."""
        self.states[name] = ModelState(model, self.world.device)
        self.states[name].note_scratch()
        self.optimizers.update(optimizers)

    @property
    def modules(self) -> list[nn.Module]:
        """The models themselves."""
        return [state.model for state in self.states.values()]

    def settings(self) -> Settings:
        """Shapes, frozen parameters and parameter groups."""
        settings: Settings = {}
        for name, state in self.states.items():
            settings[f"{name}.shapes"] = state.shapes
            settings[f"{name}.frozen"] = state.modes()["frozen"]
            if name in self.averages:
                settings[f"{name}.average"] = self.averages[name].decay
        names = self._parameter_names(as_prepared=True)
        for name, optimizer in self.optimizers.items():
            settings[f"{name}.groups"] = group_names(optimizer, names)
        return settings

    def describe(self) -> dict[str, Any]:
        """How many parameters each model has."""
        return {"models": {name: state.counts() for name, state in self.states.items()}}

    def compare(self, saved: Settings, present: Settings, checkpoint: Bundle | None) -> dict[str, Change]:
        """Add to `saved` and `present` the tensors that only the `checkpoint`, or only a model, has."""
        stored = checkpoint.keys() if checkpoint else []
        for name, state in self.states.items():
            # A difference in the parameters' shapes would say it all.
            if checkpoint and name in stored and saved.get(f"{name}.shapes") == present[f"{name}.shapes"]:
                saved[f"{name}.tensors"], present[f"{name}.tensors"] = state.unmatched(checkpoint, name)
        return {}

    def before_capture(self) -> None:
        """Agree on which rank writes what."""
        for state in self.states.values():
            state.share_out_writing(self.world)
        self.compare_ranks()

    def compare_ranks(self) -> None:
        """Find the optimizers that share out their work."""
        self.rank_local = {name for name, optimizer in self.optimizers.items() if self._differs_by_rank(optimizer)}

    def _differs_by_rank(self, optimizer: Optimizer) -> bool:
        is_sharded = any(state.shards for state in self.states.values())
        if self.world.size == 1 or is_sharded or package_of(type(optimizer)) == "torch":
            return False
        states = [getattr(each, "state", {}) for each in wrapped_optimizers(optimizer)]
        entries = [storable_part(entry) for state in states for entry in state.values()]
        return len(set(self.world.gather(state_hash(list(filter(is_storable, entries)))))) > 1

    def capture(self) -> State:
        """This rank's part of the models and the optimizers."""
        entries = self._weights() | self._capture_optimizers()
        if self.world.rank == 0:
            entries["modes"] = {name: state.modes() for name, state in self.states.items()}
        return State(entries=entries, copies={"local": self._changed_scratch()})

    def capture_own(self) -> State:
        """The buffers that the ranks do not share."""
        if self.rank_local:
            raise StateGone(f"the ranks share out the state of {min(self.rank_local)}")
        return State(copies={"local": self._changed_scratch()})

    def capture_alone(self) -> State:
        """All that this rank holds of the models and the optimizers, as if it were the only writer."""
        for state in self.states.values():
            state.writers = {}
        return self.capture()

    def _changed_scratch(self) -> RankCopy:
        """Buffers that no state dict holds may differ between the ranks. Mostly none has changed."""
        return RankCopy({name: buffers for name, state in self.states.items() if (buffers := state.changed_scratch())})

    def capture_weights(self) -> dict[str, Any]:
        """What this rank writes of the weights and their moving averages alone. Every rank calls it."""
        self.before_capture()
        return self._weights()

    def _weights(self) -> dict[str, Any]:
        weights = {}
        averages = {}
        for name, state in self.states.items():
            own = state.weights(self.world)
            if own or self.world.rank == 0:
                weights[name] = own
        validated = {name: average.weights(self.world) for name, average in self.averages.items()}
        for name, own in (validated | self._weights_in_evaluation_mode()).items():
            if own or self.world.rank == 0:
                averages[name] = own
        return {**weights, "average": averages} if averages else weights

    def _weights_in_evaluation_mode(self) -> dict[str, Any]:
        """Of each model with no moving average, those that an optimizer's `eval()` changes."""
        switched = self._switched_parameters()
        with contextlib.ExitStack() as modes:
            for optimizer in with_modes(self.optimizers.values()) if switched else ():
                modes.enter_context(in_evaluation_mode(optimizer))
            # Looked up again, as a switch may give a parameter other memory.
            copies = tree_map(torch.clone, self._switched_parameters())
        return {name: own_entries(self.states[name], values, self.world) for name, values in copies.items()}

    def _switched_parameters(self) -> dict[str, dict[str, torch.Tensor]]:
        optimizers = with_modes(self.optimizers.values())
        stepped = {each for optimizer in optimizers for each in parameters_of(optimizer) if not is_lazy(each)}
        switched = {}
        for name, state in self.states.items() if stepped else ():
            names = {fragment: key for key, fragment in state.fragments.items()} or state.first_names
            values = {key: each.detach() for each, key in names.items() if each in stepped and each.requires_grad}
            if values and name not in self.averages:
                switched[name] = values
        return switched

    def restore(self, checkpoint: Bundle, changed: Set[str]) -> None:
        """Load all that `checkpoint` has of these models, apart from what the `changed` settings replace."""
        stored = checkpoint.keys()
        local = checkpoint.load(*(find_copy(checkpoint, "local", self.world.rank) or ("ranks", "0", "local")))
        for name, state in self.states.items():
            if name not in stored:
                continue
            state.load_weights(checkpoint, name)
            if name in self.averages:
                self.averages[name].load(checkpoint, name)
            state.load_scratch(local.get(name, {}))
            if f"{name}.frozen" not in changed:
                state.load_modes(checkpoint.load("modes", name))
        for name, optimizer in self.optimizers.items():
            is_regrouped = f"{name}.groups" in changed
            if name in stored and changed.isdisjoint({f"{name}.class", f"{name}.state"}):
                self._restore_optimizer(optimizer, checkpoint, name, is_regrouped)
            elif name in stored and not is_regrouped:  # It starts afresh, on all that the old one trained.
                add_later_groups(optimizer, checkpoint.load(name, "members"), self._parameter_names())

    def load_validated_weights(self, checkpoint: Bundle) -> None:
        """Load only the weights of `checkpoint` that were validated: the moving average, where there is one."""
        for name, state in self.states.items():
            state.load_weights(checkpoint, name)
            if name in self.averages:
                self.averages[name].load(checkpoint, name)
                self.averages[name].put_in()
        for name, values in self._switched_parameters().items():
            load_entries(self.states[name], values, checkpoint, name)

    def _capture_optimizers(self) -> dict[str, Any]:
        names = self._parameter_names()
        writers: dict[str, int] = {}
        for state in self.states.values():
            writers |= {names[parameter]: state.writers.get(name, 0) for name, parameter in state.parameters().items()}
        if self.world.rank not in (0, *writers.values()):
            return {}

        captured = {}
        for name, optimizer in self.optimizers.items():
            packed = optimizer_state(optimizer, names)
            # All else is also among the found state, with which rank 0's files share these tensors.
            is_shared_out = has_torchs_state_dict(optimizer) and name not in self.rank_local
            shares = {
                parameter: self._share_of(
                    entries, packed["shapes"][parameter], writers.get(parameter, 0) if is_shared_out else 0
                )
                for parameter, entries in packed["state"].items()
            }
            captured[name] = {**packed, "state": shares} if self.world.rank == 0 else {"state": shares}
        return captured

    def _share_of(self, entries: Any, shape: list[int], writer: int) -> Any:
        """Of one parameter's optimizer state, its `writer` takes what has its `shape`, and rank 0 the rest."""
        can_be_joined = type(entries) is dict and all(type(key) is str and key != "$" for key in entries)
        if not (writer and can_be_joined):
            return entries if self.world.rank == 0 else {}
        large = [
            key for key, value in entries.items() if isinstance(value, torch.Tensor) and list(value.shape) == shape
        ]
        return own_share(entries, dict.fromkeys(large, writer), self.world.rank)

    def _restore_optimizer(self, optimizer: Optimizer, checkpoint: Bundle, name: str, is_regrouped: bool) -> None:
        saved = checkpoint.load(name, accelerator=device_of(optimizer))
        load_optimizer(optimizer, saved, self._parameter_names(), is_regrouped)

    def _parameter_names(self, as_prepared: bool = False) -> dict[torch.Tensor, str]:
        """Of what the optimizers step. The first model's go by their plain names, and another's by `model/name`."""
        names: dict[torch.Tensor, str] = {}
        for number, (owner, state) in enumerate(self.states.items()):
            for name, parameter in state.stepped().items():
                if as_prepared:
                    name = state.first_names.get(parameter, name)
                names.setdefault(parameter, f"{owner}/{name}" if number else name)
        return names
