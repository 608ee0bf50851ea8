"""The cursor, and the run's other counters."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(kw_only=True)
class Progress:
    step: int = 0  # Finished steps, skipped ones included.
    epoch: int = 0  # Finished epochs.
    cur_step: int = 0  # Steps finished in this epoch.
    updates: int = 0  # Steps that changed the weights.
    skipped_steps: int = 0
    skips_in_a_row: int = 0
    samples: int = 0
    weight: float = 0.0  # Behind the finite losses: samples, tokens or frames.
    best_score: float | None = None
    best_step: int | None = None
    best_nonfinite: float = 0.0  # Validation samples left out of the best score.
    # Patience runs from the last score that was better by min_delta.
    improved_score: float | None = None
    improved_step: int = 0
    stale_validations: int = 0
    stale_steps: int = 0
    seconds: float = field(default=0.0, compare=False)  # Of training that was kept: replayed steps count once.

    def advance(self, record: Mapping[str, Any]) -> None:
        """Count a finished step, given as its ledger record. Readers of the ledger call this too."""
        self.step, self.seconds = record["step"], record["seconds"]
        self.samples += record["samples"]
        self.weight += record["weight"]
        self.epoch, self.cur_step = (self.epoch + 1, 0) if "ends_epoch" in record else (self.epoch, self.cur_step + 1)
        if "skipped" in record:
            self.skipped_steps += 1
            self.skips_in_a_row += 1
        elif "idle" not in record:
            self.updates += 1
            self.skips_in_a_row = 0
