"""Initial weights for a model that was built on the meta device, made one module at a time."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from resumable.distributed.seeding import preserved, seed_host
from resumable.errors import ResumableError

GivenWeights = Mapping[str, Callable[[], torch.Tensor]]

_RESETS = ("reset_parameters", "_reset_parameters")


class InitialValues:
    """Gives a model its initial weights.

    Each module's are seeded by its name, so they depend on neither the engine nor the ranks. Making this object
    gives the model's meta tensors memory that is not touched, and so not really taken, until it is filled.

    Args:
        model: The model, any of whose tensors may be on the meta device.
        key: Seeds each module's values, together with the module's name.
        given: Functions that load values by name. These take the place of any others.
    """

    def __init__(self, model: nn.Module, key: tuple[int | str, ...], given: GivenWeights) -> None:
        self._key = key
        self._given = given
        self._template: nn.Module | None = None
        tensors = [*model.parameters(), *model.buffers()]
        on_meta = [tensor for tensor in tensors if tensor.is_meta]
        if on_meta:
            # Tensors that have values are copied as meta ones, which no reset can change.
            real = {id(tensor): _empty_like(tensor, "meta") for tensor in tensors if not tensor.is_meta}
            self._template = copy.deepcopy(model, dict(real))
            self._done = set(map(id, real.values()))
            copies = self._template.state_dict(keep_vars=True)
            self._done |= {id(copies[name]) for name in given if name in copies}
            for tensor in on_meta:
                torch.utils.swap_tensors(tensor, _empty_like(tensor, "cpu"))

    def fill(self, assign: Callable[[str, torch.Tensor], None]) -> None:
        """Call `assign(name, value)` for each tensor that was on the meta device, then for each given one."""
        if self._template is not None:
            with preserved(torch.device("cpu")), torch.no_grad():
                for name, value in self._values("", self._template, []):
                    assign(name, value)
        for name, load in self._given.items():
            assign(name, load())

    def _values(self, path: str, module: nn.Module, parents: list[nn.Module]) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the values of `module` and its children. Only one module's are in memory at a time."""
        own = dict([*module.named_parameters(path, recurse=False), *module.named_buffers(path, recurse=False)])
        own = {name: tensor for name, tensor in own.items() if id(tensor) not in self._done}
        if own:
            for tensor in own.values():
                torch.utils.swap_tensors(tensor, _empty_like(tensor, "cpu"))
            # No value of a flag can mean "unset", so flags are set twice, from opposite values.
            flags = {name: tensor for name, tensor in own.items() if tensor.dtype == torch.bool}
            if flags:
                self._reset(path, [module, *reversed(parents)], own.values(), flag=True)
                flags = {name: tensor.clone() for name, tensor in flags.items()}
            self._reset(path, [module, *reversed(parents)], own.values(), flag=False)
            for name, tensor in own.items():
                is_unset = tensor != flags[name] if name in flags else tensor.isnan() | (tensor == _unset(tensor))
                if is_unset.any():
                    raise ResumableError(
                        f"{name} was built on the meta device, and nothing gives it a value. "
                        f"Set it in {type(module).__name__}.reset_parameters().",
                        kind="uninitialised_tensor",
                    )
                yield name, tensor
                torch.utils.swap_tensors(tensor, _empty_like(tensor, "meta"))
                self._done.add(id(tensor))
        for name, child in module.named_children():
            yield from self._values(f"{path}.{name}".lstrip("."), child, [*parents, module])

    def _reset(self, path: str, lineage: list[Any], tensors: Iterable[torch.Tensor], flag: bool) -> None:
        """As in a constructor, a parent has the last word. All that it does to other modules is done on meta."""
        for tensor in tensors:
            tensor.fill_(flag if tensor.dtype == torch.bool else _unset(tensor))
        seed_host(*self._key, path)
        for module in lineage:
            for name in _RESETS:
                reset = getattr(module, name, None)
                if reset:
                    reset()
                    break
        for number, module in enumerate(lineage):
            # Hugging Face's models set their modules' values in the nearest parent's `_init_weights`.
            owner = next((each for each in lineage[number:] if hasattr(each, "_init_weights")), None)
            if owner:
                owner._init_weights(module)


def _empty_like(tensor: torch.Tensor, device: str) -> torch.Tensor:
    # From a bare storage, as torch.empty fills its memory when kernels must be deterministic.
    storage = torch.UntypedStorage(tensor.nbytes, device=device)
    empty = torch.empty(0, dtype=tensor.dtype, device=device).set_(storage).view(tensor.shape)
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty


def _unset(tensor: torch.Tensor) -> float:
    """Return the value that marks an element which no reset has written."""
    return torch.nan if tensor.is_floating_point() or tensor.is_complex() else torch.iinfo(tensor.dtype).max
