"""One step, as a training loop sees it."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.optim import Optimizer

from resumable.devices.numbers import Number
from resumable.training.loss_output import Mean, Sum
from resumable.training.step_runner import StepRunner


class Step:
    """One step of your own loop. It replaces `loss.backward()`, clipping, `optimizer.step()` and `zero_grad()`.

    You get it from `run.steps`. Iterating over it gives this rank's micro-batches, on the device and under autocast.
    That may be done more than once, and a rank may have none.

    Args:
        runner: Does the work. It is not for users.

    Attributes:
        number: Counted from 1, as in the history.
        epoch: The number of finished epochs.
        cur_step: The number of steps before this one in its epoch.
        ends_epoch: Whether it is the last step of its epoch.
        samples: The indices of the whole step's samples, over all ranks.

    Example:
        >>> with rs.Run("runs/step", verbose=False) as run:
        ...     model, optimizer = run.prepare(nn.Linear(2, 1), lambda model: torch.optim.SGD(model.parameters(), 0.1))
        ...     for step in run.steps(rs.Loader(torch.randn(8, 2), batch_size=2), micro_batches=2):
        ...         for batch in step:
        ...             step.backward(model(batch).square().mean())
        ...         updated = step.update(clip_norm=1.0)
        >>> run.progress.updates
        2
    """

    def __init__(self, runner: StepRunner) -> None:
        self.number = runner.number
        self.epoch = runner.progress.epoch
        self.cur_step = runner.progress.cur_step
        self.ends_epoch = runner.batches.ends_epoch
        self.samples = runner.samples
        self._runner = runner

    def __len__(self) -> int:
        return len(self._runner.batches.requests)

    def __iter__(self) -> Iterator[Any]:
        return self._runner.each_batch()

    @property
    def skipped(self) -> bool:
        """Whether a loss or a gradient was not finite. A skipped step changes no weight, optimizer or buffer."""
        return self._runner.skip is not None

    @property
    def is_filler(self) -> bool:
        """Whether the present batch is a repeat that counts for nothing, which a sharded engine needs to keep step."""
        return self._runner.is_filler

    def every(self, steps: int) -> bool:
        """Say whether this is one of every so many steps.

        Args:
            steps: How many. With 100, it is true in steps 100, 200 and so on.
        """
        return self.number % steps == 0

    def backward(self, result: Any, optimizer: Optimizer | None = None) -> None:
        """Add a loss's gradient. The step's gradient is the weighted mean of all that are added, on all ranks.

        Args:
            result: A mean loss as a tensor, an `rs.Output`, or anything else that a loss function may return. None
                adds nothing.
            optimizer: The optimizer that the loss is for. None means all that have not had their update.
        """
        self._runner.backward(result, optimizer)

    def update(
        self,
        optimizer: Optimizer | None = None,
        *,
        clip_norm: float | None = None,
        norm_type: float = 2,
        closure: Callable[[], None] | None = None,
        ends_step: bool = False,
    ) -> bool:
        """Apply the gradient of the whole step, over all ranks. Call it on every rank, after `for batch in step`.

        Args:
            optimizer: The optimizer to step. None means all that have not had their update.
            clip_norm: The largest norm that the gradient may have, or None for no clipping.
            norm_type: Which norm, from 1 up to `math.inf`.
            closure: A function that repeats the step's backward calls, for an optimizer such as LBFGS.
            ends_step: Promises that nothing follows in this step, which spares the ranks one collective. A later
                `log` is refused, and a later request to save or stop acts only in the next step.

        Returns:
            False if the step is skipped, or if its losses have no weight.
        """
        return self._runner.update(optimizer, clip_norm, norm_type, closure, ends_step)

    def log(self, name: str, value: Number | Mean | Sum) -> None:
        """Record a metric of this step.

        Args:
            name: It is recorded as `train/name`.
            value: A number, of which the history gets the mean over all calls and ranks, or an `rs.Mean` or `rs.Sum`.
        """
        self._runner.log(name, value)
