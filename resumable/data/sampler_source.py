"""Training data in the order of a sampler that is not ours. A resume runs that sampler again, up to its position."""

import collections
import contextlib
import copy
import functools
import itertools
from collections.abc import Generator, Iterator, Set
from typing import Any

import xxhash

from resumable.data.fingerprint import Fingerprint
from resumable.data.forked_call import call_in_fork, call_in_forks
from resumable.data.indexed_source import IndexedSource
from resumable.data.loader import Loader
from resumable.data.own_attributes import OwnAttributes, left_as_it_is
from resumable.data.source import Position, StepBatches, Training, differs_by_rank
from resumable.data.step_plan import Plan, PlannedStep, cut
from resumable.data.step_sizes import EpochLayouts, Layout, MicroBatches
from resumable.data.users_sampler import UsersSampler
from resumable.data.workers import BatchRequest, Order
from resumable.distributed.process_group import agreed
from resumable.distributed.seeding import Seeds
from resumable.errors import ResumableError, SampleError
from resumable.samplers import Batch
from resumable.storage.bundle.reader import Bundle
from resumable.storage.plain_values import Settings
from resumable.storage.provider import RankCopy, State, find_copy

_KEY = "found.sampler"


class SamplerPlan(Plan):
    """The steps of a user's sampler. An epoch's length is known only when the sampler ends.

    Args:
        sampler: The sampler.
        seeds: For the order.
        micro_batches: In each step, over all ranks.
        parts: The number of ranks if the sampler gives only this one's batches, and then so does the plan. Otherwise 1.
        equal_shares: The number of ranks, if each must get batches of the same sizes. Otherwise 1.

    Attributes:
        items: How many the sampler says that an epoch has, if it does.
        seen: By a number of this epoch's steps, a hash of the indices in them. The reader deletes what it has passed.
    """

    def __init__(
        self, sampler: UsersSampler, seeds: Seeds, micro_batches: MicroBatches, parts: int = 1, equal_shares: int = 1
    ) -> None:
        self.order = Order(sampler, seeds.order)
        self.epoch = 0
        self.layouts = EpochLayouts(sampler.limits, sampler.batch_size or 1, micro_batches)
        self.items: int | None = None
        self.seen: dict[int, str] = {}
        self._sampler = sampler
        self._parts = parts
        self._shares = equal_shares

    def resume(self, layout: Layout, epoch: int, step: int, cur_step: int, is_changed: bool) -> int:
        """Go on from a checkpoint, as `Plan.resume` describes."""
        self.epoch = epoch
        self.layouts.resume(layout, step, cur_step, is_changed)
        return cur_step

    def next_epoch(self, steps_before: int) -> None:
        """Move on to the next epoch, which has so many of the run's `steps_before` it."""
        self.epoch += 1
        self.layouts.start_epoch(steps_before)

    def steps(self, start: int) -> Iterator[PlannedStep]:
        """Yield the epoch's steps, but for the first `start` of them."""
        items = self._sampler.items(self.order.seed, self.epoch)
        seen = xxhash.xxh3_64()
        skipped = self._sampler.batches(itertools.islice(items, self._items_in(self.layouts, start)), keeps_last=True)
        for batch in skipped:
            _add_indices(seen, batch)
        self.seen = {start: seen.hexdigest()}
        steps = (self._next_step(items, number) for number in itertools.count(start))
        for finished, (batches, following) in enumerate(itertools.pairwise(steps), start + 1):
            if not batches:
                return
            for batch in batches:
                _add_indices(seen, batch)
            self.seen[finished] = seen.hexdigest()
            yield PlannedStep(batches, is_last=not following)

    def steps_until(self, epochs: int, cur_step: int) -> int | None:
        """Count the steps from `cur_step` of this epoch until `epochs` are finished, by the sampler's own length."""
        if self.items is None:
            return None
        layouts = copy.copy(self.layouts)
        steps = -cur_step
        for epoch in range(self.epoch, epochs):
            length = self._length(layouts, self.items)
            if epoch > self.epoch and not layouts.changes:  # All later epochs are like this one.
                return steps + length * (epochs - epoch)
            steps += length
            layouts.start_epoch(layouts.steps_before + length)
        return max(0, steps)

    def _next_step(self, items: Iterator[Any], number: int) -> list[Batch]:
        batches = list(self._sampler.batches(itertools.islice(items, self._pace(self.layouts.at(number)))))
        if self._shares == 1 or not batches:
            return batches
        return cut(list(itertools.chain.from_iterable(batches)), max(map(len, batches)), self._shares)

    def _pace(self, layout: Layout) -> int:
        """The items in one step."""
        return max(1, layout["holds"] // self._parts)

    def _items_in(self, layouts: EpochLayouts, steps: int) -> int:
        firsts = [0, *(change["from"] for change in layouts.changes if change["from"] < steps), steps]
        return sum((end - first) * self._pace(layouts.at(first)) for first, end in itertools.pairwise(firsts))

    def _length(self, layouts: EpochLayouts, items: int) -> int:
        firsts = [0, *(change["from"] for change in layouts.changes)]
        first = max(step for step in firsts if self._items_in(layouts, step) <= items)
        full_steps, rest = divmod(items - self._items_in(layouts, first), self._pace(layouts.at(first)))
        has_last_step = self._sampler.count_batches(rest) > 0 and rest >= self._shares
        return first + full_steps + int(has_last_step)


def _add_indices(checksum: xxhash.xxh3_64, batch: Batch) -> None:
    """However the indices are batched, the hash is the same. Objects would take too long, and are left out."""
    checksum.update("".join([f"{index}," for index in batch if isinstance(index, int | str)]).encode())


class SamplerSource(IndexedSource):
    """Shares out the steps of a user's sampler, unless that gives each rank other indices already.

    Args:
        loader: The training data.
        training: The run that it is for.

    Raises:
        ResumableError: If the sampler cannot be repeated, or its own sharing does not suit the run.
    """

    def __init__(self, loader: Loader, training: Training) -> None:
        world, seeds, micro_batches, sharing, past = training
        self._sampler: UsersSampler = loader.sampler
        self._attributes = OwnAttributes(self._sampler.sampler, apart_from=[loader.dataset])
        self._at_epoch_start: dict[str, Any] | None = None  # Once the present epoch has begun.
        self._saved: dict[str, Any] = {}  # What `capture` has stored.
        self._cur_step = 0
        self._has_same_past = True
        self._is_per_rank = False
        if not past or world.size > 1:
            beginnings: list[Any] = world.each(functools.partial(self._beginning, seeds.order))
            if self._sampler.own_data:
                beginnings = list(range(world.size))
            self._is_per_rank = differs_by_rank("sampler", beginnings, micro_batches, sharing)
        self._has_hidden_state = past.get("has_hidden_state")
        if self._has_hidden_state is None:
            trial = functools.partial(self._sampler.has_hidden_state, seeds.order)
            self._has_hidden_state = any(world.gather(call_in_fork(trial) is not False))
        parts = world.size if self._is_per_rank else 1
        shares = world.size // parts if sharing.equal_shares else 1
        micro_batches.require_multiples(shares, "equal_shares is on")
        plan = SamplerPlan(self._sampler, seeds, micro_batches, parts, shares)
        counts = world.each(self._sampler.count_items)
        plan.items = None if None in counts else max(counts)
        self._sampler_plan = plan
        super().__init__(loader, plan, training)

    def settings(self) -> Settings:
        """What the data is, and how it is cut into steps."""
        settings = super().settings()
        return {**settings, "ranks": self._world.size} if self._is_per_rank else settings

    def describe(self) -> dict[str, Any]:
        """Also whether each rank has an order of its own, and whether a resume must run the earlier epochs."""
        return {
            **super().describe(),
            "sampler_is_per_rank": self._is_per_rank,
            "has_hidden_state": self._has_hidden_state,
        }

    def capture(self) -> State:
        """What has changed in the sampler, when the epoch began and now, and a hash of the epoch's indices so far."""
        now = self._attributes.changes(also=self._at_epoch_start or ())  # It may have changed back.
        stored: dict[str, Any] = {"epoch_start": now if self._at_epoch_start is None else self._at_epoch_start}
        if self._cur_step:
            # A sampler that is still running has read ahead, and gets there again by itself.
            stored["now"] = now if self._sampler.is_listed else {}
            stored["seen"] = self._sampler_plan.seen.get(self._cur_step)
        return State(copies={_KEY: RankCopy(stored, per_rank=self._is_per_rank)})

    def mark(self) -> None:
        """Note the position."""
        self._marked = self._cur_step, self._at_epoch_start, self._sampler_plan.seen.get(self._cur_step)

    def rewind(self, undo: contextlib.ExitStack) -> None:
        """Go back to the marked position, for a `capture`. No step can follow, so there is nothing to `undo`."""
        self._cur_step, self._at_epoch_start, seen = self._marked
        self._sampler_plan.seen = {} if seen is None else {self._cur_step: seen}

    def has_own_changes(self) -> bool:
        """Whether this rank has a sampler of its own, which moves in every step."""
        return self._is_per_rank

    def capture_own(self) -> State:
        """Such a sampler's state."""
        return self.capture() if self._is_per_rank else State()

    def restore(self, checkpoint: Bundle, changed: Set[str]) -> None:
        """Move to the position of `checkpoint`, with the sampler as it was then unless that has `changed`."""
        super().restore(checkpoint, changed)
        self._at_epoch_start = None
        self._cur_step = self.position.cur_step
        self._saved = {}
        where = find_copy(checkpoint, _KEY, self._world.rank)
        if not where or not changed.isdisjoint({"train.sampler", "data.samples", "ranks"}):
            return
        self._saved = checkpoint.load(*where, accelerator=self._world.device)
        if self._has_hidden_state:
            for epoch in range(self.position.epoch):
                collections.deque(self._sampler.items(self._seeds.order, epoch), maxlen=0)
        self._attributes.restore(self._saved["epoch_start"])
        if any(key.partition(".")[0] in ("seed", "seeds") for key in changed):
            self._saved.pop("seen", None)

    def open(self) -> None:
        """In mid-epoch, run the sampler up to its position."""
        if not self._cur_step:
            return
        batches = self._peek()
        self._attributes.restore(self._saved.get("now", {}))
        seen = self._sampler_plan.seen.get(self._cur_step)
        has_same_past = seen is None or self._saved.get("seen") in (None, seen)
        self._has_same_past = all(self._world.gather(has_same_past))
        has_step = isinstance(batches, Exception) or bool(batches.all_samples)
        if not any(self._world.gather(has_step)):  # The data has shrunk to less than has been seen.
            self.close()
            self._plan.next_epoch(self._plan.layouts.steps_before + self._cur_step)
            self.position = Position(self._plan.epoch, 0)
            self._at_epoch_start = None
            self._cur_step = 0

    def has_same_past(self) -> bool:
        """Whether the sampler has given the indices again that this epoch had trained on."""
        return self._has_same_past

    def next_step(self) -> StepBatches:
        """Take the next step's batches."""
        batches = super().next_step()
        if self._is_per_rank:
            self._learn_other_shares(batches)
        if not batches.all_samples:
            message = (
                f"The sampler {type(self._sampler.sampler).__name__} gives no step in epoch {self._plan.epoch + 1}. "
                "Make its __iter__ start again from the beginning, make the batches smaller, or turn off drop_last."
            )
            raise agreed(SampleError(message, kind="too_few_samples"))
        self._sampler_plan.seen.pop(self._cur_step, None)
        self._cur_step += 1
        if batches.ends_epoch:
            self._at_epoch_start = None
            self._cur_step = 0
        return batches

    def is_next(self, saved: Fingerprint, may_begin_epoch: bool) -> bool:
        """Check the next micro-batch against `saved`. Unless it `may_begin_epoch`, the sampler must not run yet."""
        return not may_begin_epoch or super().is_next(saved, may_begin_epoch)

    def notes(self) -> list[str]:
        """What the user should know of how the data is shared out."""
        own = "The sampler gives each rank other indices, so it is trusted to share out the samples itself."
        if self._sampler.own_data:
            own = "Each rank's DataLoader has another data set, so each rank goes through all of its own."
        return [*super().notes(), own] if self._is_per_rank else super().notes()

    def _beginning(self, seed: int) -> str:
        """Tried in child processes, as running a sampler may change it."""
        first, second = call_in_forks([functools.partial(self._sampler.beginning, seed)] * 2)
        if first is None or second is None:
            with left_as_it_is(self._sampler.sampler, apart_from=[self._sampler.dataset]):
                return self._sampler.beginning(seed)  # If it has raised an error there, it shows here.
        if first != second:
            raise ResumableError(
                f"The sampler {type(self._sampler.sampler).__name__} gave two orders under the same seed, so no resume "
                "could repeat it. It must draw from random, np.random or torch, or from a generator that it holds. "
                "In place of np.random.default_rng(), write np.random.default_rng(random.getrandbits(64)).",
                kind="unrepeatable_sampler",
            )
        return first

    def _learn_other_shares(self, batches: StepBatches) -> None:
        shares = self._world.gather((batches.all_samples, batches.ends_epoch))
        batches.all_samples = [samples for theirs, _ in shares for samples in theirs]
        batches.ends_epoch = all(is_last for _, is_last in shares)
        self._is_within_epoch = not batches.ends_epoch
        if self._sharing.keeps_step:
            batches.keep_step([len(theirs) for theirs, _ in shares], self._request(0, 0, [0]), self._world)

    def _rest_of_epoch(self, cur_step: int) -> Generator[StepBatches, None, int]:
        self._at_epoch_start = self._attributes.changes()
        return super()._rest_of_epoch(cur_step)

    def _requests(self, number: int, step: PlannedStep) -> list[BatchRequest]:
        if not self._is_per_rank:
            return super()._requests(number, step)
        # The ranks take turns in the slots, as none knows yet how many batches the others have.
        slots = itertools.count(self._world.rank, self._world.size)
        return [self._request(number, slot, samples) for slot, samples in zip(slots, step.micro_batches, strict=False)]
