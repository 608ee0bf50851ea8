"""Loading batches so that each depends on its position in the run, and not on the process that loads it."""

import contextlib
import copy
import functools
import multiprocessing
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, cast

import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, default_collate

from resumable.data.shards.corpus import Reader, Shards
from resumable.data.workers import BatchRequest, Failure, Fetcher, unchanged
from resumable.distributed import signals
from resumable.distributed.seeding import preserved
from resumable.errors import ResumableError, SampleError
from resumable.samplers import BatchSampler, ShardSampler, StatefulDistributedSampler, whole_number


class Loader:
    """A data set, the sampler that orders it, and DataLoader's options, such as `num_workers` and `pin_memory`.

    `Loader(dataset, batch_size=32)` is short for a `StatefulDistributedSampler` of that size.
    """

    def __init__(
        self,
        dataset: Any,
        sampler: BatchSampler | None = None,
        *,
        batch_size: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        **options: Any,
    ) -> None:
        self.is_stream, self.batch_size = isinstance(dataset, IterableDataset), batch_size
        if self.is_stream:
            _check_stream(dataset, sampler, batch_size)
            options.pop("persistent_workers", None)
        else:
            self.sampler = _sampler_for(dataset, sampler, batch_size)
        if taken := sorted(options.keys() & {"shuffle", "drop_last", "batch_sampler", "generator", "in_order"}):
            raise ResumableError(
                f"Loader takes no {taken[0]}=: the sampler alone decides the order.", kind="order_option"
            )
        if not options.get("num_workers"):
            # The number of workers is free to change, also to none.
            for option in ("persistent_workers", "prefetch_factor", "multiprocessing_context", "timeout"):
                options.pop(option, None)
        if _epoch_aware(dataset):
            options.pop("persistent_workers", None)  # They would keep the first epoch's copy of the data set.
        self._start_method = _shield_workers(options)
        self.dataset, self.collate = dataset, collate_fn or default_collate
        self._fetcher, self._options, self._queue = Fetcher(dataset, self.collate), options, _Queue()
        self._loader: DataLoader[Any] | None = None
        self._is_busy = False
        self.epoch: int | None = None  # That the data set was last told.
        self._data_loader()  # Refuses bad options now.

    def fetch(self, tickets: Iterable[BatchRequest]) -> Generator[Any, None, None]:
        """The batch for each ticket, in order. Workers start when the first is asked for."""
        if self._is_busy:  # It also serves a validation in the middle of its own epoch.
            spare = copy.copy(self)
            spare._queue, spare._loader, spare._is_busy = _Queue(), None, False
            yield from spare.fetch(tickets)
            return
        self._is_busy = True
        try:
            yield from self._fetch(tickets)
        finally:
            self._is_busy = False

    def starting_workers(self) -> contextlib.AbstractContextManager[None]:
        return signals.starting_workers(self._start_method)

    def stateful(self, batches: IterableDataset[Any]) -> Any:
        try:
            from torchdata.stateful_dataloader import StatefulDataLoader
        except ImportError as error:
            raise ResumableError(
                'An IterableDataset needs torchdata. Install the "streams" extra.', kind="missing_package"
            ) from error
        generator = torch.Generator().manual_seed(0)
        return StatefulDataLoader(batches, batch_size=None, collate_fn=unchanged, generator=generator, **self._options)

    @property
    def workers(self) -> int:
        """How many processes load the batches; 0 if this one does."""
        return self._options.get("num_workers", 0)

    def settings(self) -> dict[str, Any]:
        if self.is_stream:
            return {"sampler": "stream", "batch_size": self.batch_size, "workers": self.workers}
        return {**self.sampler.settings(), "seed": self.sampler.seed}

    def tell_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        for dataset in _epoch_aware(self.dataset):
            dataset.set_epoch(epoch)

    @contextlib.contextmanager
    def at_epoch(self, epoch: int) -> Iterator[None]:
        """Tell the data set another epoch for a while."""
        before = self.epoch
        self.tell_epoch(epoch)
        try:
            yield
        finally:
            if before is not None:
                self.tell_epoch(before)

    def _fetch(self, tickets: Iterable[BatchRequest]) -> Iterator[Any]:
        if isinstance(self.dataset, Shards):
            # Read here, once, and only decoded in the workers.
            reader = Reader(self.dataset, cast(ShardSampler, self.sampler))
            tickets = (ticket._replace(records=reader.records(ticket.slot, ticket.samples)) for ticket in tickets)
        self._queue.tickets = iter(tickets)
        if self._options.get("num_workers") or self._options.get("pin_memory"):
            with self.starting_workers():
                batches: Iterator[Any] = iter(self._data_loader())
        else:
            batches = map(self._fetcher.__getitem__, self._queue)
        try:
            for batch in batches:
                if isinstance(batch, Failure):
                    error = SampleError(batch.message)
                    error.add_note(batch.trace)
                    raise error
                yield batch
        finally:
            del batches  # Ends the workers, which a traceback would keep alive.

    def close(self) -> None:
        """End persistent workers. The loader can be used again."""
        self._loader = None

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        """Outside a run: this rank's batches for the sampler's epoch."""
        seed, epoch = self.sampler.seed or 0, self.sampler.epoch
        batches = self.fetch(BatchRequest(seed, "train", epoch, 0, samples[0], samples) for samples in self.sampler)
        while True:
            with preserved(torch.device("cpu")):
                batch = next(batches, self)
            if batch is self:
                return
            yield batch

    def _data_loader(self) -> DataLoader[Any]:
        if self._loader is None:
            # With no generator of its own, making an iterator would draw from the global one.
            own: dict[str, Any] = {"sampler": self._queue, "collate_fn": unchanged, "generator": torch.Generator()}
            self._loader = DataLoader(self._fetcher, batch_size=None, **own, **self._options)
        return self._loader


def check_loader(use: str, loader: Any) -> None:
    if not isinstance(loader, Loader):
        raise ResumableError(
            f"{use} data must be an rs.Loader, not a {type(loader).__name__}: rs.Loader(dataset, batch_size=32).",
            kind="not_a_loader",
        )


def _sampler_for(dataset: Any, sampler: BatchSampler | None, batch_size: int | None) -> BatchSampler:
    if sampler is None and batch_size is not None:
        return (
            dataset.sampler(batch_size)
            if isinstance(dataset, Shards)
            else StatefulDistributedSampler(dataset, batch_size)
        )
    if not isinstance(sampler, BatchSampler) or batch_size is not None:
        raise ResumableError(
            "Give Loader either batch_size= or a sampler: "
            "StatefulDistributedSampler or DistributedDynamicBatchSampler, from `samplers`.",
            kind="needs_sampler",
        )
    if isinstance(dataset, Shards) and not isinstance(sampler, ShardSampler):
        raise ResumableError(
            "Shards are read in order, so they need their own sampler: shards.sampler(...).", kind="shards_need_sampler"
        )
    if hasattr(dataset, "__len__") and len(dataset) != sampler.num_samples:
        raise ResumableError(
            f"The data set has {len(dataset)} samples, but its sampler has {sampler.num_samples}.", kind="sampler_size"
        )
    return sampler


def _check_stream(dataset: Any, sampler: BatchSampler | None, batch_size: int | None) -> None:
    if not (hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")):
        raise ResumableError(
            "This IterableDataset has no position to resume from. "
            "Give it state_dict and load_state_dict, or use rs.Shards.",
            kind="stream_without_state",
        )
    if sampler is not None:
        raise ResumableError(
            "An IterableDataset decides its own order. Give Loader only batch_size=.", kind="stream_with_sampler"
        )
    whole_number("batch_size", batch_size, 1)


def _epoch_aware(dataset: Any) -> list[Any]:
    if hasattr(dataset, "set_epoch"):
        return [dataset]
    if isinstance(dataset, ConcatDataset):
        return [aware for each in dataset.datasets for aware in _epoch_aware(each)]
    return _epoch_aware(dataset.dataset) if isinstance(dataset, Subset) else []


def _shield_workers(options: dict[str, Any]) -> str | None:
    """Changes DataLoader's options so that workers live as long as their rank. Returns how they will be started."""
    if not options.get("num_workers") or not signals.CAN_SHIELD_WORKERS:
        return None
    options["worker_init_fn"] = functools.partial(signals.shield_worker, options.get("worker_init_fn"))
    # Not a fork server, which newer Pythons prefer: a signal to the job would end it, and its workers with it.
    context = options.get("multiprocessing_context") or multiprocessing.get_start_method(allow_none=True) or "fork"
    options["multiprocessing_context"] = context
    return context if isinstance(context, str) else context.get_start_method()


class _Queue:
    """DataLoader's sampler for good, since persistent workers stay with one. Each pass brings other tickets."""

    tickets: Iterator[BatchRequest]

    def __iter__(self) -> Iterator[BatchRequest]:
        return self.tickets
