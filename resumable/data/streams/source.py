"""Training steps from a stream.

A checkpoint holds how many reads each lane has made, which is enough to get there again. If the stream has a state of
its own, that is stored too, with the batches that came next. A resume uses the state only if it gives those again.
"""

import contextlib
import itertools
from collections.abc import Mapping, Set
from typing import Any

from resumable.data.fingerprint import Fingerprint, same
from resumable.data.loader import Loader
from resumable.data.own_attributes import OwnAttributes
from resumable.data.source import BatchSource, Position, StepBatches, Training, data_settings
from resumable.data.streams import format_1
from resumable.data.streams.lanes import Lanes, fingerprints
from resumable.data.streams.records import Key, OwnState, Place, Read, Stream, StreamLayout
from resumable.data.streams.survey import survey, with_memory
from resumable.data.waiting import with_progress
from resumable.data.workers import BatchRequest
from resumable.distributed.process_group import agreed, slots_of
from resumable.errors import SampleError
from resumable.storage.bundle.reader import Bundle
from resumable.storage.bundle.state_tree import is_storable
from resumable.storage.plain_values import Settings
from resumable.storage.provider import Change, RankCopy, State, find_copy

_PLACE = "tracked.train stream"  # In checkpoints and in the settings.
# A library's state may differ between two runs that have the same bits, so a digest must not see it.
_OWN_STATE = "found.train stream"
_MOVED_BY_A_STEP = ("_epoch", "_step", "_cur_step", "_samples", "_lanes", "_at_epoch_start", "_worker_attributes")


class StreamSource(BatchSource):
    """This rank's share of each step of a stream. It looks one batch ahead, to know which step ends an epoch.

    Args:
        loader: The training data.
        training: The run that it is for.

    Raises:
        ResumableError: If the stream cannot be repeated, or its own sharing does not suit the run.
    """

    def __init__(self, loader: Loader, training: Training) -> None:
        world, seeds, micro_batches, sharing, _ = training
        self.position = Position()
        self._loader = loader
        self._stream = loader.stream()
        if sharing.equal_shares:
            self._stream = self._stream._replace(drop_last=True)
        self._world = world
        self._seeds = seeds
        self._micro_batches = micro_batches
        self._sharing = sharing
        self._attributes = OwnAttributes(loader.dataset)
        self._at_epoch_start: dict[str, Any] = {}
        self._worker_attributes: list[Any] = []  # The same for each persistent worker.
        self._epoch = 0
        self._step = 0  # Of the run.
        self._cur_step = 0
        self._samples = 0  # Of this epoch so far, which go by their places in it.
        self._lanes: Lanes | None = None  # Once the present epoch has begun.
        self._saved: tuple[list[Place], int, list[Any]] | None = None  # Places, the next lane, and proofs.
        self._notes: list[str] = []
        self._taken: list[Read] = []  # By the step in progress.
        self._is_rewound = False

        self._layout = _choose_layout(self._stream, self._key_of(0), training)
        self._is_per_rank = self._layout.shared_by != "run"
        if self._is_per_rank or sharing.equal_shares:
            reason = "Each rank reads a stream of its own" if self._is_per_rank else "equal_shares is on"
            world.together(lambda: micro_batches.require_multiples(world.size, reason))

    def settings(self) -> Settings:
        """How the stream is cut into steps."""
        return {
            _PLACE: True,
            **data_settings(self._loader.settings()),
            "micro_batches": self._micro_batches.setting,
            "ranks": self._world.size if self._is_per_rank or self._sharing.equal_shares else "any",
        }

    def compare(self, saved: Settings, present: Settings, checkpoint: Bundle | None) -> dict[str, Change]:
        """Take the workers out of the `saved` settings. A resume keeps their number, whatever the script says."""
        saved.pop("train.workers", None)
        return {}

    def describe(self) -> dict[str, Any]:
        """How the stream is read."""
        return {"layout": self._layout._asdict()}

    def capture(self) -> State:
        """This rank's place in the stream."""
        lanes = self._lanes if self._cur_step else None
        place = {
            "samples": self._samples,
            "lanes": [[each.reads, each.has_ended] for each in lanes.places] if lanes else [],
            "next_lane": lanes.next_lane if lanes else 0,
        }
        states = [each.state and [each.state.stream, each.state.generators] for each in lanes.places] if lanes else []
        if not is_storable(states):
            states = [None] * len(states)
        own = {
            "attributes": self._at_epoch_start if self._lanes or self._is_rewound else self._attributes.changes(),
            "worker_attributes": self._worker_attributes,
            "states": states,
            "proofs": lanes.proofs() if lanes and any(states) else [],
        }
        per_rank = self._is_per_rank
        return State(copies={_PLACE: RankCopy(place, per_rank), _OWN_STATE: RankCopy(own, per_rank)})

    def mark(self) -> None:
        """Note the place. The lanes are kept until the next mark, even if their epoch ends."""
        if self._lanes is None:
            self._at_epoch_start = self._attributes.changes()
        self._marked = {name: getattr(self, name) for name in _MOVED_BY_A_STEP}
        self._marked_places = (list(self._lanes.places), self._lanes.next_lane) if self._lanes else ([], 0)
        self._taken = []

    def rewind(self, undo: contextlib.ExitStack) -> None:
        """Go back to the marked place, for a `capture`. No step can follow, so only its lanes are left to `undo`."""
        undo.callback(setattr, self, "_lanes", self._lanes)  # So that `close` ends the workers that are running.
        vars(self).update(self._marked)
        if self._lanes:
            self._lanes.give_back(self._taken, *self._marked_places)
        self._is_rewound = True

    def has_own_changes(self) -> bool:
        """Whether this rank has a stream of its own, which moves in every step."""
        return self._is_per_rank

    def capture_own(self) -> State:
        """Its place in such a stream."""
        return self.capture() if self._is_per_rank else State()

    def restore(self, checkpoint: Bundle, changed: Set[str]) -> None:
        """Go back to this rank's place in `checkpoint`. If what it depends on has `changed`, the epoch starts again."""
        self.close()
        progress = checkpoint.load("run", "progress")
        self._epoch = progress["epoch"]
        self._step = progress["step"]
        self._cur_step = progress["cur_step"]
        self.position = Position(self._epoch, self._cur_step)
        self._saved = None
        if not changed.isdisjoint({"ranks", "train.sampler"}):
            self._notes = ["The stream has no place under the new settings, so this epoch reads it from its beginning."]
            return
        place = self._load(checkpoint, _PLACE)
        self._samples = place["samples"]
        if "loader" in place:
            if self._cur_step:
                batch_size = checkpoint.manifest.info["settings"]["train.batch_size"]
                self._saved = (*format_1.places_in(place["loader"], batch_size), [])
            return
        own = self._load(checkpoint, _OWN_STATE)
        if self._layout.has_hidden_state:
            self._read_earlier_epochs()
        self._attributes.restore(own["attributes"])
        self._worker_attributes = own["worker_attributes"]
        if place["lanes"]:
            places = [
                Place(tuple(map(tuple, reads)), has_ended, state and OwnState(*state))
                for (reads, has_ended), state in zip(place["lanes"], own["states"], strict=True)
            ]
            self._saved = (places, place["next_lane"], own["proofs"])

    def open(self) -> None:
        """Get to the saved place."""
        if self._cur_step and not any(self._world.each(lambda: self._begun().peek() is not None)):
            self._end_epoch()  # The stream has shrunk to less than has been seen.
            self.position = Position(self._epoch, 0)

    def next_step(self) -> StepBatches:
        """Take the next step's batches."""
        lanes = self._begun()
        world = self._world
        count = self._micro_batches.after(self._step)
        if self._is_per_rank:
            own = self._taken = lanes.take(count // world.size)
            shares = world.gather(([read.size for read in own], self._has_step(lanes, world.size)))
            sizes = [theirs for theirs, _ in shares]
            goes_on = (all if self._sharing.equal_shares else any)(has_step for _, has_step in shares)
            first_slot = world.rank * count // world.size
        else:
            reads = self._taken = lanes.take(count)
            slots = [slots_of(rank, world.size, len(reads)) for rank in range(world.size)]
            sizes = [[reads[slot].size for slot in theirs] for theirs in slots]
            own = [reads[slot] for slot in slots[world.rank]]
            goes_on = self._has_step(lanes, 1)
            first_slot = slots[world.rank].start
        batches = self._step_of(own, sizes, first_slot, ends_epoch=not goes_on)
        self._step += 1
        self._cur_step += 1
        if batches.ends_epoch:
            self._end_epoch()
        return batches

    def upcoming_batch(self) -> Any:
        """The next step's first micro-batch on this rank, if that is the one that has been looked at."""
        is_own = self._is_per_rank or self._world.rank == 0
        read = self._lanes.peek() if self._lanes and is_own else None
        return read.loaded.batch if read and not read.failure else None

    def steps_until(self, epochs: int, position: Position) -> None:
        """A stream's length is not known, so neither are the steps from `position` to `epochs`."""
        return None

    def tell_epoch(self, epoch: int) -> None:
        """Call the stream's `set_epoch` with `epoch`, unless it is being read."""
        if not self._lanes:
            self._loader.tell_epoch(epoch)

    def fingerprint_next(self) -> Fingerprint | None:
        """Look ahead, and return a fingerprint of the next micro-batch."""
        read = self._begun().peek()
        return fingerprints([read])[0] if read else None

    def is_next(self, saved: Fingerprint, may_begin_epoch: bool) -> bool:
        """Check the next micro-batch against `saved`. Unless it `may_begin_epoch`, the stream is left as it is."""
        present = self.fingerprint_next() if may_begin_epoch else None
        return present is None or same(saved, present)

    def notes(self) -> list[str]:
        """What the user should know of how the stream is read."""
        notes = list(self._notes)
        if self._world.size > 1 and self._layout.shared_by == "stream":
            notes.append("The stream gives each rank other samples, so it is trusted to share them out itself.")
        elif self._world.size > 1 and self._layout.shared_by == "run":
            notes.append("Every rank reads the whole stream, and trains on its own part of each step.")
        if self._layout.has_hidden_state:
            notes.append("The stream remembers its earlier epochs, so a resume reads all of them again.")
        if self._layout.workers != self._loader.workers:
            reason = "the order depends on their number" if self._step else "it gives each of them the same samples"
            notes.append(f"The stream is read with num_workers={self._layout.workers}, as {reason}.")
        return notes

    def close(self) -> None:
        """End the loader's workers."""
        if self._lanes:
            self._lanes.close()
        self._lanes = None

    def _key_of(self, epoch: int) -> Key:
        # One piece of the user's code both shuffles and augments.
        return self._seeds.order, self._seeds.augment, "train", "stream", epoch

    def _load(self, checkpoint: Bundle, key: str) -> Any:
        where = find_copy(checkpoint, key, self._world.rank)
        assert where
        return checkpoint.load(*where, accelerator=self._world.device)

    def _begun(self) -> Lanes:
        if self._lanes is None:
            self._at_epoch_start = self._attributes.changes()
            self._loader.tell_epoch(self._epoch)
            self._lanes = self._lanes_of(self._epoch)
            proofs: list[Any] = []
            if self._saved:
                self._lanes.places, self._lanes.next_lane, proofs = self._saved
                self._saved = None
            for lane, attributes in enumerate(self._worker_attributes):
                self._lanes.places[lane] = self._lanes.places[lane]._replace(attributes=attributes)
            self._lanes.drop_unproven_states(proofs)
        return self._lanes

    def _read_earlier_epochs(self) -> None:
        for epoch in with_progress(range(self._epoch), self._epoch, "Reading the stream's earlier epochs"):
            self._loader.tell_epoch(epoch)
            lanes = self._lanes_of(epoch)
            while lanes.take(1):
                pass

    def _lanes_of(self, epoch: int) -> Lanes:
        return Lanes(self._stream, self._layout, self._key_of(epoch), self._world.rank, self._world.size)

    def _end_epoch(self) -> None:
        if self._lanes and self._layout.is_persistent:
            self._worker_attributes = self._lanes.left_behind
        self.close()
        self._epoch += 1
        self._cur_step = 0
        self._samples = 0

    def _has_step(self, lanes: Lanes, parts: int) -> bool:
        """Whether this rank has batches for another step, of which it takes one in so many parts."""
        needed = self._micro_batches.after(self._step + 1) // parts if self._sharing.equal_shares else 1
        return lanes.has(needed)

    def _step_of(self, own: list[Read], sizes: list[list[int]], first_slot: int, ends_epoch: bool) -> StepBatches:
        """Takes this rank's batches, and the sizes of each rank's."""
        if not any(sizes):
            message = (
                f"The stream gives no batch in epoch {self._epoch + 1}. Make its __iter__ start again from the "
                "beginning when it has reached its end, or give a generator's function in place of the generator."
            )
            raise agreed(SampleError(message, kind="empty_stream"))
        loaded = [read.loaded for read in own]
        numbers = itertools.count(self._samples)
        by_rank = [[list(itertools.islice(numbers, size)) for size in theirs] for theirs in sizes]
        self._samples = next(numbers)

        request = BatchRequest(self._seeds.augment, "train", self._epoch, self._cur_step, 0, [0])
        own_samples = enumerate(by_rank[self._world.rank], first_slot)
        requests = [request._replace(slot=slot, samples=samples) for slot, samples in own_samples]
        batches = StepBatches([each for theirs in by_rank for each in theirs], requests, iter(loaded), ends_epoch)
        if self._sharing.keeps_step:
            batches.keep_step(list(map(len, sizes)), request, self._world)
        return batches


def _choose_layout(stream: Stream, key: Key, training: Training) -> StreamLayout:
    world, _, micro_batches, sharing, past = training
    saved = _saved_layout(past)
    if saved and past["environment"]["ranks"] == world.size:
        return saved
    layout = survey(stream, key, world, micro_batches, sharing, saved.workers if saved else None, epoch=0)
    if saved and saved.shared_by == "run" and layout.shared_by != "stream":
        return saved  # Its place holds on any number of ranks.
    layout = with_memory(stream, layout, key, world)
    # With equal shares, an epoch ends before its workers do.
    return layout._replace(is_persistent=False) if sharing.equal_shares else layout


def _saved_layout(past: Mapping[str, Any]) -> StreamLayout | None:
    if past.get("settings", {}).get("train.sampler") != "stream":
        return None
    return StreamLayout(**past["layout"]) if past.get("layout") else format_1.layout_in(past["settings"])
