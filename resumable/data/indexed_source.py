"""Training data whose samples are read by index, in a sampler's order. Its position is just two numbers."""

import contextlib
import itertools
from collections.abc import Generator, Set
from typing import Any

from resumable.data.fingerprint import Fingerprint, same, same_core
from resumable.data.lazy_batches import harmless_fingerprint
from resumable.data.loader import Loader, omissions_in_steps
from resumable.data.source import BatchSource, Position, StepBatches, Training, data_settings
from resumable.data.step_plan import Plan, PlannedStep
from resumable.data.workers import BatchRequest, Keying
from resumable.distributed.process_group import slots_of
from resumable.samplers import Batch
from resumable.storage.bundle.reader import Bundle
from resumable.storage.plain_values import Settings
from resumable.storage.provider import Change


class IndexedSource(BatchSource):
    """This rank's share of each step of a data set or of shards. Nothing before its position is read.

    Args:
        loader: The training data.
        plan: Its steps.
        training: The run that they are for.
    """

    def __init__(self, loader: Loader, plan: Plan, training: Training) -> None:
        self.position = Position()
        self._loader = loader
        self._plan = plan
        self._world = training.world
        self._seeds = training.seeds
        self._micro_batches = training.micro_batches
        self._sharing = training.sharing
        self._keying = loader.keying
        self._steps: Generator[StepBatches, None, None] | None = None
        self._next: StepBatches | Exception | None = None
        self._was_saved_unkeyed = False  # By a release that left a data set's own generators alone.
        self._is_within_epoch = False  # Whether the next step is of the same epoch as the last.

    def settings(self) -> Settings:
        """What the data is, and how it is cut into steps."""
        return {
            **data_settings(self._loader.settings()),
            "micro_batches": self._micro_batches.setting,
            "ranks": self._world.size if self._sharing.equal_shares else "any",
        }

    def compare(self, saved: Settings, present: Settings, checkpoint: Bundle | None) -> dict[str, Change]:
        """Keep the shards' contents out of the `present` settings if the `saved` ones never had them."""
        if "data.contents" not in saved:
            present.pop("data.contents", None)
        return {}

    def describe(self) -> dict[str, Any]:
        """Which samples make a step in the present epoch, and what their random numbers depend on."""
        return {"layout": self._plan.layouts.stored, "keys_own_generators": True, "keying": self._keying.value}

    def restore(self, checkpoint: Bundle, changed: Set[str]) -> None:
        """Move to the position of `checkpoint`. A change of the batch size in `changed` takes effect at once."""
        self.close()
        info = checkpoint.manifest.info
        progress = checkpoint.load("run", "progress")
        self._was_saved_unkeyed = "keys_own_generators" not in info
        if "train.sampler" not in changed:
            self._keying = Keying.saved_in(info)
        is_changed = any(key.partition(".")[0] in ("train", "micro_batches") for key in changed)
        cur_step = self._plan.resume(
            info["layout"], progress["epoch"], progress["step"], progress["cur_step"], is_changed
        )
        self.position = Position(self._plan.epoch, cur_step)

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

    def steps_until(self, epochs: int, position: Position) -> int | None:
        """Count the steps from `position` until `epochs` epochs are finished."""
        if position.epoch >= epochs:
            return 0
        return self._plan.steps_until(epochs, position.cur_step)

    def tell_epoch(self, epoch: int) -> None:
        """Call the data set's `set_epoch` with `epoch`."""
        self._loader.tell_epoch(epoch)

    def fingerprint_next(self) -> Fingerprint | None:
        """Read ahead, and return a fingerprint of the next micro-batch."""
        batches = self._peek()
        if isinstance(batches, Exception) or not batches.requests:
            return None
        lacks_samples = batches.request(0) is not batches.requests[0]  # That is no sign of other data.
        return None if lacks_samples else harmless_fingerprint(batches.batch(0))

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
        notes = []
        fewest = min(self._micro_batches.counts)
        if (idle := self._world.size - fewest) > 0:
            notes.append(f"{idle} of {self._world.size} ranks are idle, as micro_batches is {fewest}.")
        return notes + self._plan.notes(self.position.cur_step)

    def close(self) -> None:
        """End the loader's workers, and drop what has been read ahead."""
        if self._steps:
            self._steps.close()
        self._steps = None
        self._next = None

    def _peek(self) -> StepBatches | Exception:
        """The next step, or the error from loading it. The error waits for its step, so that a save goes ahead."""
        if self._next is None:
            self._steps = self._steps or self._steps_from(self.position.cur_step)
            try:
                self._next = next(self._steps)
                # Always before the step's own code runs, so that it makes no difference whether a save looked first.
                self._next.load(1)
            except Exception as error:
                self._next = error
        return self._next

    def _fingerprint_elsewhere(self) -> Fingerprint | None:
        cur_step = self.position.cur_step
        return self._loader.fingerprint_elsewhere(
            lambda: self._requests(cur_step, next(self._plan.steps(cur_step)))[0],
            before=lambda: self.tell_epoch(self.position.epoch),
        )

    def _steps_from(self, cur_step: int) -> Generator[StepBatches, None, None]:
        with contextlib.closing(self._loader):
            while True:
                length = yield from self._rest_of_epoch(cur_step)
                self._plan.next_epoch(self._plan.layouts.steps_before + length)
                cur_step = 0

    def _rest_of_epoch(self, cur_step: int) -> Generator[StepBatches, None, int]:
        """Returns the number of steps that the epoch has had."""
        self._loader.tell_epoch(self._plan.epoch)
        planned = (
            (step, self._requests(number, step)) for number, step in enumerate(self._plan.steps(cur_step), cur_step)
        )
        # The loader's workers run ahead of the steps, through their own copy of the plan.
        steps, steps_ahead = itertools.tee(planned)
        requests_ahead = (request for _, requests in steps_ahead for request in requests)
        omissions = omissions_in_steps(self._loader, "train", self._sharing.keeps_step and self._world.size > 1)
        with contextlib.closing(self._loader.load(requests_ahead, self._plan.order, omissions)) as loaded:
            while True:
                # A rank with a sampler of its own may run out before the others.
                step, requests = next(steps, (PlannedStep([], is_last=True), []))
                batches = StepBatches(step.micro_batches, requests, loaded, step.is_last)
                yield batches
                batches.load(len(requests))  # Batches that the loop has passed over must leave the queue.
                cur_step += 1
                if batches.ends_epoch:
                    return cur_step

    def _requests(self, number: int, step: PlannedStep) -> list[BatchRequest]:
        """This rank's share of the epoch's step with this number."""
        all_samples = step.micro_batches
        slots = slots_of(self._world.rank, self._world.size, len(all_samples))
        requests = [self._request(number, slot, all_samples[slot]) for slot in slots]
        if self._sharing.lockstep and len(requests) * self._world.size < len(all_samples):
            requests.append(self._request(number, 0, all_samples[0])._replace(counts=False))
        return requests

    def _request(self, step: int, slot: int, samples: Batch) -> BatchRequest:
        return BatchRequest(self._seeds.augment, "train", self._plan.epoch, step, slot, samples, keying=self._keying)
