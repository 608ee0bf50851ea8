"""How far a run has got: its place in the data, and its other counters."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


# These fields are part of the stored format: a ledger record whose counters are not exactly these counts as corrupt.
@dataclass(kw_only=True)
class Progress:
    """A run's counters, as `run.progress` and `rs.read(path).progress` give them. A resume restores them all.

    Args:
        step: Finished steps, skipped ones included.
        epoch: Finished epochs.
        cur_step: Steps finished in the present epoch.
        updates: Steps that changed the weights.
        skipped_steps: Steps that were skipped, usually because a loss or gradient was not finite.
        skips_in_a_row: Steps skipped since the last update.
        samples: Training samples seen, by all ranks together.
        weight: The total weight behind the finite losses: samples, tokens or frames.
        best_score: The monitored score of the best validation, or None before there is a finite one.
        best_step: The step of that validation.
        best_nonfinite: Validation samples left out of the best score because their value was not finite.
        improved_score: The last score that was better by more than `EarlyStop.min_delta`. Patience runs from it.
        improved_step: The step of that score.
        stale_validations: Validations since that score.
        stale_steps: Steps from that score to the latest validation.
        seconds: Time spent on the training that was kept, so a replayed step counts once. `==` ignores it.

    Example:
        >>> with rs.Run("runs/counted", verbose=False) as run:
        ...     data = rs.Loader(torch.randn(8, 2), batch_size=2)
        ...     model = run.fit(nn.Linear(2, 1), lambda net, x: net(x).square().mean(), train=data, max_steps=5)
        >>> progress = rs.read("runs/counted").progress
        >>> progress.step, progress.epoch, progress.cur_step, progress.samples
        (5, 1, 1, 10)
    """

    step: int = 0
    epoch: int = 0
    cur_step: int = 0
    updates: int = 0
    skipped_steps: int = 0
    skips_in_a_row: int = 0
    samples: int = 0
    weight: float = 0.0
    best_score: float | None = None
    best_step: int | None = None
    best_nonfinite: float = 0.0
    improved_score: float | None = None
    improved_step: int = 0
    stale_validations: int = 0
    stale_steps: int = 0
    seconds: float = field(default=0.0, compare=False)

    def advance(self, record: Mapping[str, Any]) -> None:
        """Count a finished step. The training loop and the readers of the ledger both do, so they always agree.

        Args:
            record: The step's record in the ledger, a `StepRecord`.
        """
        self.step = record["step"]
        self.seconds = record["seconds"]
        self.samples += record["samples"]
        self.weight += record["weight"]
        if "ends_epoch" in record:
            self.epoch += 1
            self.cur_step = 0
        else:
            self.cur_step += 1
        if "skipped" in record:
            self.skipped_steps += 1
            self.skips_in_a_row += 1
        elif "idle" not in record:
            self.updates += 1
            self.skips_in_a_row = 0
