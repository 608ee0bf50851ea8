"""The batches of a data set that is read by index, from workers that take the requests in turn."""

import itertools
from collections import deque
from collections.abc import Iterator

from resumable.data.pool.patience import ATTEMPTS
from resumable.data.pool.pool import Pool
from resumable.data.pool.worker import WorkerLost
from resumable.data.workers import BatchRequest, Failure, Loaded

_SAMPLES_SHOWN = 4  # In the note about a replacement. An error lists them all.

Answer = tuple[BatchRequest, Loaded | Failure]


class WorkersInOrder:
    """Keeps each worker's unanswered requests, so that its replacement can be given them again.

    Args:
        pool: Its workers have a `Fetcher`.
        prefetch: How many requests each worker has at a time.
    """

    def __init__(self, pool: Pool, prefetch: int) -> None:
        self.pool = pool
        self._prefetch = prefetch
        self._unanswered: list[deque[BatchRequest]] = [deque() for _ in pool.workers]
        self._unwanted = [0] * len(pool.workers)  # How many answers each owes to a pass that was left early.

    def answers(self, requests: Iterator[BatchRequest]) -> Iterator[Answer]:
        """Yield each of some `requests` with its batch, or with what has gone wrong."""
        for number, unanswered in enumerate(self._unanswered):
            self._unwanted[number] += len(unanswered)
            unanswered.clear()
        count = len(self.pool.workers)
        for turn, request in enumerate(itertools.islice(requests, self._prefetch * count)):
            self._ask(turn % count, request)
        for number in itertools.cycle(range(count)):
            if not self._unanswered[number]:
                return
            answer = self._answer(number)
            request = self._unanswered[number].popleft()
            for upcoming in itertools.islice(requests, 1):
                self._ask(number, upcoming)
            yield request, answer

    def _ask(self, number: int, request: BatchRequest) -> None:
        self._unanswered[number].append(request)
        self.pool.workers[number].ask(request)

    def _answer(self, number: int) -> Loaded | Failure:
        worker = self.pool.workers[number]
        try:
            while self._unwanted[number]:
                worker.answer()
                self._unwanted[number] -= 1
            return worker.answer()
        except WorkerLost as lost:
            self._unwanted[number] = 0
            first_loss = lost
        request, *later = self._unanswered[number]
        # The new worker gets this request alone at first, so that another cannot be mistaken for the cause.
        answer = self._from_replacements(number, request, first_loss)
        if isinstance(answer, Loaded):
            for each in later:
                self.pool.workers[number].ask(each)
        return answer

    def _from_replacements(self, number: int, request: BatchRequest, lost: WorkerLost) -> Loaded | Failure:
        request = request._replace(is_suspect=True)
        fatal: list[Failure] = []  # For each sample that has to be left out.
        places: list[int | None] = []  # Where each replacement was lost.
        while True:
            self.pool.replace(number, lost, request.describe(_SAMPLES_SHOWN))
            worker = self.pool.workers[number]
            worker.losses = len(places) + 1
            worker.ask(request)
            try:
                answer = worker.answer()
            except WorkerLost as again:
                lost = again
                places.append(lost.place)
            else:
                return answer._replace(failures=(*fatal, *answer.failures)) if isinstance(answer, Loaded) else answer
            if len(places) + 1 < ATTEMPTS:
                continue
            failure = _failure_of(request, lost, lost.place if len(set(places)) == 1 else None)
            if failure.place is None or not request.has_room_for([*fatal, failure]):
                return failure
            fatal.append(failure)
            request = request._replace(left_out=request.left_out | {failure.place})
            places = []


def _failure_of(request: BatchRequest, lost: WorkerLost, place: int | None) -> Failure:
    subject = f"Loading {request.describe()}" if place is None else request.name_sample(place)
    message = f"{subject} has cost {ATTEMPTS} loader workers in a row. The last {lost.what}.{lost.advice}"
    return Failure(message, trace="", place=place)
