"""Models and optimizers as state, keyed by the plain model's names."""

from typing import Any

import torch
from torch import nn

from resumable.distributed.process_group import World
from resumable.lifecycle.state.buffers import assign
from resumable.storage.bundle.pieces import Shard
from resumable.storage.bundle.reader import Bundle
from resumable.storage.bundle.state_tree import Frozen, digest

# Where a buffer lives. Its module may put another tensor there at any time.
Slot = tuple[nn.Module, str]

# Frozen weights that add up to this much are stored once, and not with each bundle.
FROZEN_BYTES = 1 << 20
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def plain_name(name: str) -> str:
    """A name without what torch.compile and activation checkpointing add to it."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


class ModelState:
    """Made before the model is sharded, while its parameters have their true shapes."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        parameters = self.parameters()
        self.shapes = {name: f"{str(p.dtype).removeprefix('torch.')}{list(p.shape)}" for name, p in parameters.items()}
        self._sizes = {name: parameter.numel() for name, parameter in parameters.items()}
        self.first_names: dict[torch.Tensor, str] = {parameter: name for name, parameter in parameters.items()}
        # A tied parameter has several names, and goes by the first.
        self.aliases = {
            plain_name(name): self.first_names[p] for name, p in model.named_parameters(remove_duplicate=False)
        }
        # Of a sharded model: this rank's range of each parameter, the same as a tensor for the optimizer, and which
        # ranges are whole on every rank.
        self.shards: dict[str, Shard] = {}
        self.fragments: dict[str, nn.Parameter] = {}
        self.replicated: set[str] = set()
        self.left_out: set[str] = set()  # Of bundles.
        self.not_loaded: set[str] = set()  # At this start: a base that the user has changed on purpose.

    def hold(self, shards: dict[str, Shard], replicated: set[str]) -> None:
        self.shards, self.replicated, self.first_names = shards, replicated, {}  # Frees the whole parameters.
        self.fragments = {name: nn.Parameter(s.tensor, s.tensor.is_floating_point()) for name, s in shards.items()}

    def note_scratch(self) -> None:
        self._initial_buffers = set(self._buffer_slots())
        self._initial_scratch = {name: digest(buffer) for name, buffer in self._scratch().items()}

    def parameters(self) -> dict[str, nn.Parameter]:
        return {plain_name(name): parameter for name, parameter in self.model.named_parameters()}

    def stepped(self) -> dict[str, nn.Parameter]:
        return self.fragments or self.parameters()

    def counts(self) -> dict[str, int]:
        trainable = sum(self._sizes.get(name, 0) for name, p in self.parameters().items() if p.requires_grad)
        return {"parameters": sum(self._sizes.values()), "trainable": trainable}

    def assign(self, name: str, value: torch.Tensor) -> None:
        """Set a parameter or a buffer, given whole."""
        if shard := self._shard(name):
            shard.tensor.copy_(shard.of(value))
        else:
            path, _, leaf = plain_name(name).rpartition(".")
            getattr(self.model.get_submodule(path), leaf).detach().copy_(value)

    def _shard(self, key: str) -> Shard | None:
        return self.shards.get(self.aliases.get(plain_name(key), ""))

    def weights(self, world: World) -> dict[str, Any] | None:
        """What this rank writes."""
        if world.rank and not self.shards:
            return None
        weights = {}
        for key, value in self.model.state_dict().items():
            if shard := self._shard(key):
                is_replicated = self.aliases[plain_name(key)] in self.replicated
                weights[plain_name(key)] = shard.share(world.rank, world.size) if is_replicated else shard
            elif world.rank == 0:
                weights[plain_name(key)] = value
        frozen = {name for name, parameter in self.parameters().items() if not parameter.requires_grad}
        if 4 * sum(self._sizes.get(name, 0) for name in frozen) < FROZEN_BYTES:
            frozen = set()
        kept = ((key, item) for key, item in weights.items() if key not in self.left_out)
        return {key: Frozen(item) if self.aliases.get(key) in frozen else item for key, item in kept}

    def unmatched(self, bundle: Bundle, name: str) -> tuple[dict[str, str], dict[str, str]]:
        """A loop may add or remove tensors, as pruning does. A buffer that it added can be made again."""
        saved, live = bundle.keys(name), dict.fromkeys(map(plain_name, self.model.state_dict()))
        modules = self._modules()
        late = {key for key in bundle.load("modes", name, "late_buffers") if key.rpartition(".")[0] in modules}
        strays = [key for key in saved if key not in live and key not in late and key not in self._buffer_slots()]
        return dict.fromkeys(strays, "a tensor"), dict.fromkeys(
            sorted(live.keys() - set(saved) - self.left_out), "a tensor"
        )

    def _modules(self) -> dict[str, nn.Module]:
        return {plain_name(path): module for path, module in self.model.named_modules()}

    def load_weights(self, bundle: Bundle, name: str) -> None:
        into = {plain_name(key): self._shard(key) or value for key, value in self.model.state_dict().items()}
        kept = {key for key in into if key in self.left_out or self.aliases.get(key) in self.not_loaded}
        saved = bundle.load(name, into=into, strict=False, without=kept)
        modules = self._modules()
        for key in bundle.load("modes", name, "late_buffers") if bundle.keys("modes", name) else ():
            path, _, leaf = key.rpartition(".")
            if path in modules and not hasattr(modules[path], leaf):
                modules[path].register_buffer(leaf, None, persistent=key in saved)
        slots = self._buffer_slots()
        for key, value in saved.items():
            if key in slots and (getattr(*slots[key]) is None or getattr(*slots[key]).shape != value.shape):
                self._set_buffer(*slots[key], value)  # A buffer that grew. A parameter's shape is a setting.
        live = self.model.state_dict()
        for key, value in list(live.items()):
            stored = saved.get(plain_name(key), value)
            if shard := self._shard(key):
                del live[key]
                if plain_name(key) in saved and stored is not shard.tensor and tuple(stored.shape) == shard.shape:
                    self.assign(key, stored)  # It was saved with another dtype.
            elif not isinstance(value, torch.Tensor) or key.endswith("_extra_state") or stored.shape == value.shape:
                live[key] = stored
        # The tensors are filled already. This is for extra state, and for modules that act on being loaded.
        self.model.load_state_dict(live, strict=not self.shards)

    def modes(self) -> dict[str, list[str]]:
        """What a loop may have switched on its way, and no state dict holds."""
        return {
            "frozen": [name for name, parameter in self.parameters().items() if not parameter.requires_grad],
            "late_buffers": sorted(self._buffer_slots().keys() - self._initial_buffers),
            "eval": sorted({plain_name(name) for name, module in self.model.named_modules() if not module.training}),
        }

    def load_modes(self, modes: dict[str, list[str]]) -> None:
        frozen, evaluating = set(modes["frozen"]), set(modes["eval"])
        for name, parameter in self.parameters().items():
            parameter.requires_grad_(name not in frozen)
        for name, module in self.model.named_modules():
            module.training = plain_name(name) not in evaluating

    def changed_scratch(self) -> dict[str, torch.Tensor]:
        """Non-persistent buffers are mostly constants. One that has changed is state."""
        return {
            name: buffer
            for name, buffer in self._scratch().items()
            if digest(buffer) != self._initial_scratch.get(name)
        }

    def load_scratch(self, buffers: dict[str, torch.Tensor]) -> None:
        slots = self._buffer_slots()
        for name in buffers.keys() & slots.keys():
            self._set_buffer(*slots[name], buffers[name])

    def persistent_slots(self) -> list[Slot]:
        return [
            (part, name) for part, name in self._buffer_slots().values() if name not in part._non_persistent_buffers_set
        ]

    def _scratch(self) -> dict[str, torch.Tensor]:
        return {
            key: buffer
            for key, (part, name) in self._buffer_slots().items()
            if name in part._non_persistent_buffers_set and (buffer := part._buffers[name]) is not None
        }

    def _buffer_slots(self) -> dict[str, Slot]:
        modules = self.model.named_modules()
        return {
            plain_name(f"{path}.{name}").lstrip("."): (part, name) for path, part in modules for name in part._buffers
        }

    def _set_buffer(self, module: nn.Module, name: str, value: torch.Tensor) -> None:
        if (buffer := module._buffers[name]) is None:
            module._buffers[name] = value.to(next(self.model.parameters(), value).device)
        else:
            assign(buffer, value)


def buffers_in(slots: list[Slot]) -> list[torch.Tensor]:
    return [buffer for module, name in slots if (buffer := module._buffers[name]) is not None]
