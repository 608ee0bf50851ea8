"""Which samples make each training step.

A step is a fixed list of micro-batches, whatever the number of ranks. The ranks only share that list out.
"""

import copy
import itertools
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from resumable.data.rest_of_epoch import Stretch, line_of
from resumable.data.step_sizes import EpochLayouts, Layout, MicroBatches
from resumable.data.workers import Order
from resumable.distributed.seeding import Seeds
from resumable.errors import ResumableError
from resumable.samplers import Batch, BatchSampler, ShardSampler, split


class PlannedStep(NamedTuple):
    """A step's `micro_batches`, and whether it `is_last` in its epoch."""

    micro_batches: list[Batch]
    is_last: bool


class Plan(Protocol):
    """The steps of one epoch at a time.

    Attributes:
        epoch: The present one, counted from 0.
        layouts: Its layouts.
        order: The sampler and the seed that its samples come from.
    """

    epoch: int
    layouts: EpochLayouts
    order: Order

    def resume(self, layout: Layout, epoch: int, step: int, cur_step: int, is_changed: bool) -> int:
        """Go to a checkpoint's `epoch`, and return how many steps of the present one are then done.

        `EpochLayouts.resume` describes `layout`, `step`, `cur_step` and `is_changed`.
        """

    def next_epoch(self, steps_before: int) -> None:
        """Move on to the next epoch, which has so many of the run's `steps_before` it."""

    def steps(self, start: int) -> Iterator[PlannedStep]:
        """Yield the epoch's steps, but for the first `start` of them."""

    def steps_until(self, epochs: int, cur_step: int) -> int | None:
        """Count the steps from `cur_step` of this epoch until `epochs` are finished. None if that is not known."""

    def notes(self, cur_step: int) -> list[str]:
        """What the user should know of the steps after `cur_step`."""
        return []


class StepPlan(Plan):
    """The training steps of one of our samplers. Any of them can be found at once.

    Args:
        sampler: The training loader's sampler.
        seeds: The run's seeds. The order comes from `seeds.order`, unless the sampler has a seed of its own.
        micro_batches: In each step, on all ranks together.
        equal_shares: The number of ranks, if each must get batches of the same sizes. Otherwise 1.

    Attributes:
        length: The present epoch's steps.

    Raises:
        ResumableError: If the data does not fill one step, or cannot be shared equally.
    """

    def __init__(self, sampler: BatchSampler, seeds: Seeds, micro_batches: MicroBatches, equal_shares: int = 1) -> None:
        micro_batches.require_multiples(equal_shares, "equal_shares is on")
        if equal_shares > 1 and isinstance(sampler, ShardSampler):
            raise ResumableError(
                f"Shards cannot give equal shares to {equal_shares} ranks, as each micro-batch reads a stream of its "
                "own. Turn off equal_shares, or use a data set that is read by index.",
                kind="shards_equal_shares",
            )
        self._sampler = sampler
        self._first_sampler = sampler  # With the limits of the epoch's first layout.
        self._shares = equal_shares
        self._fill = equal_shares > 1
        for count in micro_batches.counts:
            if not sampler.step_count(count, fill=self._fill):
                raise ResumableError(
                    f"{sampler.num_samples} samples do not fill one step of {count} micro-batches. "
                    "Make the batches smaller, or turn off drop_last.",
                    kind="too_few_samples",
                )
        self._seed = seeds.order if sampler.seed is None else sampler.seed
        self.epoch = 0
        self.layouts = EpochLayouts(sampler.limits, sampler.capacity, micro_batches)
        self._lay_out()

    def resume(self, layout: Layout, epoch: int, step: int, cur_step: int, is_changed: bool) -> int:
        """Go on from a checkpoint, as `Plan.resume` describes."""
        self.epoch = epoch
        self.layouts.resume(layout, step, cur_step, is_changed)
        self._lay_out()
        if cur_step < self.length:
            return cur_step
        self.next_epoch(step)  # The data set has shrunk to less than has been seen.
        return 0

    def next_epoch(self, steps_before: int) -> None:
        """Move on to the next epoch, which has so many of the run's `steps_before` it."""
        self.epoch += 1
        self.layouts.start_epoch(steps_before)
        self._lay_out()

    def steps(self, start: int) -> Iterator[PlannedStep]:
        """Yield the epoch's steps, but for the first `start` of them."""
        ends = [stretch.first_step for stretch in self._stretches] + [self.length]
        parts = [itertools.islice(self._first_steps(start), max(0, ends[0] - start))]
        for stretch, end in zip(self._stretches, ends[1:], strict=True):
            first = max(start, stretch.first_step)
            groups = itertools.islice(stretch.steps(first - stretch.first_step), max(0, end - first))
            parts.append(map(self._recut, groups))  # type: ignore[arg-type]
        for finished, micro_batches in enumerate(itertools.chain(*parts), start + 1):
            yield PlannedStep(micro_batches, is_last=finished >= self.length)

    def steps_until(self, epochs: int, cur_step: int) -> int:
        """Count the steps from `cur_step` of this epoch until `epochs` are finished."""
        plan = copy.copy(self)
        plan.layouts = copy.copy(self.layouts)
        steps = -cur_step
        while plan.epoch < epochs:
            if plan.epoch > self.epoch and not plan.layouts.changes:  # All later epochs are like this one.
                return steps + plan.length * (epochs - plan.epoch)
            steps += plan.length
            plan.next_epoch(plan.layouts.steps_before + plan.length)
        return max(0, steps)

    def notes(self, cur_step: int) -> list[str]:
        """What the user should know of the steps after `cur_step`."""
        notes = []
        if self.layouts.is_provisional(cur_step):
            notes.append("The new batch plan starts with the next epoch. Until then, steps keep their samples.")
        if self.left_out:
            notes.append(f"Equal shares leave {self.left_out} samples out of each epoch.")
        return notes

    @property
    def left_out(self) -> int:
        """How many samples each epoch loses to equal shares."""
        if self._sampler.limits.get("drop_last") or not self._fill:
            return 0
        width = self.layouts.first["width"]
        loses_last_step = self._first_sampler.step_count(width, fill=True) < self._first_sampler.step_count(width)
        if loses_last_step:
            return self._sampler.num_samples % width
        return self._sampler.num_samples % self._shares

    def _lay_out(self) -> None:
        first = self.layouts.first
        if first["limits"] == self._sampler.limits:
            self._first_sampler = self._sampler
        elif first["limits"] != self._first_sampler.limits:
            self._first_sampler = self._sampler.with_limits(first["limits"])
        sampler = self._first_sampler
        self.order = Order(sampler, self._seed)
        self.length = sampler.step_count(first["width"], fill=self._fill)
        self._stretches: list[Stretch] = []
        for change in self.layouts.changes:
            if change["from"] >= self.length:
                break
            if self._stretches:
                rest = self._stretches[-1].rest_after(change["from"] - self._stretches[-1].first_step)
            else:
                line = line_of(sampler, self._seed, self.epoch, first["width"], self._fill)
                rest = line.rest_after(change["from"])
            self._stretches.append(Stretch(line, rest, change, sampler.capacity, fewest=self._shares))
            self.length = change["from"] + self._stretches[-1].length

    def _first_steps(self, start: int) -> Iterator[list[Batch]]:
        """The steps of the epoch's first layout."""
        sampler = self._first_sampler
        width = self.layouts.first["width"]
        must_recut = sampler is not self._sampler
        if isinstance(sampler, ShardSampler):
            for batches in sampler.streams(self._seed, self.epoch, width, start):
                yield self._recut(batches) if must_recut else batches
            return
        for samples, planned_size in sampler.steps(self._seed, self.epoch, width, start, fill=self._fill):
            batch_size = self._sampler.largest_batch(samples) if must_recut else planned_size
            yield cut(samples, batch_size, self._shares)

    def _recut(self, groups: list[Batch]) -> list[Batch]:
        """Cut groups of samples to the script's limits. They stay apart, as they differ in their shards or lengths."""
        if self._fill:
            groups = [list(itertools.chain.from_iterable(groups))]
        return [batch for group in groups for batch in cut(group, self._sampler.largest_batch(group), self._shares)]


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
