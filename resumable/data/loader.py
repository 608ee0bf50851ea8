"""Loading batches so that each depends on its position in the run, and not on the process that loads it."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from resumable.data import loader_arguments
from resumable.data.fingerprint import Fingerprint, fingerprint, steady_part
from resumable.data.forked_call import call_in_fork
from resumable.data.own_generators import OwnGenerators
from resumable.data.shards.corpus import Shards
from resumable.data.worker_start import first_worker_seed, start_worker
from resumable.data.workers import BatchRequest, Failure, Fetcher, unchanged
from resumable.distributed import signals
from resumable.distributed.seeding import device_for_loading, preserved
from resumable.errors import ResumableError, SampleError
from resumable.samplers import BatchSampler, ShardSampler, epoch_receivers, forward_epoch

_NO_MORE_BATCHES = object()


class Loader:
    """Replaces `DataLoader` and `DistributedSampler`, with batches that are the same after a resume.

    Before each sample is read, the global random generators and the data set's own are seeded from the run's seed, the
    epoch and the sample's index. So random augmentation does not depend on the number of workers, and a resume reads no
    earlier batch again. A data set that has `set_epoch` is told each epoch, also inside a `Subset` or a
    `ConcatDataset`.

    Args:
        dataset: Anything with `__len__` and `__getitem__`, an `rs.Shards`, or an `IterableDataset` that has
            `state_dict` and `load_state_dict`.
        sampler: A sampler from `samplers`, which decides the order and the batches. Give this or `batch_size`.
        batch_size: The samples in one micro-batch. It is short for a shuffling `StatefulDistributedSampler`.
        collate_fn: Makes a batch from a list of samples. By default it is torch's `default_collate`.
        keep_on_host: The parts of a batch that a run does not move to the device, such as ["lengths"] for
            `pack_padded_sequence`. Each is a key, an attribute's name, or a place in a batch that is a tuple or a list.
        **options: `DataLoader`'s other options, such as `num_workers` and `pin_memory`. Those that decide the order
            (`shuffle`, `drop_last`, `batch_sampler`, `generator` and `in_order`) are refused, as the sampler does that.

    Raises:
        ResumableError: If the data set, the sampler and the options do not fit together.

    Example:
        >>> loader = rs.Loader(torch.randn(10, 3), batch_size=4)
        >>> [len(batch) for batch in loader]
        [4, 4, 2]

        Give a sampler to choose the order:

        >>> from samplers import StatefulDistributedSampler
        >>> data = torch.arange(5)
        >>> sampler = StatefulDistributedSampler(data, 2, shuffle=False, drop_last=True)
        >>> list(rs.Loader(data, sampler))
        [tensor([0, 1]), tensor([2, 3])]
    """

    def __init__(
        self,
        dataset: Any,
        sampler: BatchSampler | None = None,
        *,
        batch_size: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        keep_on_host: Collection[str | int] = (),
        **options: Any,
    ) -> None:
        self.dataset = dataset
        self.batch_size = batch_size
        self.collate = collate_fn or default_collate
        self.keep_on_host = frozenset([keep_on_host] if isinstance(keep_on_host, str | int) else keep_on_host)
        self.is_stream = isinstance(dataset, IterableDataset)
        self.epoch: int | None = None  # What the data set was last told.
        if self.is_stream:
            loader_arguments.check_stream(dataset, sampler, batch_size)
        else:
            self.sampler = loader_arguments.choose_sampler(dataset, sampler, batch_size)

        self._options = loader_arguments.usable_options(dataset, options)
        self._users_worker_init = self._options.get("worker_init_fn")
        if self.workers:
            self._options["worker_init_fn"] = functools.partial(start_worker, self._users_worker_init)
        self._start_method = loader_arguments.shield_workers(self._options)
        self._fetcher = Fetcher(dataset, self.collate)
        self._queue = _RequestQueue()
        self._torch_loader: DataLoader[Any] | None = None
        self._is_busy = False
        self._data_loader()  # Refuses bad options now.

    def __len__(self) -> int:
        """Return how many batches this rank gets in an epoch, outside a run."""
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        """Outside a run, yield this rank's batches for the sampler's epoch. The global generators are left alone."""
        seed = self.sampler.seed or 0
        epoch = self.sampler.epoch
        requests = (
            BatchRequest(seed, "train", epoch, step=0, slot=samples[0], samples=samples) for samples in self.sampler
        )
        batches = self.fetch(requests)
        while True:
            with preserved(device_for_loading()):
                batch = next(batches, _NO_MORE_BATCHES)
            if batch is _NO_MORE_BATCHES:
                return
            yield batch

    @property
    def workers(self) -> int:
        """How many worker processes load the batches. It is 0 if this process does."""
        return self._options.get("num_workers", 0)

    @property
    def is_epoch_aware(self) -> bool:
        """Whether the data set, or one inside it, has a `set_epoch`."""
        return bool(epoch_receivers(self.dataset, unwrap=True))

    def settings(self) -> dict[str, Any]:
        """Return what the order of the batches depends on, which a resume compares with the checkpoint's."""
        if self.is_stream:
            return {"sampler": "stream", "batch_size": self.batch_size, "workers": self.workers}
        return {**self.sampler.settings(), "seed": self.sampler.seed}

    @property
    def patterns(self) -> Sequence[str]:
        """The paths of the data set's own generators that are not keyed. A run sets them from its `leave_out`."""
        return self._fetcher.patterns

    @patterns.setter
    def patterns(self, patterns: Sequence[str]) -> None:
        self._fetcher.patterns = patterns

    @property
    def has_own_generators(self) -> bool:
        """Whether the data set or the collate function owns a random generator."""
        return bool(OwnGenerators([("data", self.dataset), ("collate", self.collate)], self.patterns, lent={}))

    def tell_epoch(self, epoch: int) -> None:
        """Call the data set's `set_epoch`, if it has one. A run does this before each epoch.

        Args:
            epoch: The epoch, counted from 0.
        """
        self.epoch = epoch
        forward_epoch(self.dataset, epoch, unwrap=True)

    @contextlib.contextmanager
    def at_epoch(self, epoch: int) -> Iterator[None]:
        """Tell the data set another epoch until the `with` block ends.

        Args:
            epoch: The epoch, counted from 0.
        """
        before = self.epoch
        self.tell_epoch(epoch)
        try:
            yield
        finally:
            if before is not None:
                self.tell_epoch(before)

    def fetch(self, requests: Iterable[BatchRequest]) -> Generator[Any, None, None]:
        """Yield the batch for each request, in order. Workers start when the first batch is asked for.

        Args:
            requests: The micro-batches to load. With workers, they are read ahead.

        Raises:
            SampleError: If the data set or the collate function raises an error.
        """
        if self._is_busy:  # It also serves a validation in the middle of its own epoch.
            yield from self._idle_copy().fetch(requests)
            return
        self._is_busy = True
        try:
            yield from self._fetch(requests)
        finally:
            self._is_busy = False

    def fingerprint_elsewhere(self, request: BatchRequest, before: Callable[[], None]) -> Fingerprint | None:
        """Load one micro-batch in a forked child process, and return its fingerprint.

        This process and its data set stay as they are. That matters for a data set that opens a file on first use: if
        it did so here, all workers that are forked later would share one handle.

        Args:
            request: The micro-batch to load.
            before: Called in the child first, for example to tell a data set an epoch.

        Returns:
            What is the same in the fingerprints of two loads. None if that is nothing, or if the batch cannot be
            loaded there within a minute, as when the data is on an accelerator.
        """

        def load_in_child() -> Fingerprint | None:
            before()
            if self.workers and self._users_worker_init:
                self._users_worker_init(0)  # The data set may rely on it.
            self._fetcher.forget_generators()
            first = self._fingerprint_here(request)
            # Every fork starts from the same state. So only a second load in the same child shows that a batch
            # depends on the loads before it.
            second = self._fingerprint_here(request)
            return steady_part(first, second) if first and second else None

        return call_in_fork(load_in_child)

    def starting_workers(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which to start this loader's workers, so that no signal kills one as it starts."""
        return signals.starting_workers(self._start_method)

    def stateful(self, batches: IterableDataset[Any]) -> Any:
        """Return a torchdata `StatefulDataLoader` with this loader's options.

        Args:
            batches: A stream whose items are whole batches.

        Raises:
            ResumableError: If torchdata is not installed.
        """
        try:
            from torchdata.stateful_dataloader import StatefulDataLoader
        except ImportError as error:
            raise ResumableError(
                'An IterableDataset needs torchdata, which cannot be imported. Install the "streams" extra.',
                kind="missing_package",
            ) from error
        generator = torch.Generator().manual_seed(0)
        return StatefulDataLoader(batches, batch_size=None, collate_fn=unchanged, generator=generator, **self._options)

    def close(self) -> None:
        """End persistent workers. The loader can be used again."""
        self._torch_loader = None

    def _idle_copy(self) -> "Loader":
        spare = copy.copy(self)
        spare._queue = _RequestQueue()
        spare._torch_loader = None
        spare._is_busy = False
        return spare

    def _fetch(self, requests: Iterable[BatchRequest]) -> Iterator[Any]:
        requests = iter(requests)
        firsts = list(itertools.islice(requests, 1))
        for first in firsts:
            self._fetcher.first_worker_seed = first_worker_seed(first.seed, first.purpose, first.epoch)
        self._fetcher.forget_generators()
        self._queue.requests = self._with_records(itertools.chain(firsts, requests))
        if self.workers or self._options.get("pin_memory"):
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

    def _fingerprint_here(self, request: BatchRequest) -> Fingerprint | None:
        batch = self._fetcher[next(self._with_records([request]))]
        return None if isinstance(batch, Failure) else fingerprint(batch)

    def _with_records(self, requests: Iterable[BatchRequest]) -> Iterator[BatchRequest]:
        """Shards are read here, once, and only decoded in the workers."""
        if not isinstance(self.dataset, Shards):
            return iter(requests)
        reader = self.dataset.reader(cast(ShardSampler, self.sampler))
        return (request._replace(records=reader.records(request.slot, request.samples)) for request in requests)

    def _data_loader(self) -> DataLoader[Any]:
        if self._torch_loader is None:
            self._torch_loader = DataLoader(
                self._fetcher,
                batch_size=None,
                sampler=self._queue,
                collate_fn=unchanged,
                generator=torch.Generator(),  # Without its own, making an iterator would draw from the global one.
                **self._options,
            )
        return self._torch_loader


def check_loader(use: str, loader: Any) -> None:
    """Refuse anything but an `rs.Loader`.

    Args:
        use: What the data is for, as the first word of the message, such as "Training".
        loader: What the user has given.
    """
    if not isinstance(loader, Loader):
        raise ResumableError(
            f"{use} data must be an rs.Loader, but got a {type(loader).__name__}. "
            "Write rs.Loader(dataset, batch_size=32).",
            kind="not_a_loader",
        )


class _RequestQueue:
    """The `DataLoader`'s sampler. Persistent workers stay with one sampler, so each pass refills this one."""

    requests: Iterator[BatchRequest]

    def __iter__(self) -> Iterator[BatchRequest]:
        return self.requests
