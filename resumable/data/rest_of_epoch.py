"""The samples that an epoch has left when the size of its steps changes, cut into steps of the new size.

An epoch's samples stand in a line, in the order that its first layout gives them. The line's units are single samples
where batches have a fixed size, and whole batches where they have a budget of tokens. What is left of the line is a few
ranges of units, so a change neither repeats nor loses a sample, and reads none.
"""

import bisect
import itertools
import math
from collections.abc import Iterator
from typing import Any, Protocol

from resumable.data.step_sizes import Layout
from resumable.samplers import Batch, BatchSampler, ShardSampler, StatefulDistributedSampler, split

_BLOCK = 4096


class Line(Protocol):
    """An epoch's units.

    Attributes:
        is_of_samples: Whether a unit is a sample. Otherwise it is a batch.
        is_in_streams: Whether each micro-batch of a step should go through a part of its own, as with shards.
    """

    is_of_samples: bool
    is_in_streams: bool = False

    def rest_after(self, steps: int) -> list[range]:
        """The units that are left after so many `steps` of the first layout."""

    def units_from(self, first: int) -> Iterator[Any]:
        """Yield the units from the `first` on."""


def line_of(sampler: BatchSampler, seed: int, epoch: int, width: int, fill: bool) -> Line:
    """Return the line of a `sampler`'s epoch. `BatchSampler.steps` describes `seed`, `epoch`, `width` and `fill`."""
    if isinstance(sampler, ShardSampler):
        return _ShardLine(sampler, seed, epoch, width)
    if isinstance(sampler, StatefulDistributedSampler) and type(sampler).steps is StatefulDistributedSampler.steps:
        return _SampleLine(sampler, seed, epoch, width, fill)
    return _BatchLine(sampler, seed, epoch, width, fill)


class Stretch:
    """The steps of one layout that has taken over in mid-epoch, as if it stayed to the end.

    Args:
        line: The epoch's.
        rest: The units that were left when it took over.
        layout: The layout.
        capacity: What one batch of the line holds.
        fewest: A last step with fewer units than this is left out.

    Attributes:
        length: Its number of steps.
    """

    def __init__(self, line: Line, rest: list[range], layout: Layout, capacity: int, fewest: int) -> None:
        self.first_step: int = layout["from"]
        self._line = line
        units_in_step = layout["holds"] if line.is_of_samples else max(1, round(layout["holds"] / capacity))
        stream_count = 1
        if line.is_in_streams:
            stream_count = layout["width"] if line.is_of_samples else units_in_step
        self._pace = units_in_step // stream_count  # The units that each stream gives to a step.

        units = sum(map(len, rest))
        left_over = units % self._pace
        if left_over < fewest or (line.is_of_samples and layout["limits"].get("drop_last")):
            units -= left_over
        turns = math.ceil(units / self._pace)
        self.length = math.ceil(turns / stream_count)
        full_steps, longer_streams = divmod(turns, stream_count)
        firsts = [(number * full_steps + min(number, longer_streams)) * self._pace for number in range(stream_count)]
        self._streams = [_part(rest, first, end) for first, end in itertools.pairwise([*firsts, units])]

    def rest_after(self, steps: int) -> list[range]:
        """The units that are left after so many of its `steps`."""
        return [units for stream in self._streams for units in _part(stream, steps * self._pace, None)]

    def steps(self, start: int) -> Iterator[list[Batch]]:
        """Yield each of its steps from `start` on, as groups of samples that must not share a micro-batch."""
        streams = [self._units(_part(stream, start * self._pace, None)) for stream in self._streams]
        for _ in range(start, self.length):
            turns = [list(itertools.islice(stream, self._pace)) for stream in streams]
            if self._line.is_of_samples:
                yield [samples for samples in turns if samples]
            else:
                yield [batch for batches in turns for batch in batches]

    def _units(self, ranges: list[range]) -> Iterator[Any]:
        for units in ranges:
            yield from itertools.islice(self._line.units_from(units.start), len(units))


def _part(ranges: list[range], start: int, stop: int | None) -> list[range]:
    """Slice some ranges as if they were one."""
    parts = []
    before = 0
    for units in ranges:
        parts.append(units[max(0, start - before) : None if stop is None else max(0, stop - before)])
        before += len(units)
    return [part for part in parts if part]


class _SampleLine(Line):
    is_of_samples = True

    def __init__(self, sampler: StatefulDistributedSampler, seed: int, epoch: int, width: int, fill: bool) -> None:
        self._sampler = sampler
        self._order = (seed, epoch)
        self._width = width
        self._fill = fill

    def rest_after(self, steps: int) -> list[range]:
        total = self._sampler.num_samples
        done = steps * self._width * self._sampler.batch_size
        if self._fill and steps == self._sampler.step_count(self._width, fill=True) - 1:
            done = min(done, total - self._width)  # The last step borrows from the one before.
        return [range(done, total)]

    def units_from(self, first: int) -> Iterator[int]:
        blocks = self._sampler.with_limits({"batch_size": _BLOCK, "drop_last": False})
        samples = (sample for block, _ in blocks.steps(*self._order, 1, first // _BLOCK) for sample in block)
        return itertools.islice(samples, first % _BLOCK, None)


class _BatchLine(Line):
    is_of_samples = False

    def __init__(self, sampler: BatchSampler, seed: int, epoch: int, width: int, fill: bool) -> None:
        self._steps_from = lambda start: sampler.steps(seed, epoch, width, start, fill=fill)
        counts = (math.ceil(len(samples) / size) for samples, size in self._steps_from(0))
        self._firsts = [0, *itertools.accumulate(counts)]  # Each step's first batch.

    def rest_after(self, steps: int) -> list[range]:
        return [range(self._firsts[steps], self._firsts[-1])]

    def units_from(self, first: int) -> Iterator[Batch]:
        step = bisect.bisect_right(self._firsts, first) - 1
        steps = (split(samples, math.ceil(len(samples) / size)) for samples, size in self._steps_from(step))
        return itertools.islice(itertools.chain.from_iterable(steps), first - self._firsts[step], None)


class _ShardLine(Line):
    is_in_streams = True

    def __init__(self, sampler: ShardSampler, seed: int, epoch: int, width: int) -> None:
        self.is_of_samples = not sampler.max_tokens
        self._sampler = sampler
        self._order = (seed, epoch)
        self._width = width
        counts = sampler.batch_counts(seed, epoch)
        # Where each window begins in the line.
        self._first_batches = [0, *itertools.accumulate(batches for batches, _ in counts)]
        self._first_samples = [0, *itertools.accumulate(samples for _, samples in counts)]

    def rest_after(self, steps: int) -> list[range]:
        rest = self._sampler.rest_of_streams(self._width, steps)
        if not self.is_of_samples:
            return rest
        return [range(self._samples_before(batches.start), self._samples_before(batches.stop)) for batches in rest]

    def units_from(self, first: int) -> Iterator[Any]:
        if not self.is_of_samples:
            return self._sampler.batches_from(*self._order, first)
        window = bisect.bisect_right(self._first_samples, first) - 1
        batch, place = divmod(first - self._first_samples[window], self._sampler.capacity)
        batches = self._sampler.batches_from(*self._order, self._first_batches[window] + batch)
        return itertools.islice(itertools.chain.from_iterable(batches), place, None)

    def _samples_before(self, batch: int) -> int:
        window = bisect.bisect_right(self._first_batches, batch) - 1
        return self._first_samples[window] + (batch - self._first_batches[window]) * self._sampler.capacity
