"""This rank's share of each training step, loaded."""

import contextlib
import itertools
import time
from collections.abc import Generator, Iterator
from typing import Any

from resumable.data.fingerprint import fingerprint
from resumable.data.loader import Loader
from resumable.data.step_plan import StepPlan
from resumable.data.workers import BatchRequest
from resumable.distributed.process_group import World, slots_of
from resumable.samplers import Batch


class Share:
    """One step's micro-batches on this rank. Each is loaded when first needed, and kept for a second pass."""

    def __init__(
        self, everyones: list[Batch], tickets: list[BatchRequest], batches: Iterator[Any], ends_epoch: bool
    ) -> None:
        self.everyones, self.tickets, self.ends_epoch = everyones, tickets, ends_epoch
        self.waited = 0.0
        self._stream = batches
        self._loaded: list[Any] = []

    def batch(self, number: int) -> Any:
        self.load(number + 1)
        return self._loaded[number]

    def fingerprints(self) -> list[dict[str, Any]]:
        return [fingerprint(self.batch(number)) for number in range(len(self.tickets))]

    def load(self, count: int) -> None:
        while len(self._loaded) < min(count, len(self.tickets)):
            began = time.perf_counter()
            self._loaded.append(next(self._stream))
            self.waited += time.perf_counter() - began


class Feed:
    """Every step from a position on, without end. Nothing before that position is read."""

    def __init__(self, loader: Loader, plan: StepPlan, world: World, lockstep: bool, epoch: int, cur_step: int) -> None:
        self._shares = _shares(loader, plan, world, lockstep, epoch, cur_step)
        self._loader = loader
        self._next: Share | Exception | None = None

    def take(self) -> Share:
        share, self._next = self._peek(), None
        if isinstance(share, Exception):
            raise share
        return share

    def fingerprint(self) -> dict[str, Any] | None:
        """Of the next micro-batch. If that cannot be loaded the error waits for its step, and the save goes ahead."""
        share = self._peek()
        return fingerprint(share.batch(0)) if isinstance(share, Share) and share.tickets else None

    def is_repeatable(self) -> bool:
        """Whether loading the next micro-batch a second time gives the same fingerprint."""
        share = self._peek()
        assert isinstance(share, Share)
        with contextlib.closing(self._loader.fetch(share.tickets[:1])) as batches:
            return fingerprint(next(batches)) == self.fingerprint()

    def close(self) -> None:
        self._shares.close()

    def _peek(self) -> Share | Exception:
        if self._next is None:
            try:
                self._next = next(self._shares)
                # Always before the step's own code runs, so that it makes no difference whether a save looked first.
                self._next.load(1)
            except Exception as error:
                self._next = error
        return self._next


def _shares(
    loader: Loader, plan: StepPlan, world: World, lockstep: bool, epoch: int, start: int
) -> Generator[Share, None, None]:
    def ticketed() -> Iterator[tuple[list[Batch], list[BatchRequest]]]:
        for step, everyones in enumerate(plan.steps(epoch, start), start):
            slots = slots_of(world.rank, world.size, len(everyones))
            tickets = [BatchRequest(plan.seeds.augment, "train", epoch, step, slot, everyones[slot]) for slot in slots]
            if lockstep and len(tickets) * world.size < len(everyones):
                tickets.append(BatchRequest(plan.seeds.augment, "train", epoch, step, 0, everyones[0], counts=False))
            yield everyones, tickets

    with contextlib.closing(loader):
        while True:
            loader.tell_epoch(epoch)
            steps, ahead = itertools.tee(ticketed())
            with contextlib.closing(loader.fetch(ticket for _, tickets in ahead for ticket in tickets)) as batches:
                for finished, (everyones, tickets) in enumerate(steps, start + 1):
                    share = Share(everyones, tickets, batches, ends_epoch=finished >= plan.length)
                    yield share
                    share.load(len(tickets))  # Batches that the loop passed over must leave the stream.
            epoch, start = epoch + 1, 0
            plan.start_epoch()
