"""Models whose parameters, and the optimizers' state for them, are shared out among the ranks in flat ranges."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from resumable.lifecycle.state.models import Models
from resumable.lifecycle.state.optimizer_state import device_of, load_optimizer, optimizer_state
from resumable.storage.bundle.pieces import Shard
from resumable.storage.bundle.reader import Bundle

# Beside a parameter with no dimensions, these look like one value for each element.
_COUNTERS = ("step", "mu_product", "eta", "mu")


class _Range(NamedTuple):
    shard: Shard  # This rank's range of a parameter.
    is_replicated: bool  # Whether every rank has that same range.


class ShardedModels(Models):
    """Stores each rank's range of the optimizers' state, so that any engine and any number of ranks can load it."""

    def _capture_optimizers(self) -> dict[str, Any]:
        names = self._parameter_names()
        ranges = self._ranges()
        captured = {}
        for name, optimizer in self.optimizers.items():
            packed = optimizer_state(optimizer, names)
            packed["shapes"] = {parameter: list(ranges[parameter].shard.shape) for parameter in packed["shapes"]}
            for parameter, entries in packed["state"].items():
                own = ranges[parameter]
                packed["state"][parameter] = {key: self._to_write(value, own) for key, value in entries.items()}
            captured[name] = packed if self.world.rank == 0 else {"state": _only_shards(packed["state"])}
        return captured

    def _to_write(self, value: Any, own: _Range) -> Any:
        if not isinstance(value, torch.Tensor) or value.shape != own.shard.tensor.shape:
            return value
        shard = Shard(value, own.shard.start, own.shard.shape)
        return shard.share(self.world.rank, self.world.size) if own.is_replicated else shard

    def _restore_optimizer(self, optimizer: Optimizer, checkpoint: Bundle, name: str, is_regrouped: bool) -> None:
        ranges = self._ranges()
        into: dict[str, dict[str, Shard]] = defaultdict(dict)
        for parameter in ranges.keys() & checkpoint.keys(name, "state"):
            shard = ranges[parameter].shard
            for key, (shape, dtype) in checkpoint.forms(name, "state", parameter).items():
                if shape == shard.shape and (shape or key not in _COUNTERS):
                    into[parameter][key] = Shard(torch.empty_like(shard.tensor, dtype=dtype), shard.start, shape)
        saved = checkpoint.load(name, into={"state": into}, strict=False, accelerator=device_of(optimizer))
        for parameter, shape in saved["shapes"].items():
            fits = parameter in ranges and shape == list(ranges[parameter].shard.shape)
            saved["shapes"][parameter] = list(ranges[parameter].shard.tensor.shape) if fits else None
        load_optimizer(optimizer, saved, self._parameter_names(), is_regrouped)

    def _ranges(self) -> dict[str, _Range]:
        """By the names that the optimizers' state has."""
        names = self._parameter_names()
        return {
            names[fragment]: _Range(state.shards[name], name in state.replicated)
            for state in self.states.values()
            for name, fragment in state.fragments.items()
        }


def _only_shards(state: dict[str, dict[str, Any]]) -> dict[str, dict[str, Shard]]:
    return {
        parameter: {key: value for key, value in entries.items() if isinstance(value, Shard)}
        for parameter, entries in state.items()
    }
