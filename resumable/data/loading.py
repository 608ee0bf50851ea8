"""Turning the requests of one pass into batches, in this process or in workers."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

from torch.utils.data._utils.pin_memory import pin_memory

from resumable.data import supervision
from resumable.data.fetcher import Fetcher
from resumable.data.omissions import Omissions
from resumable.data.pool.in_order import Answer, WorkersInOrder
from resumable.data.pool.pool import Pool
from resumable.data.shards.read_ahead import ReadAhead, following_windows
from resumable.data.shards.sharded_data import ShardedData
from resumable.data.worker_options import WorkerOptions
from resumable.data.worker_start import first_worker_seed
from resumable.data.workers import BatchRequest, Failure, Loaded, Order
from resumable.samplers import ShardSampler


class Loading:
    """Runs the passes of one loader. Two may be under way at once, as a validation can come in the middle of an epoch.

    Args:
        fetcher: Reads a batch.
        collate: The user's collate function.
        options: For the workers.
    """

    def __init__(self, fetcher: Fetcher, collate: Any, options: WorkerOptions) -> None:
        self._fetcher = fetcher
        self._collate = collate
        self._options = options
        self._read_ahead = ReadAhead()
        self._persistent_workers: WorkersInOrder | None = None  # While no pass is using them.
        self._passes = 0  # Those under way.
        weakref.finalize(self, self._read_ahead.cancel)

    def batches(
        self, requests: Iterator[BatchRequest], order: Order | None, omissions: Omissions | None
    ) -> Generator[Loaded, None, None]:
        """Yield the batch for each of some `requests`. `Loader.load` documents their `order` and the `omissions`."""
        first = next(requests, None)
        if first is None:
            return
        self._fetcher.forget_generators()
        requests = itertools.chain([first], requests)
        dataset = self._fetcher.dataset
        if order and isinstance(order.sampler, ShardSampler) and isinstance(dataset, ShardedData):
            requests = following_windows(requests, dataset, order, self._read_ahead)
        if omissions:
            requests = omissions.applied_to(requests)
        with self._answering(first) as answers_to:
            for request, answer in answers_to(requests):
                if isinstance(answer, Failure):
                    raise omissions.error_for(answer) if omissions else answer.error()
                if answer.mended:
                    supervision.note(supervision.Mishap.READ_AGAIN, answer.mended)
                if omissions and (request.left_out or answer.failures):
                    answer = self._with_omissions(request, answer, omissions)
                yield answer

    def close(self) -> None:
        """End persistent workers, and the reading ahead of shards."""
        if self._persistent_workers:
            self._persistent_workers.pool.close()
        self._persistent_workers = None
        self._read_ahead.cancel()

    def _with_omissions(self, request: BatchRequest, loaded: Loaded, omissions: Omissions) -> Loaded:
        loaded = omissions.settle(request, loaded)
        if loaded.kept:
            return loaded
        for other in omissions.stand_ins_for(request):
            (stand_in,) = self.batches(iter([other]), None, omissions.without_stand_ins())
            has_samples = stand_in.kept is None or bool(stand_in.kept)
            if has_samples:
                return stand_in._replace(kept=[])
        return loaded

    @contextlib.contextmanager
    def _answering(self, first: BatchRequest) -> Iterator[Callable[[Iterator[BatchRequest]], Iterator[Answer]]]:
        """Give the function that answers the requests of a pass, and end its workers afterwards unless they persist."""
        if not self._options.workers:
            yield self._answers_here
            return
        workers = self._take_workers(first)
        may_persist = self._options.persists and not self._passes
        is_kept = False
        self._passes += 1
        try:
            with contextlib.suppress(GeneratorExit):  # Unlike an error, leaving a pass early does the workers no harm.
                yield workers.answers
            is_kept = may_persist
        finally:
            self._passes -= 1
            if is_kept:
                self._persistent_workers = workers
            else:
                workers.pool.close()

    def _take_workers(self, first: BatchRequest) -> WorkersInOrder:
        workers = self._persistent_workers
        self._persistent_workers = None
        if workers and workers.pool.is_open:
            return workers
        seed = first_worker_seed(first.seed, first.purpose, first.epoch)
        pool = Pool(self._fetcher, self._collate, self._options.workers, seed, self._options)
        return WorkersInOrder(pool, self._options.prefetch)

    def _answers_here(self, requests: Iterator[BatchRequest]) -> Iterator[Answer]:
        pins = self._options.pins
        for request in requests:
            answer = self._fetcher.answer(request)
            yield request, pin_memory(answer) if pins else answer
