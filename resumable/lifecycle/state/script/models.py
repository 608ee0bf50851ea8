"""The weights, gradients and optimizers of a script that does its own training."""

from collections.abc import Sequence, Set
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from resumable.distributed.process_group import World
from resumable.lifecycle.state.models import Models
from resumable.lifecycle.state.optimizer_state import parameters_of, storable_part, wrapped_optimizers
from resumable.lifecycle.state.script import rank_state, sharding
from resumable.lifecycle.state.script.discovery import Discovered
from resumable.objects.uncopied import norms_of
from resumable.storage.bundle.content_hash import state_hash
from resumable.storage.bundle.reader import Bundle
from resumable.storage.bundle.state_tree import is_storable
from resumable.storage.provider import RankCopy, State, find_copy

_GRADIENTS = "gradients"
_OWN_TENSORS = "own tensors"
_SHARED_MEMORY = "found.shared memory"
_OPTIMIZER_SHARES = "optimizer shares"


class ScriptModels(Models):
    """Like `Models`, but nothing says that the ranks hold the same, or that the gradients are cleared between steps.

    Args:
        world: The ranks.
        found: The models and the optimizers.
        outer: Those that were built earlier. An optimizer may train one of them.

    Attributes:
        shared_out: By name, the optimizers of which each rank holds only a share.
    """

    def __init__(self, world: World, found: Discovered, outer: Sequence["ScriptModels"]) -> None:
        super().__init__(world)
        self._outer = outer
        self._own_tensors: dict[str, Any] = {}
        self.shared_out: dict[str, Any] = {}
        trained = {id(each) for optimizer in found.optimizers.values() for each in parameters_of(optimizer)}
        for name, model in found.models.items():
            sharding.reshard(model)
            self.add(name, model, {})
            self.states[name].is_trained = not trained.isdisjoint(map(id, model.parameters()))
            sharding.note_shards(self.states[name], is_for_writing=False)
        for name, optimizer in found.optimizers.items():
            self._add_loose_parameters(name, optimizer)
            if (part := rank_state.own_part(optimizer)) is None:
                self.optimizers[name] = optimizer
            else:
                self.shared_out[name] = part

    def before_capture(self) -> None:
        """Find out what differs between the ranks, and agree on which rank writes what."""
        self._own_tensors = {}
        for name, state in self.states.items():
            sharding.note_shards(state, is_for_writing=True)
            own = rank_state.own_tensors(state, self.world)
            if own:
                self._own_tensors[name] = own
            state.writers = {}
            if not any(self.world.gather(not own.keys().isdisjoint(state.aliases))):
                state.share_out_writing(self.world)
        self.compare_ranks()

    def capture(self) -> State:
        """This rank's part of the models and the optimizers."""
        state = super().capture()
        gradients = {name: own for name, each in self.states.items() if (own := rank_state.gradients_of(each))}
        shares = {name: rank_state.share_of(optimizer) for name, optimizer in self.shared_out.items()}
        state.copies[_GRADIENTS] = RankCopy(gradients)
        if self._own_tensors:
            state.copies[_OWN_TENSORS] = RankCopy(self._own_tensors, per_rank=True)
        if sharing := rank_state.sharing_memory(self.states):
            state.copies[_SHARED_MEMORY] = RankCopy({next(iter(self.states)): sharing})
        if shares:
            state.copies[_OPTIMIZER_SHARES] = RankCopy(shares, per_rank=True)
        self._own_tensors = {}
        return state

    @property
    def is_sharded(self) -> bool:
        """Whether this rank has only a part of some model, or of some optimizer's state."""
        return bool(self.shared_out) or any(state.shards for state in self.states.values())

    def capture_own(self) -> State:
        """The buffers. Weights and gradients are too large to hand over, so they must be the same on every rank."""
        state = super().capture_own()
        buffers = {}
        for name, each in self.states.items():
            buffers[name] = rank_state.buffers_of(each)
            state.checks[f"the weights of {name}"] = state_hash(norms_of(each.model.parameters()))
            if gradients := rank_state.gradients_of(each):
                state.checks[f"the gradients of {name}"] = state_hash(norms_of(gradients.values()))
        state.copies[_OWN_TENSORS] = RankCopy(buffers)
        return state

    def restore(self, checkpoint: Bundle, changed: Set[str]) -> None:
        """Load all that `checkpoint` has of these models, apart from what the `changed` settings replace."""
        if not (self.states or self.optimizers or self.shared_out):
            return
        for state in self.states.values():
            sharding.note_shards(state, is_for_writing=False)
        super().restore(checkpoint, changed)
        for name, state in self.states.items():
            rank_state.set_own_tensors(state, self._load_own(checkpoint, _OWN_TENSORS, name) or {})
            rank_state.set_gradients(state, self._load_own(checkpoint, _GRADIENTS, name) or {})
            rank_state.share_memory(self.states, self._load_own(checkpoint, _SHARED_MEMORY, name) or [])
        for name, optimizer in self.shared_out.items():
            if shares := self._load_own(checkpoint, _OPTIMIZER_SHARES, name):
                rank_state.set_share(optimizer, shares)

    def _load_own(self, checkpoint: Bundle, key: str, name: str) -> Any:
        where = find_copy(checkpoint, key, self.world.rank)
        if where and name in checkpoint.keys(*where):
            return checkpoint.load(*where, name, accelerator=self.world.device)
        return None

    def _add_loose_parameters(self, name: str, optimizer: Optimizer) -> None:
        """An optimizer may also train tensors of no model, such as a temperature or an image."""
        known = self._parameter_names()
        if loose := [each for each in parameters_of(optimizer) if each not in known]:
            holder = nn.Module()
            holder._parameters.update({str(number): each for number, each in enumerate(loose)})  # type: ignore[misc]
            self.add(f"{name}_parameters", holder, {})

    def _differs_by_rank(self, optimizer: Optimizer) -> bool:
        if self.world.size == 1:
            return False
        states = [getattr(each, "state", {}) for each in wrapped_optimizers(optimizer)]
        entries = [storable_part(entry) for state in states for entry in state.values()]
        return len(set(self.world.gather(state_hash(list(filter(is_storable, entries)))))) > 1

    def _parameter_names(self, as_prepared: bool = False) -> dict[torch.Tensor, str]:
        names = super()._parameter_names(as_prepared)
        for owner, state in self.states.items():  # An optimizer may still have those of a layer that was taken out.
            names |= {each: f"{owner}/old {name}" for each, name in state.first_names.items() if each not in names}
        for models in self._outer:
            for owner, state in models.states.items():
                names |= {each: f"{owner}/{name}" for name, each in state.parameters().items() if each not in names}
        return names
