"""How a model is to start, and what of it is trained, averaged and stored."""

import os
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import nn

from resumable.errors import ResumableError
from resumable.lifecycle.state.model_state import plain_name
from resumable.training.hugging_face import adapter
from resumable.training.hugging_face.conversion import from_saved_form
from resumable.training.hugging_face.layout import uncompiled
from resumable.training.patterns import Patterns, listed, matching
from resumable.training.weight_sources import Source, Stored, open_source

# Tensors by name, each read when it is needed.
Lazy = dict[str, Callable[[], torch.Tensor]]
_NAMES_SHOWN = 5
_ENTRIES_SHOWN = 20
_PARALLEL_PREFIX = "module."  # What DataParallel and DistributedDataParallel put before each name.


@dataclass(frozen=True)
class Weights:
    """Initial weights, and which of them to take. Patterns are in the model's names.

    Args:
        source: A run's folder, a safetensors file, a file of `torch.save`, or a folder that `save_pretrained` or the
            Hugging Face Trainer has written.
        include: Patterns of the tensors to take.
        exclude: Patterns of the tensors to leave as they were built.
        rename: Prefixes of the source's names, and what each becomes.
        which: Of a run, the bundle: "last", "best", a step or a name.
        key: Where a file or a run has several models, the entry or the name of the one to take.
    """

    source: str | os.PathLike[str]
    _: KW_ONLY
    include: Patterns = "*"
    exclude: Patterns = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    which: int | str = "last"
    key: str | None = None

    def __post_init__(self) -> None:
        for name in "include", "exclude":  # They are read more than once, which a generator would not survive.
            object.__setattr__(self, name, tuple(listed(getattr(self, name))))

    def open(self) -> Source:
        """Find the source's tensors."""
        return open_source(self.source, self.which, self.key)

    def select(self, model: nn.Module, source: Source) -> tuple[Lazy, str]:
        """The tensors to load, and a report.

        Args:
            model: The model that they are for.
            source: What `open` returned.
        """
        own = {plain_name(key): value for key, value in model.state_dict(keep_vars=True).items()}
        offered = self._in_names_of(uncompiled(model), own, source)
        wanted = matching(own, self.include, "The include") - matching(own | offered, self.exclude, "The exclude")
        chosen = [name for name in own if name in wanted and name in offered and isinstance(own[name], torch.Tensor)]
        if not chosen:
            raise ResumableError(
                f"{self.source} has none of the model's tensors. Its names are like {_some(list(offered))}, and the "
                f"model's like {_some(list(own))}. Map one to the other with rename=.",
                kind="init_no_match",
            )
        for name in chosen:
            if (shape := offered[name].shape) != tuple(own[name].shape):
                raise ResumableError(
                    f"{name} has the shape {shape} in {self.source}, and {tuple(own[name].shape)} in the model. "
                    "Leave it out with exclude=.",
                    kind="init_shape",
                )
        covered = {id(own[name]) for name in chosen}  # With the other names of tied weights.
        kept = [name for name in own if id(own[name]) not in covered]
        unused = sorted(offered.keys() - set(chosen))
        report = (
            f"Loaded {len(chosen)} tensors from {self.source}. Left as built: {_some(kept)}. Not used: {_some(unused)}."
        )
        if source.not_taken:
            report += f" Only the weights are taken, and not {_some(source.not_taken, _ENTRIES_SHOWN)}."
        return {name: offered[name].load for name in chosen}, report

    def _in_names_of(self, model: Any, own: Mapping[str, Any], source: Source) -> dict[str, Stored]:
        offered = {self._renamed(plain_name(name)): item for name, item in source.tensors.items()}
        if own.keys().isdisjoint(offered):
            unwrapped = {name.removeprefix(_PARALLEL_PREFIX): item for name, item in offered.items()}
            offered = offered if own.keys().isdisjoint(unwrapped) else unwrapped
        if adapter.has_adapter(model):
            return _in_adapter_names(model, offered) if source.is_adapter_folder else offered
        fits = all(name in own and item.shape == getattr(own[name], "shape", None) for name, item in offered.items())
        if source.is_model_folder and hasattr(model, "base_model_prefix") and not fits and not self.rename:
            return self._converted(model, offered)
        return offered

    def _renamed(self, name: str) -> str:
        return next((new + name.removeprefix(old) for old, new in self.rename.items() if name.startswith(old)), name)

    def _converted(self, model: Any, offered: dict[str, Stored]) -> dict[str, Stored]:
        """As from_pretrained would read them into this transformers model."""
        tensors = {name: item.load() for name, item in offered.items()}
        try:
            converted, unused = from_saved_form(tensors, model)
        except Exception as error:
            raise ResumableError(
                f"The tensors in {self.source} are not all the model's, and {type(model).__name__}.from_pretrained "
                f"cannot convert them: {error!r}. To take those whose names match, name the weights file itself.",
                kind="init_foreign_tensors",
            ) from error
        # Those without a place are only reported, and may have been renamed.
        strays = {name: Stored.of(torch.empty(0)) for name in unused}
        return strays | {plain_name(name): Stored.of(tensor) for name, tensor in converted.items()}


@dataclass(frozen=True)
class Built:
    """A model as the script gives it, with what is to be loaded into it."""

    module: nn.Module
    left_out: set[str]  # The names of tensors that no bundle holds.
    given: Lazy = field(default_factory=dict)
    source: Source | None = None  # Of `init`, at the first start.
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Model:
    """For `fit` and `prepare`, in place of a module or of the function that builds it.

    Args:
        module: The module, or a function that builds it.
        init: Weights for the first start. A resume is refused if the source has since come to hold other weights.
        freeze: Patterns of parameters that are not trained.
        leave_out: Patterns of frozen modules that no bundle holds. The script, or `init`, gives them at each start.
        average: The decay of a moving average, which is what gets validated and exported.
        tokenizer: A Hugging Face tokenizer or processor, which the run stores for `resumable export --hugging-face`.
    """

    module: nn.Module | Callable[[], nn.Module]
    _: KW_ONLY
    init: Weights | str | os.PathLike[str] | None = None
    freeze: Patterns = ()
    leave_out: Patterns = ()
    average: float | None = None
    tokenizer: Any = None

    def __post_init__(self) -> None:
        if self.average is not None and not 0 < self.average < 1:
            raise ResumableError(
                f"average is a decay between 0 and 1, such as 0.999; not {self.average}.", kind="bad_average"
            )
        if self.tokenizer is not None and not hasattr(self.tokenizer, "save_pretrained"):
            raise ResumableError(
                f"tokenizer must have a save_pretrained method, but got a {type(self.tokenizer).__name__}. "
                "Pass what AutoTokenizer.from_pretrained or AutoProcessor.from_pretrained returns.",
                kind="bad_tokenizer",
            )

    @property
    def weights(self) -> Weights | None:
        """`init`, also where it was given as a path."""
        return self.init if self.init is None or isinstance(self.init, Weights) else Weights(self.init)

    def build(self, is_first_start: bool) -> Built:
        """Build and freeze the module, and find the tensors to load into it.

        Args:
            is_first_start: Whether there is no bundle, so that all weights come from the script and from `init`.
        """
        module = self.module if isinstance(self.module, nn.Module) else self.module()
        parameters = {plain_name(name): p for name, p in module.named_parameters(remove_duplicate=False)}
        for name in matching(parameters, self.freeze, "The freeze"):
            parameters[name].requires_grad_(False)
        left_out = (
            matching(map(plain_name, module.state_dict()), self.leave_out, "The leave_out") if self.leave_out else set()
        )
        if trained := sorted(name for name in left_out if name in parameters and parameters[name].requires_grad):
            raise ResumableError(
                f"{trained[0]} is trained, so a bundle must hold it. Freeze it, or do not leave it out.",
                kind="trained_left_out",
            )
        weights = self.weights
        if weights is None or not (is_first_start or left_out):
            return Built(module, left_out)
        source = weights.open()
        given, report = weights.select(module, source)
        if is_first_start:
            return Built(module, left_out, given, source, [report])
        return Built(module, left_out, {name: load for name, load in given.items() if name in left_out})


def _in_adapter_names(model: Any, offered: dict[str, Stored]) -> dict[str, Stored]:
    """An adapter file leaves the adapter's own name out of its tensors' names."""
    names = {adapter.file_key(model, plain_name(name)): plain_name(name) for name in model.state_dict()}
    names |= adapter.adapter_keys(model, adapter.active_adapters(model)[0])[0]
    return {names.get(key, key): item for key, item in offered.items()}


def _some(names: list[str], shown: int = _NAMES_SHOWN) -> str:
    listing = ", ".join(names[:shown]) or "none"
    return f"{listing} and {len(names) - shown} more" if len(names) > shown else listing
