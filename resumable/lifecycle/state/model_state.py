"""Saving and restoring a model: its weights, its buffers, and which of its parts are frozen or in evaluation mode.

Everything goes by the plain model's names, so a checkpoint does not depend on the engine or on torch.compile.
A "scratch" buffer is one that was registered with `persistent=False`, and so is in no state dict.
"""

import functools
import warnings
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from resumable.distributed.process_group import World
from resumable.lifecycle.state.lazy_layers import lazy_names
from resumable.lifecycle.state.shares import choose_writers, count_writers, is_plain, own_share
from resumable.objects.copies import assign
from resumable.objects.walk import WRAPPER_NAMES
from resumable.storage.bundle.content_hash import content_hashes
from resumable.storage.bundle.pieces import Shard
from resumable.storage.bundle.reader import Bundle
from resumable.storage.bundle.state_tree import Frozen, digest

# Where a buffer lives: its module, and its name there. The module may put another tensor there at any time.
Slot = tuple[nn.Module, str]

# Frozen weights that add up to this much are stored once, and not with each checkpoint.
FROZEN_BYTES = 1 << 20
_ASSUMED_BYTES_PER_VALUE = 4


@functools.lru_cache(1 << 16)  # Each save asks for every name several times.
def plain_name(name: str) -> str:
    """A name without what torch.compile and activation checkpointing add to it."""
    return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)


def buffers_in(slots: list[Slot]) -> list[torch.Tensor]:
    """The tensors that the slots hold now. An empty slot is passed over."""
    buffers = (module._buffers.get(name) for module, name in slots)
    return [buffer for buffer in buffers if buffer is not None and not is_lazy(buffer)]


class ModelState:
    """One model's part of a checkpoint, whether the model is whole or sharded.

    Args:
        model: The model, before it is sharded, while its parameters have their true shapes.
        device: Where it computes, which is not where its parameters are if they are offloaded.

    Attributes:
        shapes: Each parameter's dtype and shape, such as "float32[4, 3]".
        first_names: The name of each parameter. A tied parameter has several, and goes by the first.
        aliases: For each name of a parameter, its first name.
        shards: Of a sharded model, this rank's range of each parameter.
        fragments: The same ranges, as parameters for the optimizer.
        replicated: The parameters whose range is the whole parameter on every rank.
        writers: Of a model that is not sharded, the rank that writes each parameter. Rank 0 writes any other.
        left_out: The tensors that no checkpoint holds.
        is_trained: False if no optimizer steps it, so that all its weights are stored as frozen ones are.
        not_loaded: The parameters that this start does not restore: a base that the user has changed on purpose.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model = model
        self._device = device
        self.shapes: dict[str, str] = {}
        self.first_names: dict[torch.Tensor, str] = {}
        for name, parameter in self.parameters().items():
            dtype = str(parameter.dtype).removeprefix("torch.")
            self.shapes[name] = f"{dtype}{'[lazy]' if is_lazy(parameter) else list(parameter.shape)}"
            self.first_names[parameter] = name
        self.note_sizes()
        self.aliases: dict[str, str] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self.aliases[plain_name(name)] = self.first_names[parameter]

        self.shards: dict[str, Shard] = {}
        self.fragments: dict[str, nn.Parameter] = {}
        self.replicated: set[str] = set()
        self.writers: dict[str, int] = {}
        self.left_out: set[str] = set()
        self.is_trained = True
        self.not_loaded: set[str] = set()

    def hold(self, shards: dict[str, Shard], replicated: set[str]) -> None:
        """Switch to a sharded model's ranges.

        Args:
            shards: This rank's range of each parameter.
            replicated: The parameters whose range is the whole parameter on every rank.
        """
        self.shards = shards
        self.replicated = replicated
        self.first_names = {}  # Frees the whole parameters.
        self.fragments = {}
        for name, shard in shards.items():
            self.fragments[name] = nn.Parameter(shard.tensor, requires_grad=shard.tensor.is_floating_point())

    def note_sizes(self) -> None:
        """Note the size of each whole parameter. Call it again when lazy layers have got their shapes."""
        self._sizes = {name: 0 if is_lazy(each) else each.numel() for each, name in self.first_names.items()}

    def first_names_by_key(self) -> dict[str, str]:
        """For each key of the state dict that holds a parameter, the name that this had when it was prepared."""
        if self.shards:
            return self.aliases
        entries = self.model.state_dict(keep_vars=True).items()
        parameters = ((key, value) for key, value in entries if isinstance(value, nn.Parameter))
        return {plain_name(key): self.first_names[each] for key, each in parameters if each in self.first_names}

    def note_scratch(self) -> None:
        """Note the buffers as the script built them, to tell later which are new and which have changed."""
        self._initial_buffer_names = set(self._buffer_slots())
        self._initial_scratch_digests = {name: digest(buffer) for name, buffer in self._scratch().items()}

    def parameters(self) -> dict[str, nn.Parameter]:
        """The model's parameters by name. A tied one appears once."""
        return {plain_name(name): parameter for name, parameter in self.model.named_parameters()}

    def stepped(self) -> dict[str, nn.Parameter]:
        """What an optimizer updates: this rank's fragments of a sharded model, and otherwise the parameters."""
        return self.fragments or self.parameters()

    def counts(self) -> dict[str, int]:
        """The number of values in all the whole parameters, and in the trainable ones."""
        trainable = [name for name, parameter in self.parameters().items() if parameter.requires_grad]
        return {"parameters": sum(self._sizes.values()), "trainable": self._total_size(trainable)}

    def assign(self, name: str, value: torch.Tensor) -> None:
        """Set a parameter or a buffer.

        Args:
            name: Its name.
            value: The whole tensor, of which a sharded model takes this rank's range.
        """
        if shard := self._shard(name):
            shard.tensor.copy_(shard.of(value))
        else:
            path, _, attribute = plain_name(name).rpartition(".")
            tensor = getattr(self.model.get_submodule(path), attribute)
            tensor.detach().copy_(value)

    def share_out_writing(self, world: World) -> None:
        """Before a save, choose the `writers` among the ranks of the `world`. Every rank calls it."""
        self.writers = {}
        if self.shards or count_writers(self._sizes, world.size) == 1:
            return
        frozen = set(self._frozen_names())
        values = {name: parameter.data for name, parameter in self.parameters().items() if is_plain(parameter.data)}
        (own_hash,) = content_hashes([values])
        if len(set(world.gather((own_hash, *sorted(frozen))))) > 1:  # Their shares would make a model that none has.
            warnings.warn(
                "The ranks hold different weights, and only rank 0's are saved, so a resume will not be exact. "
                "Whatever changes a parameter outside the optimizer must do the same on every rank.",
                stacklevel=1,
            )
            return
        # Apart, so that each rank finds its frozen weights in the files that it wrote before.
        chosen = choose_writers({name: size for name, size in self._sizes.items() if name in frozen}, world.size)
        chosen |= choose_writers({name: size for name, size in self._sizes.items() if name not in frozen}, world.size)
        self.writers = {alias: chosen[name] for alias, name in self.aliases.items()}

    def weights(self, world: World) -> dict[str, Any]:
        """The entries of the state dict that this rank writes.

        Args:
            world: The ranks.
        """
        stored_once = set(self._frozen_names() if self.is_trained else self.parameters())
        if _ASSUMED_BYTES_PER_VALUE * self._total_size(stored_once) < FROZEN_BYTES:
            stored_once = set()

        entries = {plain_name(key): value for key, value in self.model.state_dict().items() if not is_lazy(value)}
        own_whole = own_share(entries, self.writers, world.rank)
        weights = {}
        for name in entries:
            first_name = self.aliases.get(name)
            shard = self._shard(name)
            if name in self.left_out or not (shard or name in own_whole):
                continue
            if shard:
                value = shard.share(world.rank, world.size) if first_name in self.replicated else shard
            else:
                value = own_whole[name]
            weights[name] = Frozen(value) if first_name in stored_once else value
        return weights

    def unmatched(self, bundle: Bundle, name: str) -> tuple[dict[str, str], dict[str, str]]:
        """Find the tensors that a loop has added or removed, as pruning does, and that a resume cannot make again.

        Args:
            bundle: The checkpoint.
            name: The model's name in the run.

        Returns:
            The names that only the checkpoint has, and those that only the model has, as two settings to compare.
        """
        saved = bundle.keys(name)
        present = set(map(plain_name, self.model.state_dict()))
        modules = self._modules()
        # A buffer can be filled, or made again if the loop added it to a module that still exists.
        restorable = present | self._buffer_slots().keys()
        for key in bundle.load("modes", name, "late_buffers"):
            path, _, _ = key.rpartition(".")
            if path in modules:
                restorable.add(key)
        only_saved = [key for key in saved if key not in restorable]
        only_present = sorted(present - set(saved) - self.left_out)
        return dict.fromkeys(only_saved, "a tensor"), dict.fromkeys(only_present, "a tensor")

    def load_weights(self, bundle: Bundle, name: str) -> None:
        """Restore the state dict. Tensors are read straight into the model, so that no second copy is needed.

        Args:
            bundle: The checkpoint.
            name: The model's name in the run.
        """
        self._give_shapes(bundle.forms(name))
        targets = {plain_name(key): self._shard(key) or value for key, value in self.model.state_dict().items()}
        skipped = {key for key in targets if key in self.left_out or self.aliases.get(key) in self.not_loaded}
        saved = bundle.load(name, into=targets, strict=False, without=skipped)
        if bundle.keys("modes", name):
            self._register_late_buffers(bundle.load("modes", name, "late_buffers"), saved)
        self._load_resized_buffers(saved)
        self._finish_loading(saved)

    def modes(self) -> dict[str, list[str]]:
        """What a loop may have switched on its way, and no state dict holds."""
        evaluating = {plain_name(name) for name, module in self.model.named_modules() if not module.training}
        return {
            "frozen": self._frozen_names(),
            "late_buffers": sorted(self.late_buffer_names()),
            "eval": sorted(evaluating),
        }

    def load_modes(self, modes: dict[str, list[str]]) -> None:
        """Freeze the parameters, and put the modules in evaluation mode, that `modes` lists; and no others."""
        frozen = set(modes["frozen"])
        for name, parameter in self.parameters().items():
            parameter.requires_grad_(name not in frozen)
        evaluating = set(modes["eval"])
        for name, module in self.model.named_modules():
            module.training = plain_name(name) not in evaluating

    def changed_scratch(self) -> dict[str, torch.Tensor]:
        """The scratch buffers that have changed, and so are state. Most are constants, which need no saving."""
        initial = self._initial_scratch_digests
        return {name: buffer for name, buffer in self._scratch().items() if digest(buffer) != initial.get(name)}

    def load_scratch(self, buffers: dict[str, torch.Tensor]) -> None:
        """Restore the `buffers` that `changed_scratch` returned, as far as the model still has them."""
        slots = self._buffer_slots()
        for name in buffers.keys() & slots.keys():
            self._set_buffer(slots[name], buffers[name])

    def persistent_slots(self) -> list[Slot]:
        """Where the buffers live that belong in the state dict."""
        return [slot for slot in self._buffer_slots().values() if not _is_scratch(slot)]

    def scratch_slots(self) -> list[Slot]:
        """Where the other buffers live."""
        return list(filter(_is_scratch, self._buffer_slots().values()))

    def late_buffer_names(self) -> list[str]:
        """The buffers that the loop has added, apart from pruning's masks and parametrizations' buffers."""
        names = []
        for name, (module, attribute) in self._buffer_slots().items():
            is_mask = attribute.endswith("_mask") and f"{attribute.removesuffix('_mask')}_orig" in module._parameters
            if name not in self._initial_buffer_names and not is_mask and "parametrizations." not in name:
                names.append(name)
        return names

    def _give_shapes(self, forms: dict[str, tuple[tuple[int, ...], torch.dtype]]) -> None:
        """Give lazy layers the shapes that they had got."""
        lazy: dict[str, Any] = lazy_names(self.model)
        for name, tensor in lazy.items():
            shape, _ = forms[plain_name(name)]
            tensor.materialize(shape)
        if lazy:
            self.note_sizes()

    def _register_late_buffers(self, names: list[str], saved: dict[str, Any]) -> None:
        """Make an empty slot for each buffer that the loop had added."""
        modules = self._modules()
        for name in names:
            path, _, attribute = name.rpartition(".")
            if path in modules and not hasattr(modules[path], attribute):
                modules[path].register_buffer(attribute, None, persistent=name in saved)

    def _load_resized_buffers(self, saved: dict[str, Any]) -> None:
        """Only a buffer may have grown. A parameter's shape is a setting."""
        slots = self._buffer_slots()
        for name, value in saved.items():
            if name in slots:
                buffer = getattr(*slots[name])
                if buffer is None or buffer.shape != value.shape:
                    self._set_buffer(slots[name], value)

    def _finish_loading(self, saved: dict[str, Any]) -> None:
        """The tensors are filled already. This is for extra state, and for modules that act on being loaded."""
        state_dict = self.model.state_dict()
        for key, value in list(state_dict.items()):
            name = plain_name(key)
            stored = saved.get(name, value)
            is_extra_state = not isinstance(value, torch.Tensor) or key.endswith("_extra_state")
            if shard := self._shard(key):
                del state_dict[key]
                if name in saved and stored is not shard.tensor and tuple(stored.shape) == shard.shape:
                    self.assign(key, stored)  # It was saved with another dtype.
            elif is_extra_state or stored.shape == value.shape:
                state_dict[key] = stored
        self.model.load_state_dict(state_dict, strict=not self.shards)

    def _shard(self, name: str) -> Shard | None:
        first_name = self.aliases.get(plain_name(name), "")
        return self.shards.get(first_name)

    def _frozen_names(self) -> list[str]:
        return [name for name, parameter in self.parameters().items() if not parameter.requires_grad]

    def _total_size(self, names: list[str] | set[str]) -> int:
        return sum(self._sizes.get(name, 0) for name in names)

    def _modules(self) -> dict[str, nn.Module]:
        return {plain_name(path): module for path, module in self.model.named_modules()}

    def _buffer_slots(self) -> dict[str, Slot]:
        slots = {}
        for path, module in self.model.named_modules():
            for attribute in module._buffers:
                name = plain_name(f"{path}.{attribute}").lstrip(".")  # The model's own path is empty.
                slots[name] = (module, attribute)
        return slots

    def _scratch(self) -> dict[str, torch.Tensor]:
        buffers = {}
        for name, (module, attribute) in self._buffer_slots().items():
            buffer = module._buffers[attribute]
            if buffer is not None and not is_lazy(buffer) and _is_scratch((module, attribute)):
                buffers[name] = buffer
        return buffers

    def _set_buffer(self, slot: Slot, value: torch.Tensor) -> None:
        module, attribute = slot
        buffer = module._buffers[attribute]
        if buffer is None:
            module._buffers[attribute] = value.to(self._device)
        else:
            assign(buffer, value)


def _is_scratch(slot: Slot) -> bool:
    module, attribute = slot
    return attribute in module._non_persistent_buffers_set
