"""Which samples make each training step.

A step is a fixed list of micro-batches, whatever the number of ranks. The ranks only share that list out.
"""

from collections.abc import Iterator
from typing import Any

from resumable.distributed.seeding import Seeds
from resumable.errors import ResumableError
from resumable.samplers import Batch, BatchSampler, ShardSampler, split


class StepPlan:
    """The training steps of every epoch.

    `layout` says which samples make a step, and is stored in each checkpoint. It has the sampler's "limits", the
    "width" (micro-batches in a step), and how many samples or tokens a step "holds".

    The layout normally matches the sampler and `micro_batches`. A resume with another batch size keeps the saved one
    and only cuts its steps into other micro-batches: for good if a step holds as much as before, and otherwise until
    the epoch ends. Either way no sample is repeated or lost.

    Args:
        sampler: The training loader's sampler.
        seeds: The run's seeds. The order comes from `seeds.order`, unless the sampler has a seed of its own.
        micro_batches: The micro-batches in one step, on all ranks together.
        equal_shares: The number of ranks, if each must get batches of the same sizes. Otherwise 1.

    Raises:
        ResumableError: If the data does not fill one step, or cannot be shared equally.
    """

    def __init__(self, sampler: BatchSampler, seeds: Seeds, micro_batches: int, equal_shares: int = 1) -> None:
        if micro_batches % equal_shares:
            next_multiple = (micro_batches // equal_shares + 1) * equal_shares
            raise ResumableError(
                f"equal_shares needs micro_batches ({micro_batches}) to be a multiple of the ranks ({equal_shares}). "
                f"Write micro_batches={next_multiple}, for example.",
                kind="unequal_micro_batches",
            )
        if equal_shares > 1 and isinstance(sampler, ShardSampler):
            raise ResumableError(
                f"Shards cannot give equal shares to {equal_shares} ranks, as each micro-batch reads a stream of its "
                "own. Turn off equal_shares, or use a data set that is read by index.",
                kind="shards_equal_shares",
            )
        self.seeds = seeds
        self.micro_batches = micro_batches
        self._sampler = sampler
        self._shares = equal_shares
        self._fill = equal_shares > 1
        self._order_seed = seeds.order if sampler.seed is None else sampler.seed
        self._requested_layout: dict[str, Any] = {
            "limits": sampler.limits,
            "width": micro_batches,
            "holds": sampler.capacity * micro_batches,
        }
        self._use(self._requested_layout)
        if not self.length:
            raise ResumableError(
                f"{sampler.num_samples} samples do not fill one step of {micro_batches} micro-batches. "
                "Make the batches smaller, or turn off drop_last.",
                kind="too_few_samples",
            )

    def resume(self, layout: dict[str, Any], epoch: int, cur_step: int) -> tuple[int, int]:
        """Take over a checkpoint's layout, where that is needed to go on from its position.

        Args:
            layout: The checkpoint's layout.
            epoch: The checkpoint's epoch.
            cur_step: How many steps of that epoch are done.

        Returns:
            The epoch, and the step in it, to go on from.
        """
        is_same_kind_of_sampler = layout.get("limits", {}).keys() == self._requested_layout["limits"].keys()
        if is_same_kind_of_sampler and (cur_step > 0 or self._is_equivalent(layout)):
            self._use(layout)
        if cur_step < self.length:
            return epoch, cur_step
        self.start_epoch()  # The data set has shrunk to less than has been seen.
        return epoch + 1, 0

    def start_epoch(self) -> None:
        """Drop a saved layout that was only kept to finish its epoch."""
        if self.is_provisional:
            self._use(self._requested_layout)

    @property
    def is_provisional(self) -> bool:
        """Whether the layout will change when this epoch ends."""
        return not self._is_equivalent(self.layout)

    @property
    def left_out(self) -> int:
        """How many samples each epoch loses to equal shares."""
        if self._sampler.limits.get("drop_last") or not self._fill:
            return 0
        width = self.layout["width"]
        loses_last_step = self.length < self._layout_sampler.step_count(width)
        if loses_last_step:
            return self._sampler.num_samples % width
        return self._sampler.num_samples % self._shares

    def total_steps(self, epochs: int, step: int, epoch: int, cur_step: int) -> int:
        """Return the number of the run's last step.

        Args:
            epochs: How many epochs the run has in all.
            step: How many steps are done in all.
            epoch: The present epoch, counted from 0.
            cur_step: How many steps of that epoch are done.
        """
        if epoch >= epochs:
            return step
        later_length = self.length
        if self.is_provisional:
            later_length = self._sampler.step_count(self.micro_batches, fill=self._fill)
        later_epochs = epochs - epoch - 1
        remaining = self.length - cur_step + later_epochs * later_length
        return step + max(0, remaining)

    def steps(self, epoch: int, start: int) -> Iterator[list[Batch]]:
        """Yield each step of an epoch, as the micro-batches of all ranks.

        Args:
            epoch: The epoch, counted from 0.
            start: How many of its steps to skip.
        """
        width = self.layout["width"]
        must_recut = self.layout != self._requested_layout
        if isinstance(self._layout_sampler, ShardSampler):
            for batches in self._layout_sampler.streams(self._order_seed, epoch, width, start):
                yield self._recut_each(batches) if must_recut else batches
            return
        for samples, planned_size in self._layout_sampler.steps(self._order_seed, epoch, width, start, fill=self._fill):
            batch_size = self._sampler.largest_batch(samples) if must_recut else planned_size
            yield cut(samples, batch_size, self._shares)

    def _recut_each(self, batches: list[Batch]) -> list[Batch]:
        """Batches of different streams stay apart, as they come from different shards."""
        parts = []
        for batch in batches:
            parts += cut(batch, self._sampler.largest_batch(batch), 1)
        return parts

    def _use(self, layout: dict[str, Any]) -> None:
        self.layout = layout
        self._layout_sampler = self._sampler
        if layout != self._requested_layout:
            self._layout_sampler = self._sampler.with_limits(layout["limits"])
        self.length = self._layout_sampler.step_count(layout["width"], fill=self._fill)

    def _is_equivalent(self, layout: dict[str, Any]) -> bool:
        """Tell whether a layout's steps hold what the script asks for, even if in another number of micro-batches."""
        if layout["width"] == self._requested_layout["width"]:
            return layout == self._requested_layout
        return layout["holds"] == self._requested_layout["holds"]


def cut(samples: Batch, batch_size: int, shares: int) -> list[Batch]:
    """Cut a step's samples into as few micro-batches as hold them.

    Args:
        samples: The samples' indices.
        batch_size: The most that one micro-batch may hold.
        shares: Into how many equal shares the samples are divided first. The shares match batch for batch, and
            samples that are left over are dropped.
    """
    if shares == 1 and 0 < len(samples) <= batch_size:
        return [samples]
    share_size = len(samples) // shares
    if not share_size:
        return []
    batches_per_share = (share_size + batch_size - 1) // batch_size
    batches = []
    for share in range(shares):
        first = share * share_size
        batches += split(samples[first : first + share_size], batches_per_share)
    return batches
