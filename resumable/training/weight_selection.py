"""Deciding which of a source's tensors go into a model, and under which names."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from resumable.errors import ResumableError
from resumable.lifecycle.state.model_state import plain_name
from resumable.training.hugging_face import adapter
from resumable.training.hugging_face.conversion import from_saved_form
from resumable.training.hugging_face.layout import uncompiled
from resumable.training.patterns import Patterns, matching
from resumable.training.weight_sources import LazyTensor, WeightSource

# For each tensor's name in the model, a function that reads its value.
TensorReaders = dict[str, Callable[[], torch.Tensor]]

_NAMES_SHOWN = 5
_ENTRIES_SHOWN = 20
_PARALLEL_PREFIX = "module."  # What DataParallel and DistributedDataParallel put before each name.


class WeightSelection:
    """A source's tensors, matched with those of a model.

    Args:
        model: The model that the tensors are for, which is not changed.
        source: The opened source.
        path: Where the source is, for messages.
        rename: Prefixes of the source's names, and what each becomes.
    """

    def __init__(self, model: nn.Module, source: WeightSource, path: object, rename: Mapping[str, str]) -> None:
        self._model = uncompiled(model)
        self._source = source
        self._path = path
        self._rename = rename
        self._own = {plain_name(name): value for name, value in model.state_dict(keep_vars=True).items()}
        self._offered = self._under_model_names()

    def choose(self, include: Patterns, exclude: Patterns) -> TensorReaders:
        """The tensors to load, in the model's order.

        Args:
            include: Patterns of the tensors to take.
            exclude: Patterns of the tensors to leave as they were built.

        Raises:
            ResumableError: No tensor is chosen, or a chosen one has another shape than the model's.
        """
        included = matching(self._own, include, "include")
        excluded = matching(self._own | self._offered, exclude, "exclude")
        wanted = (included - excluded) & self._offered.keys()
        chosen = [name for name, value in self._own.items() if name in wanted and isinstance(value, torch.Tensor)]
        if not chosen:
            raise ResumableError(
                f"{self._path} has none of the model's tensors. Its names are like {_some(list(self._offered))}, and "
                f"the model's like {_some(list(self._own))}. Map one to the other with "
                'rs.Weights(..., rename={"old_prefix.": "new_prefix."}).',
                kind="init_no_match",
            )
        for name in chosen:
            self._require_same_shape(name)
        return {name: self._offered[name].load for name in chosen}

    def report(self, chosen: TensorReaders) -> str:
        """What is loaded and what is not, in words for the user.

        Args:
            chosen: What `choose` returned.
        """
        loaded = {id(self._own[name]) for name in chosen}  # By identity, to cover the other names of tied weights.
        as_built = [name for name, value in self._own.items() if id(value) not in loaded]
        unused = sorted(self._offered.keys() - chosen.keys())
        report = f"Loaded {len(chosen)} tensors from {self._path}."
        report += f" Left as built: {_some(as_built)}. Not used: {_some(unused)}."
        if self._source.not_taken:
            report += f" Only the weights are taken, and not {_some(self._source.not_taken, _ENTRIES_SHOWN)}."
        return report

    def _require_same_shape(self, name: str) -> None:
        offered_shape = self._offered[name].shape
        own_shape = tuple(self._own[name].shape)
        if offered_shape != own_shape:
            raise ResumableError(
                f"{name} has the shape {offered_shape} in {self._path}, and {own_shape} in the model. "
                f"Leave it out with rs.Weights(..., exclude={name!r}).",
                kind="init_shape",
            )

    def _under_model_names(self) -> dict[str, LazyTensor]:
        offered = {self._renamed(plain_name(name)): tensor for name, tensor in self._source.tensors.items()}
        if self._own.keys().isdisjoint(offered):
            unwrapped = {name.removeprefix(_PARALLEL_PREFIX): tensor for name, tensor in offered.items()}
            if not self._own.keys().isdisjoint(unwrapped):
                offered = unwrapped

        if adapter.has_adapter(self._model):
            return _under_adapter_names(self._model, offered) if self._source.is_adapter_folder else offered
        is_for_transformers = self._source.is_model_folder and hasattr(self._model, "base_model_prefix")
        if is_for_transformers and not self._rename and not self._all_fit(offered):
            return self._converted(offered)
        return offered

    def _renamed(self, name: str) -> str:
        for old_prefix, new_prefix in self._rename.items():
            if name.startswith(old_prefix):
                return new_prefix + name.removeprefix(old_prefix)
        return name

    def _all_fit(self, offered: dict[str, LazyTensor]) -> bool:
        return all(tensor.shape == getattr(self._own.get(name), "shape", None) for name, tensor in offered.items())

    def _converted(self, offered: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
        """The tensors as from_pretrained would read them into this transformers model."""
        tensors = {name: tensor.load() for name, tensor in offered.items()}
        try:
            converted, unused = from_saved_form(tensors, self._model)
        except Exception as error:
            raise ResumableError(
                f"The tensors in {self._path} are not all the model's, and {type(self._model).__name__}"
                f".from_pretrained cannot convert them: {error!r}. To take those whose names match, name the weights "
                "file itself.",
                kind="init_foreign_tensors",
            ) from error
        # Those without a place are only reported, and may have been renamed.
        placeholders = {name: LazyTensor.of(torch.empty(0)) for name in unused}
        return placeholders | {plain_name(name): LazyTensor.of(tensor) for name, tensor in converted.items()}


def _under_adapter_names(model: Any, offered: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """An adapter file leaves the adapter's own name out of its tensors' names."""
    names = {adapter.file_key(model, name): name for name in map(plain_name, model.state_dict())}
    active = adapter.active_adapters(model)[0]
    adapter_names, _ = adapter.adapter_keys(model, active)
    names |= adapter_names
    return {names.get(key, key): tensor for key, tensor in offered.items()}


def _some(names: list[str], shown: int = _NAMES_SHOWN) -> str:
    listing = ", ".join(names[:shown]) or "none"
    if len(names) > shown:
        listing += f" and {len(names) - shown} more"
    return listing
