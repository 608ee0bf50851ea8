"""`rs.Model` and `rs.Weights`: how a model starts, and which of its parts are trained, averaged and stored."""

import os
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from torch import nn

from resumable.errors import ResumableError
from resumable.lifecycle.state.model_state import plain_name
from resumable.training.patterns import Patterns, as_list, matching
from resumable.training.weight_selection import TensorReaders, WeightSelection
from resumable.training.weight_sources import WeightSource, open_source


@dataclass(frozen=True)
class Weights:
    """Initial weights for `rs.Model(init=...)`, and which of them to take.

    It replaces `model.load_state_dict(torch.load(path), strict=False)`. Only weights are taken, and no code in the
    source is run. The run reports what was loaded, what was left as built, and what was not used.

    A pattern is the name of a tensor or of a module in your model, in which `*` stands for anything. A pattern that
    matches nothing is an error, and so is a chosen tensor of another shape than the model's.

    Args:
        source: A run's folder or URL, a safetensors file, a file of `torch.save`, or a folder that `save_pretrained`
            or the Hugging Face Trainer has written.
        include: Patterns of the tensors to take.
        exclude: Patterns of the tensors to leave as they were built, even if `include` matches them.
        rename: Prefixes of the source's names, and what each becomes, such as `{"net.": ""}`. The first that fits a
            name counts. The "module." of DistributedDataParallel is dropped without it.
        which: If the source is a run, the checkpoint: "last", "best", a step or a checkpoint's name.
        key: If the source holds several models, the file's entry or the run's name for the one to take.

    Example:
        Take a pretrained body, and keep a new head:

        >>> pretrained = nn.ModuleDict({"encoder": nn.Linear(4, 4), "head": nn.Linear(4, 10)})
        >>> torch.save(pretrained.state_dict(), "pretrained.pt")
        >>> init = rs.Weights("pretrained.pt", rename={"encoder.": "body."}, exclude="head")
        >>> with rs.Run("runs/weights", seed=1, verbose=False) as run:
        ...     module = nn.ModuleDict({"body": nn.Linear(4, 4), "head": nn.Linear(4, 2)})
        ...     model, optimizer = run.prepare(rs.Model(module, init=init))
        >>> torch.equal(model.body.weight, pretrained.encoder.weight)
        True
    """

    source: str | os.PathLike[str]
    _: KW_ONLY
    include: Patterns = "*"
    exclude: Patterns = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    which: int | str = "last"
    key: str | None = None

    def __post_init__(self) -> None:
        # The patterns are read more than once, which a generator would not survive.
        object.__setattr__(self, "include", tuple(as_list(self.include)))
        object.__setattr__(self, "exclude", tuple(as_list(self.exclude)))

    def open(self) -> WeightSource:
        """Find the source's tensors. A run calls this itself.

        Raises:
            ResumableError: The source is missing, or holds no weights that can be read.
        """
        return open_source(self.source, self.which, self.key)

    def select(self, model: nn.Module, source: WeightSource) -> tuple[TensorReaders, str]:
        """Match the source's tensors with a model's. A run calls this itself.

        Args:
            model: The model that the tensors are for, which is not changed.
            source: What `open` returned.

        Returns:
            For each tensor to load, a function that reads it; and a report for the user.
        """
        selection = WeightSelection(model, source, self.source, self.rename)
        chosen = selection.choose(self.include, self.exclude)
        return chosen, selection.report(chosen)


@dataclass(frozen=True)
class Built:
    """A model as the script gives it, with what is still to be loaded into it.

    Args:
        module: The module, with its parameters frozen as asked.
        left_out: The names of the tensors that no checkpoint holds.
        given: The tensors that `init` gives at this start.
        source: The opened `init`, at the first start only.
        notes: What to tell the user.
    """

    module: nn.Module
    left_out: set[str]
    given: TensorReaders = field(default_factory=dict)
    source: WeightSource | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Model:
    """A model with options: its initial weights, its frozen parts, a moving average and a tokenizer.

    Pass it to `rs.fit` or `run.prepare` in place of a module, or of the function that builds one. A pattern is the
    name of a tensor or of a module, in which `*` stands for anything. A pattern that matches nothing is an error.

    Args:
        module: The module, or a function without arguments that builds it.
        init: The weights for the first start: a path, or `rs.Weights` to choose among them. A resume is refused if
            the source has since come to hold other weights.
        freeze: Patterns of parameters that are not trained.
        leave_out: Patterns of frozen modules that no checkpoint holds, such as a large teacher. The script, or `init`,
            must give them the same values at every start.
        average: The decay of a moving average of the trained parameters, such as 0.999. The average is what gets
            validated and exported.
        tokenizer: A Hugging Face tokenizer or processor, which the run stores for `resumable export --hugging-face`.

    Raises:
        ResumableError: `average` is not between 0 and 1, or `tokenizer` has no `save_pretrained`.

    Example:
        >>> def build():
        ...     return nn.ModuleDict({"body": nn.Linear(4, 4), "head": nn.Linear(4, 2)})
        >>> with rs.Run("runs/model", seed=1, verbose=False) as run:
        ...     model, optimizer = run.prepare(rs.Model(build, freeze="body", average=0.999))
        >>> [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        ['head.weight', 'head.bias']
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
                f"average must be a decay between 0 and 1, such as 0.999, but got {self.average}.", kind="bad_average"
            )
        if self.tokenizer is not None and not hasattr(self.tokenizer, "save_pretrained"):
            raise ResumableError(
                f"tokenizer must have a save_pretrained method, but got a {type(self.tokenizer).__name__}. "
                "Pass what AutoTokenizer.from_pretrained or AutoProcessor.from_pretrained returns.",
                kind="bad_tokenizer",
            )

    @property
    def weights(self) -> Weights | None:
        """`init` as `Weights`, also where it was given as a path."""
        if self.init is None or isinstance(self.init, Weights):
            return self.init
        return Weights(self.init)

    def build(self, is_first_start: bool) -> Built:
        """Build and freeze the module, and find the tensors to load into it. A run calls this itself.

        Args:
            is_first_start: Whether there is no checkpoint, so that all weights come from the script and from `init`.

        Raises:
            ResumableError: A pattern matches nothing, a trained parameter is left out, or `init` does not fit.
        """
        module = self.module if isinstance(self.module, nn.Module) else self.module()
        named_parameters = module.named_parameters(remove_duplicate=False)
        parameters = {plain_name(name): parameter for name, parameter in named_parameters}
        for name in matching(parameters, self.freeze, "freeze"):
            parameters[name].requires_grad_(False)
        left_out = self._left_out_names(module, parameters)

        weights = self.weights
        is_init_needed = is_first_start or bool(left_out)
        if weights is None or not is_init_needed:
            return Built(module, left_out)
        source = weights.open()
        given, report = weights.select(module, source)
        if is_first_start:
            return Built(module, left_out, given, source, [report])
        # All other tensors come from the checkpoint.
        return Built(module, left_out, {name: read for name, read in given.items() if name in left_out})

    def _left_out_names(self, module: nn.Module, parameters: dict[str, nn.Parameter]) -> set[str]:
        if not self.leave_out:
            return set()
        left_out = matching(map(plain_name, module.state_dict()), self.leave_out, "leave_out")
        for name in sorted(left_out):
            if name in parameters and parameters[name].requires_grad:
                raise ResumableError(
                    f"{name} is trained, so checkpoints must hold it, but leave_out= matches it. "
                    "Add it to freeze=, or remove it from leave_out=.",
                    kind="trained_left_out",
                )
        return left_out
