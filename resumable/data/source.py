"""What the life cycle asks of training data, whatever it is read from."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from resumable.data.checksum import Checksum
from resumable.data.fingerprint import Fingerprint, fingerprint
from resumable.data.step_sizes import MicroBatches
from resumable.data.workers import BatchRequest, Loaded
from resumable.distributed.process_group import World, agreed
from resumable.distributed.seeding import Seeds
from resumable.errors import ResumableError
from resumable.samplers import Batch
from resumable.storage.plain_values import Settings
from resumable.storage.provider import StateProvider


class Position(NamedTuple):
    """A place between two steps.

    Args:
        epoch: The number of finished epochs.
        cur_step: The number of steps finished in this epoch.
    """

    epoch: int = 0
    cur_step: int = 0


class StepBatches:
    """One step's micro-batches on this rank. Each is loaded when it is first needed, and kept for a second pass.

    Args:
        all_samples: The sample indices of each micro-batch of the step, over all ranks.
        requests: This rank's micro-batches.
        batches: Gives the loaded batch for each request in turn.
        ends_epoch: Whether this is the last step of its epoch.

    Attributes:
        checksum: Of the micro-batches that have been loaded.
        sizes: By slot, how many samples each of those has.
        indices: By slot, which samples those are, where that is known.
    """

    def __init__(
        self, all_samples: list[Batch], requests: list[BatchRequest], batches: Iterator[Loaded], ends_epoch: bool
    ) -> None:
        self.all_samples = all_samples
        self.requests = requests
        self.ends_epoch = ends_epoch
        self.seconds_waited = 0.0
        self.forget_notes()
        self._batches = batches
        self._loaded: list[Loaded] = []

    def __iter__(self) -> Iterator[Any]:
        return map(self.batch, range(len(self.requests)))

    def batch(self, number: int) -> Any:
        """This rank's micro-batch `number`, counted from 0."""
        self.load(number + 1)
        return self._loaded[number].batch

    def request(self, number: int) -> BatchRequest:
        """The request for this rank's micro-batch `number`. Once that is loaded, it lacks any samples left out."""
        request = self.requests[number]
        return self._loaded[number].narrow(request) if number < len(self._loaded) else request

    def size(self, number: int) -> int:
        """How many samples this rank's micro-batch `number` has, as far as loading it has shown."""
        self.load(number + 1)
        return self._loaded[number].size or len(self.request(number).samples)

    def keep_step(self, counts: list[int], filler: BatchRequest, world: World) -> None:
        """Give this rank as many micro-batches as any other, by repeating one. Every rank calls it.

        Args:
            counts: How many each rank has.
            filler: Stands for each repeat.
            world: The ranks.
        """
        if min(counts) < max(counts):
            self.load(len(self.requests))
            spare = next(theirs for theirs in world.gather(self._loaded[:1]) if theirs)
            lacking = max(counts) - len(self.requests)
            self.requests = self.requests + [filler._replace(counts=False)] * lacking
            self._loaded += spare * lacking

    def load(self, count: int) -> None:
        """Make sure that the first `count` micro-batches are loaded, or as many as there are."""
        while len(self._loaded) < min(count, len(self.requests)):
            began = time.perf_counter()
            loaded = next(self._batches)
            self.seconds_waited += time.perf_counter() - began
            request = loaded.narrow(self.requests[len(self._loaded)])
            self._loaded.append(loaded)
            if request.counts:
                self.note(loaded.batch, request.slot, loaded.size or len(request.samples), request.samples)

    def forget_notes(self) -> None:
        """Begin the checksum anew."""
        self.checksum = Checksum()
        self.sizes: dict[int, int] = {}
        self.indices: dict[int, Sequence[Any]] = {}

    def note(self, batch: Any, slot: int, size: int, indices: Sequence[Any] | None = None) -> None:
        """Add a micro-batch to the checksum. `load` does so for those that it loads.

        Args:
            batch: As it comes from the loader.
            slot: Its number among the step's micro-batches on all ranks.
            size: How many samples it has.
            indices: Theirs in the data set, if they are known.
        """
        self.checksum.add(batch, slot, size)
        self.sizes[slot] = size
        if indices is not None and len(indices) == size:
            self.indices[slot] = indices

    def fingerprints(self) -> list[Fingerprint]:
        """A fingerprint of each of this rank's micro-batches."""
        return list(map(fingerprint, self))


class BatchSource(StateProvider, Protocol):
    """Gives each step's batches, from any position on and without end. `restore` moves it to the saved position."""

    position: Position  # Where it was placed: at the beginning, or by `restore`.

    def open(self) -> None:
        """Get ready to read from `position`. Every rank calls it."""
        return

    def next_step(self) -> StepBatches:
        """Take the next step's batches. Every rank calls it."""
        ...

    def upcoming_batch(self) -> Any:
        """In a step, the first micro-batch of the next one, or None if reading ahead could change anything."""
        return None

    def steps_until(self, epochs: int, position: Position) -> int | None:
        """Count the steps from `position` until `epochs` epochs are finished. None if that cannot be known."""
        ...

    def tell_epoch(self, epoch: int) -> None:
        """Call the data set's `set_epoch` with `epoch`, for a validation that comes before the next step."""
        return

    def fingerprint_next(self) -> Fingerprint | None:
        """A fingerprint of the next micro-batch. None if it cannot be loaded, as the error can wait for its step."""
        ...

    def is_next(self, saved: Fingerprint, may_begin_epoch: bool) -> bool:
        """Check that the next micro-batch is the one that it was when the run was saved.

        Args:
            saved: What `fingerprint_next` gave then.
            may_begin_epoch: Whether the data set may be told the next epoch already.
        """
        ...

    def has_same_past(self) -> bool:
        """Once it is open, whether the epoch's steps before `position` would have the samples that they had."""
        return True

    def close(self) -> None:
        """End the loader's workers."""
        ...


class Sharing(NamedTuple):
    """What the engine needs of the way in which the ranks share a step.

    Args:
        equal_shares: Every rank must get equally many micro-batches, of the same sizes.
        lockstep: A rank that lacks a micro-batch must repeat another, to keep step with the others.
        is_rank_independent: The steps must be the same on any number of ranks.
    """

    equal_shares: bool = False
    lockstep: bool = False
    is_rank_independent: bool = False

    @property
    def keeps_step(self) -> bool:
        """Whether a forward pass may wait for the other ranks, so that each must run as many batches."""
        return self.lockstep or self.equal_shares


class Training(NamedTuple):
    """What a source needs to know of the run.

    Args:
        world: The ranks that share out each step.
        seeds: For the order and the augmentation.
        micro_batches: In each step, over all ranks.
        sharing: What the engine needs.
        past: The description of the run that this start goes on from. It is empty at the first start.
    """

    world: World
    seeds: Seeds
    micro_batches: MicroBatches
    sharing: Sharing
    past: Mapping[str, Any]


def differs_by_rank(what: str, beginnings: list[Any], micro_batches: MicroBatches, sharing: Sharing) -> bool:
    """Tell whether a sampler or a stream shares out its samples itself. Every rank calls it.

    Args:
        what: "sampler" or "stream".
        beginnings: What it begins with on each rank. One that is empty has nothing.
        micro_batches: In each step, over all ranks.
        sharing: What the engine needs.

    Raises:
        ResumableError: If it does so for only some of the ranks, or in a way that does not suit the run.
    """
    if beginnings.count(beginnings[0]) == len(beginnings):
        return False
    try:
        for rank, beginning in enumerate(beginnings):
            if beginning and (first := beginnings.index(beginning)) < rank:
                raise ResumableError(
                    f"The {what} gives ranks {first} and {rank} the same samples, but other ranks other ones. "
                    "Share them out by the global rank and the number of all ranks, or not at all, and the run will.",
                    kind="ranks_share_samples",
                )
        if sharing.is_rank_independent:
            raise ResumableError(
                f"The {what} gives each rank other samples, so the elastic engine cannot make the run independent of "
                "the ranks. Let it give every rank all samples, and the run will share them out.",
                kind="depends_on_ranks",
            )
        micro_batches.require_multiples(len(beginnings), f"Each rank has a {what} of its own")
    except ResumableError as error:
        raise agreed(error) from None
    return True


def data_settings(loader_settings: Mapping[str, Any]) -> Settings:
    """Sort `loader_settings` by what they say: what the data is goes under `data`, and its batching under `train`."""
    settings = {}
    for key, value in loader_settings.items():
        section = "data" if key in ("samples", "lengths", "contents") else "train"
        settings[f"{section}.{key}"] = value
    return settings
