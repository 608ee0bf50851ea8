"""Training data whose samples are read by index, in a sampler's order. Its position is just two numbers."""

import contextlib
import itertools
from collections.abc import Generator, Iterator, Set
from typing import Any

from resumable.data.fingerprint import Fingerprint, fingerprint, same, same_core
from resumable.data.loader import Loader
from resumable.data.source import BatchSource, Position, StepBatches, data_settings
from resumable.data.step_plan import StepPlan
from resumable.data.workers import BatchRequest
from resumable.distributed.process_group import World, slots_of
from resumable.distributed.seeding import Seeds
from resumable.samplers import Batch
from resumable.storage.bundle.reader import Bundle
from resumable.storage.plain_values import Settings


class IndexedSource(BatchSource):
    """This rank's share of each step of a data set or of shards. Nothing before its position is read.

    Args:
        loader: The training data.
        world: The ranks that share out each step.
        seeds: For the order and the augmentation.
        micro_batches: In a step, over all ranks.
        equal_shares: Whether every rank must get equally many micro-batches, of the same sizes.
        lockstep: Whether a rank that lacks a micro-batch must repeat another, to keep step with the others.
    """

    def __init__(
        self,
        loader: Loader,
        world: World,
        seeds: Seeds,
        micro_batches: int,
        equal_shares: bool = False,
        lockstep: bool = False,
    ) -> None:
        self.position = Position()
        self._loader = loader
        self._world = world
        self._equal_shares = equal_shares
        self._lockstep = lockstep
        self._plan = StepPlan(loader.sampler, seeds, micro_batches, world.size if equal_shares else 1)
        self._steps: Generator[StepBatches, None, None] | None = None
        self._next: StepBatches | Exception | None = None
        self._was_saved_unkeyed = False  # By a release that left a data set's own generators alone.
        self._is_within_epoch = False  # Whether the next step is of the same epoch as the last.

    def settings(self) -> Settings:
        """What the data is, and how it is cut into steps."""
        return {
            **data_settings(self._loader.settings()),
            "micro_batches": self._plan.micro_batches,
            "ranks": self._world.size if self._equal_shares else "any",
        }

    def describe(self) -> dict[str, Any]:
        """Which samples make a step in the present epoch."""
        return {"layout": self._plan.layout, "keys_own_generators": True}

    def restore(self, checkpoint: Bundle, changed: Set[str]) -> None:
        """Move to the position of `checkpoint`. A change of the batch size in `changed` takes effect by the plan."""
        self.close()
        progress = checkpoint.load("run", "progress")
        layout = checkpoint.manifest.info["layout"]
        self._was_saved_unkeyed = "keys_own_generators" not in checkpoint.manifest.info
        self.position = Position(*self._plan.resume(layout, progress["epoch"], progress["cur_step"]))

    def next_step(self) -> StepBatches:
        """Take the next step's batches."""
        batches = self._peek()
        self._next = None
        if isinstance(batches, Exception):
            raise batches
        self._is_within_epoch = not batches.ends_epoch
        return batches

    def upcoming_batch(self) -> Any:
        """The next step's first micro-batch, if workers have been asked for it anyway.

        Without workers, or in a new epoch, it depends on what the rest of this step does to the data set.
        """
        if not (self._loader.workers and self._is_within_epoch):
            return None
        batches = self._peek()
        return None if isinstance(batches, Exception) or not batches.requests else batches.batch(0)

    def steps_until(self, epochs: int, position: Position) -> int:
        """Count the steps from `position` until `epochs` epochs are finished."""
        return self._plan.total_steps(epochs, 0, *position)

    def tell_epoch(self, epoch: int) -> None:
        """Call the data set's `set_epoch` with `epoch`."""
        self._loader.tell_epoch(epoch)

    def fingerprint_next(self) -> Fingerprint | None:
        """Read ahead, and return a fingerprint of the next micro-batch."""
        batches = self._peek()
        if isinstance(batches, Exception) or not batches.requests:
            return None
        return fingerprint(batches.batch(0))

    def is_next(self, saved: Fingerprint, may_begin_epoch: bool) -> bool:
        """Check the next micro-batch against `saved`. Unless it `may_begin_epoch`, the data set is left as it is."""
        if self._was_saved_unkeyed and self._loader.has_own_generators:
            return True
        # A set_epoch may flip a switch for good, so it cannot be taken back by telling the earlier epoch again.
        if may_begin_epoch or not self._loader.is_epoch_aware:
            present = self.fingerprint_next()
        else:
            present = self._fingerprint_elsewhere()
        if present is None or same(saved, present):
            return True
        # Something beside the data, such as the time that loading took, may be new in every batch.
        return same_core(saved, present) and self._fingerprint_elsewhere() != present

    def notes(self) -> list[str]:
        """What the user should know of how the data is shared out."""
        plan = self._plan
        notes = []
        if (idle := self._world.size - plan.micro_batches) > 0:
            notes.append(f"{idle} of {self._world.size} ranks are idle, as micro_batches is {plan.micro_batches}.")
        if plan.is_provisional:
            notes.append("The new batch plan starts with the next epoch. Until then, steps keep their samples.")
        if plan.left_out:
            notes.append(f"Equal shares leave {plan.left_out} samples out of each epoch.")
        return notes

    def close(self) -> None:
        """End the loader's workers, and drop what has been read ahead."""
        if self._steps:
            self._steps.close()
        self._steps = None
        self._next = None

    def _peek(self) -> StepBatches | Exception:
        """The next step, or the error from loading it. The error waits for its step, so that a save goes ahead."""
        if self._next is None:
            self._steps = self._steps or self._steps_from(*self.position)
            try:
                self._next = next(self._steps)
                # Always before the step's own code runs, so that it makes no difference whether a save looked first.
                self._next.load(1)
            except Exception as error:
                self._next = error
        return self._next

    def _fingerprint_elsewhere(self) -> Fingerprint | None:
        _, requests = next(self._planned_steps(*self.position))
        return self._loader.fingerprint_elsewhere(requests[0], before=lambda: self.tell_epoch(self.position.epoch))

    def _steps_from(self, epoch: int, cur_step: int) -> Generator[StepBatches, None, None]:
        with contextlib.closing(self._loader):
            while True:
                yield from self._rest_of_epoch(epoch, cur_step)
                epoch += 1
                cur_step = 0
                self._plan.start_epoch()

    def _rest_of_epoch(self, epoch: int, cur_step: int) -> Generator[StepBatches, None, None]:
        self._loader.tell_epoch(epoch)
        # The loader's workers run ahead of the steps, through their own copy of the plan.
        steps, steps_ahead = itertools.tee(self._planned_steps(epoch, cur_step))
        requests_ahead = (request for _, requests in steps_ahead for request in requests)
        with contextlib.closing(self._loader.fetch(requests_ahead)) as loaded:
            for finished, (all_samples, requests) in enumerate(steps, cur_step + 1):
                batches = StepBatches(all_samples, requests, loaded, ends_epoch=finished >= self._plan.length)
                yield batches
                batches.load(len(requests))  # Batches that the loop has passed over must leave the queue.

    def _planned_steps(self, epoch: int, cur_step: int) -> Iterator[tuple[list[Batch], list[BatchRequest]]]:
        """Each step's micro-batches over all ranks, and the requests for this rank's."""
        seed = self._plan.seeds.augment
        for step, all_samples in enumerate(self._plan.steps(epoch, cur_step), cur_step):
            slots = slots_of(self._world.rank, self._world.size, len(all_samples))
            requests = [BatchRequest(seed, "train", epoch, step, slot, all_samples[slot]) for slot in slots]
            if self._lockstep and len(requests) * self._world.size < len(all_samples):
                requests.append(BatchRequest(seed, "train", epoch, step, 0, all_samples[0], counts=False))
            yield all_samples, requests
