"""A stream's lanes in worker processes. A lane whose worker is lost gets a new one, which finds its way back."""

import math
from collections import deque
from typing import Any

from resumable.data import rereading
from resumable.data.lazy_batches import harmless_fingerprints
from resumable.data.pool.patience import ATTEMPTS
from resumable.data.pool.pool import Pool
from resumable.data.pool.worker import WorkerLost
from resumable.data.streams.lane import LaneReader
from resumable.data.streams.records import Place, Read, Stream
from resumable.data.workers import Failure
from resumable.errors import SampleError

# A lane's own state is used only if it gives this many samples again, or this many batches if those are fewer.
_SAMPLES_PROVING = 32
_MOST_BATCHES_PROVING = 8
_NEXT_READ = None  # The usual task. The other is a `Place` to go on from.


def batches_proving(batch_size: int) -> int:
    """How many batches of a `batch_size` a stream's own state must give again before it is trusted."""
    return min(math.ceil(_SAMPLES_PROVING / batch_size), _MOST_BATCHES_PROVING)


class LaneWorkers:
    """Gives the lanes' reads in turn, as torch's `DataLoader` does, until each has sent the one that ends it.

    Args:
        stream: The stream.
        reader: What each worker does.
        places: Where each lane goes on.
    """

    def __init__(self, stream: Stream, reader: LaneReader, places: list[Place]) -> None:
        self._stream = stream
        self._places = list(places)  # After the reads that have arrived.
        # For a stream with a state of its own: each lane's last reads, each after the place before it.
        self._recent: list[deque[tuple[Place, Read]]] = [
            deque(maxlen=batches_proving(stream.batch_size)) for _ in places
        ]
        self._given_up: set[int] = set()
        self._turns = deque(range(len(places)))
        self._turns.rotate(-reader.first_worker)
        self._pool = Pool(reader, stream.collate, len(places), reader.first_worker_seed, stream.options)
        for lane in self._turns:
            self._ask(lane, stream.options.prefetch)

    def __iter__(self) -> "LaneWorkers":
        return self

    def __next__(self) -> Read:
        if not self._turns:
            raise StopIteration
        lane = self._turns[0]
        try:
            read = Read(lane, items=0) if lane in self._given_up else self._read(lane)
        except BaseException:
            # The workers' answers may be out of step now, and a save that looks ahead must not wait for them again.
            self.close()
            raise
        self._turns.popleft()
        if read.items:
            self._turns.append(lane)
        if read.failure:
            self._given_up.add(lane)
        elif read.items:
            self._arrived(read)
        if not self._turns:
            self.close()
        return read

    def close(self) -> None:
        """End the workers."""
        self._pool.close()

    def _ask(self, lane: int, count: int) -> None:
        for _ in range(count):
            self._pool.workers[lane].ask(_NEXT_READ)

    def _arrived(self, read: Read) -> None:
        before = self._places[read.lane]
        self._places[read.lane] = before.after(read, self._stream.batch_size)
        if read.state is None:
            self._recent[read.lane].clear()
        else:
            self._recent[read.lane].append((before, read))
        self._ask(read.lane, 1)

    def _read(self, lane: int) -> Read:
        """The lane's next read, from as many workers as it takes."""
        if not self._pool.is_open:
            return Read(lane, self._stream.batch_size, failure=Failure("The stream's workers were ended.", trace=""))
        lost: WorkerLost | None = None
        failure: Failure | None = None
        for attempt in range(ATTEMPTS):
            try:
                read: Read = self._from_replacement(lane, lost) if lost else self._pool.workers[lane].answer()
            except WorkerLost as error:
                lost = error
                failure = self._failure_of(lane, lost)
                continue
            except SampleError as error:  # It cannot be replaced.
                failure = Failure(str(error), trace="", kind=error.kind)
                break
            if not (read.failure and read.failure.may_pass):
                if lost:
                    self._ask(lane, self._stream.options.prefetch - 1)
                return read
            # A generator that has raised is finished, so only a new worker can try that read again.
            failure = read.failure
            lost = WorkerLost(f"has failed ({failure.message})", place=None)
            if attempt + 1 < ATTEMPTS:
                rereading.wait(rereading.PAUSES_IF_IT_MAY_PASS[attempt])
        return Read(lane, self._stream.batch_size, failure=failure)

    def _from_replacement(self, lane: int, lost: WorkerLost) -> Read:
        self._pool.replace(lane, lost, self._describe_next(lane))
        if self._goes_on_from_own_state(lane):
            self._ask(lane, 1)
        else:
            self._pool.workers[lane].ask(self._places[lane]._replace(state=None))
        return self._pool.workers[lane].answer()

    def _goes_on_from_own_state(self, lane: int) -> bool:
        """Let the new worker repeat the last reads from the stream's own state. If they differ, start yet another."""
        recent = self._recent[lane]
        if len(recent) != recent.maxlen or recent[0][0].state is None:
            return False
        worker = self._pool.workers[lane]
        for number, (place, known) in enumerate(recent):
            worker.ask(_NEXT_READ if number else place)
            again: Read = worker.answer()
            if again.failure or not _are_same(again.loaded.batch, known.loaded.batch):
                recent.clear()
                self._pool.renew(lane)  # Loading the state has changed this worker's copy of the stream.
                return False
        return True

    def _describe_next(self, lane: int) -> str:
        done = sum(count for _, count in self._places[lane].reads)
        return f"its batch {done + 1:,} of the stream"

    def _failure_of(self, lane: int, lost: WorkerLost) -> Failure:
        message = (
            f"Loader worker {lane} was lost {ATTEMPTS} times in a row at {self._describe_next(lane)}. "
            f"The last time, it {lost.what}.{lost.advice}"
        )
        return Failure(message, trace="")


def _are_same(batch: Any, other: Any) -> bool:
    first, second = harmless_fingerprints([batch, other])
    return first is not None and first == second
