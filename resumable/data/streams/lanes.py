"""One epoch of a stream on one rank: the batches of its lanes in turn, and the place that they have come to."""

import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch.utils.data._utils.pin_memory import pin_memory

from resumable.data.fingerprint import Fingerprint
from resumable.data.forked_call import call_in_forks
from resumable.data.lazy_batches import harmless_fingerprints
from resumable.data.streams.lane import LaneReader
from resumable.data.streams.lane_workers import LaneWorkers, batches_proving
from resumable.data.streams.records import Key, Place, Read, Stream, StreamLayout


class Lanes:
    """Gives the lanes' batches in turn, as torch's `DataLoader` does. Workers start at the first look.

    Args:
        stream: The stream.
        layout: How it is read.
        key: For the epoch.
        rank: This process's.
        ranks: How many there are.

    Attributes:
        places: Of each lane, after the batches that have been taken. Those that were only looked at do not count.
        next_lane: Whose turn it is then.
        left_behind: For each lane that has ended, what its worker has changed in the stream, if that is persistent.
    """

    def __init__(self, stream: Stream, layout: StreamLayout, key: Key, rank: int, ranks: int) -> None:
        self.places = [Place()] * max(layout.workers, 1)
        self.next_lane = 0
        self.left_behind: list[Any] = [None] * len(self.places)
        self._stream = stream
        self._layout = layout
        self._key = key
        self._world = (rank, ranks)
        self._reads: Iterator[Read] | None = None
        self._ahead: deque[Read] = deque()
        self._ended: set[int] = set()

    def has(self, count: int) -> bool:
        """Look ahead, and tell whether `count` more batches will come."""
        while len(self._ahead) < count and self._read_one():
            pass
        return len(self._ahead) >= count

    def peek(self) -> Read | None:
        """Look at the next batch. None at the end."""
        return self._ahead[0] if self.has(1) else None

    def take(self, count: int, raises: bool = True) -> list[Read]:
        """Take the next `count` batches, or as many as there are.

        Raises:
            SampleError: If one has failed, and this `raises`. None is then taken, so that a save has the right place.
        """
        self.has(count)
        reads = list(itertools.islice(self._ahead, count))
        if raises:
            for read in reads:
                read.unpack()
        for read in reads:
            self._ahead.popleft()
            self.places[read.lane] = self.places[read.lane].after(read, self._stream.batch_size)
            self.next_lane = (read.lane + 1) % len(self.places)
        return reads

    def give_back(self, reads: Sequence[Read], places: Sequence[Place], next_lane: int) -> None:
        """Undo the `take` that has returned these `reads`. Before it, the lanes had these `places` and `next_lane`."""
        self._ahead.extendleft(reversed(reads))
        self.places = list(places)
        self.next_lane = next_lane

    def proofs(self) -> list[dict[str, Any] | None]:
        """For each lane with a state of its own, what must come next after that state has been loaded."""
        count = batches_proving(self._stream.batch_size)
        proofs: list[dict[str, Any] | None] = []
        for lane, place in enumerate(self.places):
            if place.state is None or place.has_ended:
                proofs.append(None)
                continue
            while lane not in self._ended and sum(read.lane == lane for read in self._ahead) < count:
                self._read_one()
            reads = itertools.islice((read for read in self._ahead if read.lane == lane), count)
            proofs.append({"batch_size": self._stream.batch_size, "count": count, "batches": fingerprints(reads)})
        return proofs

    def drop_unproven_states(self, proofs: Sequence[dict[str, Any] | None]) -> None:
        """Try each lane's own state in a child process, and keep only those that give what the `proofs` say."""
        lanes = [lane for lane, proof in enumerate(proofs) if proof]
        results = call_in_forks([functools.partial(self._try_state, lane, proofs[lane]) for lane in lanes])
        for lane, is_complete in zip(lanes, results, strict=True):
            if not is_complete:
                self.places[lane] = self.places[lane]._replace(state=None)

    def first_batches(self, lane: int, count: int, batch_size: int | None = None) -> list[Fingerprint | None]:
        """In a forked child, fingerprint a `lane`'s next `count` batches, if need be of another `batch_size`."""
        stream = self._stream._replace(batch_size=batch_size or self._stream.batch_size)
        return fingerprints(self._reader(stream).first_reads(lane, count))

    def close(self) -> None:
        """End the workers."""
        if isinstance(self._reads, LaneWorkers):
            self._reads.close()
        self._reads = None

    def _try_state(self, lane: int, proof: Any) -> bool:
        # With no tolerance, as the price of a doubt is only that the lane is read again.
        present = self.first_batches(lane, proof["count"], proof["batch_size"])
        return None not in present and present == proof["batches"]

    def _reader(self, stream: Stream) -> LaneReader:
        return LaneReader(stream, self._layout, self._key, self._world, self.places, self.next_lane)

    def _begin_reading(self) -> Iterator[Read]:
        reader = self._reader(self._stream)
        if self._layout.workers:
            return LaneWorkers(self._stream, reader, self.places)
        return map(pin_memory, reader) if self._stream.options.pins else iter(reader)

    def _read_one(self) -> bool:
        """Returns False once all lanes have ended."""
        if len(self._ended) == len(self.places):
            return False
        if self._reads is None:
            self._reads = self._begin_reading()
        read = next(self._reads)
        if read.items:
            self._ahead.append(read)
        else:
            self._ended.add(read.lane)
            self.left_behind[read.lane] = read.attributes
        return True


def fingerprints(reads: Iterable[Read]) -> list[Fingerprint | None]:
    """A fingerprint of the batch of each of some `reads`. None for one that has failed or cannot be read."""
    reads = list(reads)
    found = iter(harmless_fingerprints([read.loaded.batch for read in reads if not read.failure]))
    return [None if read.failure else next(found) for read in reads]
