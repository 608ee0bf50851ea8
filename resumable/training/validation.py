"""`rs.Validation`: what to validate between steps, and how."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from resumable.data.loader import Loader
from resumable.data.torch_loaders import AnyLoader, as_loader
from resumable.errors import ResumableError
from resumable.samplers import whole_number

Loss = Callable[[Any, Any], Any]
Evaluate = Callable[[list[Any]], Mapping[str, Any]]
After = Callable[[dict[str, float]], Any]
Sets = AnyLoader | Mapping[str, AnyLoader]


@dataclass(frozen=True)
class Validation:
    """Makes `run.steps` validate between steps as `fit` does, and once more at the end. A preemption can cut it short.

    Args:
        model: The model to give to `loss`. All prepared models are in evaluation mode meanwhile.
        loss: A function of the model and a batch, as for `Run.fit`.
        valid: A `DataLoader` or an `rs.Loader`, which is named "valid", or a dict of them by name.
        evaluate: A function that gets each set's `predictions`, in data-set order, and returns a dict of more scores.
        every: The steps between two validations. None means after each epoch.
        after: A function that gets the scores, on every rank, while the model is as it was validated.

    Example:
        >>> def loss(model, batch):
        ...     return model(batch).square().mean()
        >>> with rs.Run("runs/validated", verbose=False) as run:
        ...     data = rs.Loader(torch.randn(8, 2), batch_size=2)
        ...     model, _ = run.prepare(nn.Linear(2, 1), lambda model: torch.optim.SGD(model.parameters(), 0.1))
        ...     for step in run.steps(data, validation=rs.Validation(model, loss, data, every=2)):
        ...         for batch in step:
        ...             step.backward(loss(model, batch))
        ...         updated = step.update()
        >>> [step for step, score in rs.read("runs/validated").history("valid/loss")]
        [2, 4]
    """

    model: nn.Module
    loss: Loss
    valid: Sets
    evaluate: Evaluate | None = None
    every: int | None = None
    after: After | None = None

    def __post_init__(self) -> None:
        if self.every is not None:
            whole_number("validate_every", self.every, 1)
        if not self.sets:
            raise ResumableError(
                "A validation needs at least one set, but got an empty dict. Give it an rs.Loader.",
                kind="no_validation_set",
            )
        for name in self.sets:
            if not isinstance(name, str) or name in ("", "train") or "/" in name:
                raise ResumableError(
                    f"A validation set cannot be named {name!r}. Use a word without '/', other than 'train'.",
                    kind="bad_set_name",
                )

    @functools.cached_property
    def sets(self) -> Mapping[str, Loader]:
        """The loaders, by name."""
        given = self.valid if isinstance(self.valid, Mapping) else {"valid": self.valid}
        return {name: as_loader("Validation", loader) for name, loader in given.items()}

    def monitored(self, monitor: str | None) -> str:
        """Check the tag of the score to monitor, or choose the first set's loss.

        Args:
            monitor: What the user has given, if anything.
        """
        first_loss = f"{next(iter(self.sets))}/loss"
        if monitor and monitor.partition("/")[0] not in ("train", *self.sets):
            raise ResumableError(
                f"monitor must name a set and one of its scores, such as {first_loss!r}, but got {monitor!r}.",
                kind="bad_monitor",
            )
        return monitor or first_loss
