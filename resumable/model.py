"""How a model is to start, and what of it is trained, averaged and stored."""

import os
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import nn

from resumable.engines.state import plain
from resumable.errors import ResumableError
from resumable.patterns import Patterns, matching
from resumable.view import read

# Tensors by name, each read when it is needed.
Lazy = dict[str, Callable[[], torch.Tensor]]
_NAMES_SHOWN = 5


@dataclass(frozen=True)
class Weights:
    """From a run's folder, a safetensors file or a `.pt` state dict. Patterns are in the model's names."""

    source: str | os.PathLike[str]
    _: KW_ONLY
    include: Patterns = "*"
    exclude: Patterns = ()
    rename: Mapping[str, str] = field(default_factory=dict)  # A prefix of the source's names, and what it becomes.
    which: int | str = "last"  # Of a run.

    def select(self, model: nn.Module) -> tuple[Lazy, str]:
        """The tensors to load, and a report."""
        own = {plain(key): value for key, value in model.state_dict(keep_vars=True).items()}
        offered = {self._renamed(plain(key)): item for key, item in self._open().items()}
        wanted = matching(own, self.include, "The include") - matching(own | offered, self.exclude, "The exclude")
        chosen = [name for name in own if name in wanted and name in offered and isinstance(own[name], torch.Tensor)]
        if not chosen:
            raise ResumableError(
                f"{self.source} has none of the model's tensors. Its names are like {_some(list(offered))}, and the "
                f"model's like {_some(list(own))}. Map one to the other with rename=."
            )
        for name in chosen:
            if (shape := offered[name][0]) != tuple(own[name].shape):
                raise ResumableError(
                    f"{name} has the shape {shape} in {self.source}, and {tuple(own[name].shape)} in the model. "
                    "Leave it out with exclude=."
                )
        covered = {id(own[name]) for name in chosen}  # With the other names of tied weights.
        kept, unused = [name for name in own if id(own[name]) not in covered], sorted(offered.keys() - set(chosen))
        report = (
            f"Loaded {len(chosen)} tensors from {self.source}. Left as built: {_some(kept)}. Not used: {_some(unused)}."
        )
        return {name: offered[name][1] for name in chosen}, report

    def _renamed(self, name: str) -> str:
        return next((new + name.removeprefix(old) for old, new in self.rename.items() if name.startswith(old)), name)

    def _open(self) -> dict[str, tuple[tuple[int, ...], Callable[[], torch.Tensor]]]:
        path = Path(self.source).expanduser()
        if "://" in str(self.source) or path.is_dir():
            return read(self.source).lazy_weights(self.which)
        try:
            if path.suffix == ".safetensors":
                file: Any = safetensors.safe_open(path, "pt")
                names = file.keys()
                return {key: (tuple(file.get_slice(key).get_shape()), partial(file.get_tensor, key)) for key in names}
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except Exception as error:
            raise ResumableError(f"{path} cannot be read as weights alone: {error}") from error
        if not isinstance(state, Mapping):
            raise ResumableError(f"{path} holds a {type(state).__name__}, and not a state dict.")
        state = next((state[key] for key in ("state_dict", "model") if isinstance(state.get(key), Mapping)), state)
        return {key: (tuple(item.shape), item.detach) for key, item in state.items() if isinstance(item, torch.Tensor)}


@dataclass(frozen=True)
class Model:
    """For `fit` and `prepare`, in place of a module or of the function that builds it."""

    module: nn.Module | Callable[[], nn.Module]
    _: KW_ONLY
    init: Weights | str | os.PathLike[str] | None = None  # Read at the first start.
    freeze: Patterns = ()
    leave_out: Patterns = ()  # Frozen modules that no bundle holds: the script, or `init`, gives them at each start.
    average: float | None = None  # The decay of a moving average, which is what gets validated and exported.

    def __post_init__(self) -> None:
        if self.average is not None and not 0 < self.average < 1:
            raise ResumableError(f"average is a decay between 0 and 1, such as 0.999; not {self.average}.")

    def build(self, is_first_start: bool) -> tuple[nn.Module, Lazy, set[str], list[str]]:
        """The module, the tensors to load into it, the names to leave out of bundles, and notes for the user."""
        module = self.module if isinstance(self.module, nn.Module) else self.module()
        parameters = {plain(name): p for name, p in module.named_parameters(remove_duplicate=False)}
        for name in matching(parameters, self.freeze, "The freeze"):
            parameters[name].requires_grad_(False)
        left_out = (
            matching(map(plain, module.state_dict()), self.leave_out, "The leave_out") if self.leave_out else set()
        )
        if trained := sorted(name for name in left_out if name in parameters and parameters[name].requires_grad):
            raise ResumableError(
                f"{trained[0]} is trained, so a bundle must hold it. Freeze it, or do not leave it out."
            )
        if self.init is None or not (is_first_start or left_out):
            return module, {}, left_out, []
        given, report = (self.init if isinstance(self.init, Weights) else Weights(self.init)).select(module)
        given = {name: item for name, item in given.items() if is_first_start or name in left_out}
        return module, given, left_out, [report] * is_first_start


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
    return ", ".join(names[:_NAMES_SHOWN]) + more or "none"
