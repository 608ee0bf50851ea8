"""A step is a fixed, global list of micro-batches. Ranks only share it out."""

from collections.abc import Iterator
from typing import Any

from resumable.distributed.seeding import Seeds
from resumable.errors import ResumableError
from resumable.samplers import Batch, BatchSampler, ShardSampler, split


class StepPlan:
    """The training steps of every epoch.

    `layout` says which samples make a step. It normally matches the sampler and `micro_batches`, but a resume with
    another batch size keeps the saved one and only cuts its steps differently: for good if a step holds as much as
    before, and otherwise until the epoch ends. Either way no sample is repeated or lost.
    """

    def __init__(self, sampler: BatchSampler, seeds: Seeds, micro_batches: int, equal_shares: int = 1) -> None:
        if micro_batches % equal_shares:
            raise ResumableError(
                f"equal_shares needs micro_batches ({micro_batches}) to be a multiple of the ranks ({equal_shares}).",
                kind="unequal_micro_batches",
            )
        if equal_shares > 1 and isinstance(sampler, ShardSampler):
            raise ResumableError(
                "Shards cannot give equal shares, as each micro-batch reads a stream of its own.",
                kind="shards_equal_shares",
            )
        self.seeds, self.micro_batches = seeds, micro_batches
        self._sampler, self._shares, self._fill = sampler, equal_shares, equal_shares > 1
        self._order_seed = seeds.order if sampler.seed is None else sampler.seed
        holds = sampler.capacity * micro_batches
        self._own: dict[str, Any] = {"limits": sampler.limits, "width": micro_batches, "holds": holds}
        self._use(self._own)
        if not self.length:
            raise ResumableError(
                f"{sampler.num_samples} samples do not fill one step of {micro_batches} micro-batches. "
                "Make the batches smaller, or turn off drop_last.",
                kind="too_few_samples",
            )

    def _use(self, layout: dict[str, Any]) -> None:
        self.layout = layout
        self._source = self._sampler if layout == self._own else self._sampler.with_limits(layout["limits"])
        self.length = self._source.step_count(layout["width"], fill=self._fill)

    def resume(self, layout: dict[str, Any], epoch: int, cur_step: int) -> tuple[int, int]:
        """Returns the epoch and the step in it to go on from."""
        if layout.get("limits", {}).keys() == self._own["limits"].keys() and (cur_step or self._equivalent(layout)):
            self._use(layout)
        if cur_step < self.length:
            return epoch, cur_step
        self.start_epoch()  # The data set has shrunk to less than has been seen.
        return epoch + 1, 0

    def start_epoch(self) -> None:
        if self.is_provisional:
            self._use(self._own)

    @property
    def is_provisional(self) -> bool:
        return not self._equivalent(self.layout)

    def _equivalent(self, layout: dict[str, Any]) -> bool:
        if layout["width"] == self._own["width"]:
            return layout == self._own
        return layout["holds"] == self._own["holds"]

    @property
    def left_out(self) -> int:
        """Samples that each epoch loses to equal shares."""
        width, samples = self.layout["width"], self._sampler.num_samples
        if self._sampler.limits.get("drop_last") or not self._fill:
            return 0
        return samples % (width if self.length < self._source.step_count(width) else self._shares)

    def total_steps(self, epochs: int, step: int, epoch: int, cur_step: int) -> int:
        later = self._sampler.step_count(self.micro_batches, fill=self._fill) if self.is_provisional else self.length
        return step + max(0, self.length - cur_step + (epochs - epoch - 1) * later) if epochs > epoch else step

    def steps(self, epoch: int, start: int) -> Iterator[list[Batch]]:
        recut = self.layout != self._own
        if isinstance(self._source, ShardSampler):
            for batches in self._source.streams(self._order_seed, epoch, self.layout["width"], start):
                yield [part for b in batches for part in (cut(b, self._sampler.largest_batch(b), 1) if recut else [b])]
            return
        for samples, size in self._source.steps(self._order_seed, epoch, self.layout["width"], start, fill=self._fill):
            yield cut(samples, self._sampler.largest_batch(samples) if recut else size, self._shares)


def cut(samples: Batch, batch_size: int, shares: int) -> list[Batch]:
    """As few micro-batches as hold the samples, in `shares` runs that match batch for batch."""
    if shares == 1 and 0 < len(samples) <= batch_size:
        return [samples]
    each = len(samples) // shares
    count = -(-each // batch_size)
    if not each:
        return []
    return [batch for share in range(shares) for batch in split(samples[share * each : (share + 1) * each], count)]
