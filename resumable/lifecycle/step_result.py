"""What a client tells the life cycle of a step that it has finished."""

from dataclasses import dataclass, field

from resumable.data.source import StepBatches
from resumable.history.records import Skip, StepRecord
from resumable.lifecycle.stop_requests import Request


@dataclass
class StepResult:
    """A finished step. All but `figures` must be the same on every rank.

    Args:
        values: The step's metrics, by tag.
        weight: The samples, tokens or frames behind its loss. None means its samples.
        skip: If it was skipped, why.
        is_idle: Whether it had nothing to learn from, so that it is neither an update nor a skip.
        is_passed_over: Whether it was idle because a rollback has left out its data.
        owes_validation: Whether a validation is due before the next step.
        requests: Those of all ranks, if the client has pooled `Lifecycle.poll()` in a collective of its own. With
            None, the life cycle asks the ranks itself.
        figures: Each rank's own figures, for the curves.
        data_checksum: Of all ranks' batches, as `take_checksum` gives it.
    """

    values: dict[str, float]
    weight: float | None = None
    skip: Skip | None = None
    is_idle: bool = False
    is_passed_over: bool = False
    owes_validation: bool = False
    requests: set[Request] | None = None
    figures: list[list[float]] = field(default_factory=list)
    data_checksum: str | None = None

    def as_record(self, number: int, batches: StepBatches, seconds: float) -> StepRecord:
        """Make the step's line of the ledger.

        Args:
            number: The step's number, from 1.
            batches: What it trained on.
            seconds: Of training so far, with this step.
        """
        samples = sum(map(len, batches.all_samples))
        weight = float(samples) if self.weight is None else self.weight
        record = StepRecord(
            kind="step", step=number, samples=samples, weight=weight, values=self.values, seconds=seconds
        )
        if self.data_checksum and not self.is_passed_over:
            record["data"] = self.data_checksum
        if self.skip:
            record["skipped"] = self.skip
        elif self.is_idle:
            record["idle"] = True
        if self.is_passed_over:
            record["passed_over"] = True
        if batches.ends_epoch:
            record["ends_epoch"] = True
        return record
