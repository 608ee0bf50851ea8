"""Loading batches so that each depends on its position in the run, and not on the process that loads it."""

import contextlib
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from typing import Any

from resumable.data import loader_arguments, supervision
from resumable.data.fetcher import Fetcher
from resumable.data.fingerprint import Fingerprint, steady_part
from resumable.data.forked_call import call_in_fork
from resumable.data.lazy_batches import harmless_fingerprint
from resumable.data.loader_arguments import NOT_GIVEN
from resumable.data.loading import Loading
from resumable.data.omissions import Omissions, neighbours_in
from resumable.data.own_generators import OwnGenerators
from resumable.data.shards.sharded_data import ShardedData
from resumable.data.streams.lanes import Lanes
from resumable.data.streams.records import Key, Stream, StreamLayout
from resumable.data.users_sampler import UsersSampler
from resumable.data.worker_options import WorkerOptions
from resumable.data.workers import BatchRequest, Failure, Keying, Loaded, Order
from resumable.distributed.seeding import device_for_loading, preserved
from resumable.samplers import epoch_receivers, forward_epoch

_NO_MORE_BATCHES = object()


class Loader:
    """Replaces `DataLoader` and `DistributedSampler`, with batches that are the same after a resume.

    A run also takes a `DataLoader`, and makes one of these from it.

    Before a sample is read, the global random generators and the data set's own are seeded from the run's seed and the
    sample's place in the run. So random augmentation does not depend on the number of workers, and a resume reads no
    earlier batch again. A data set that has `set_epoch` is told each epoch, also inside torch's wrappers.

    Args:
        dataset: Anything with `__len__` and `__getitem__`, an `rs.Shards`, or a stream: an `IterableDataset`, any
            other iterable, or a generator function.
        sampler: One from `samplers`, which decides the batches too. Or any iterable of indices, beside `batch_size`.
        batch_size: The samples in one micro-batch. With None, each item of the data set is a whole batch.
        shuffle: Without a sampler, whether each epoch has a new random order. Unlike in torch, the default is True.
            A stream has its own order.
        drop_last: With `batch_size`, whether to leave out the samples at an epoch's end that do not fill a batch.
            Without a sampler, they must fill a whole step.
        batch_sampler: Any iterable of lists of indices, in place of the four arguments above.
        collate_fn: Makes a batch from a list of samples. By default it is torch's `default_collate`.
        keep_on_host: The parts of a batch that a run does not move to the device, such as ["lengths"] for
            `pack_padded_sequence`. Each is a key, an attribute's name, or a place in a batch that is a tuple or a list.
        **options: `DataLoader`'s other options, such as `num_workers` and `pin_memory`. `generator` and `in_order`
            have no effect, as the run's seed decides the order. `timeout` says when a stuck worker is replaced.

    Raises:
        ResumableError: If the data set, the sampler and the options do not fit together.

    Example:
        >>> loader = rs.Loader(torch.randn(10, 3), batch_size=4)
        >>> [len(batch) for batch in loader]
        [4, 4, 2]

        Give a sampler to choose the order:

        >>> list(rs.Loader(torch.arange(5), sampler=[4, 0, 3], batch_size=2))
        [tensor([4, 0]), tensor([3])]
    """

    def __init__(
        self,
        dataset: Any,
        sampler: Iterable[Any] | None = None,
        *,
        batch_size: int | None = NOT_GIVEN,
        shuffle: bool | None = None,
        drop_last: bool = False,
        batch_sampler: Iterable[Any] | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        keep_on_host: Collection[str | int] = (),
        **options: Any,
    ) -> None:
        batching = loader_arguments.Batching(sampler, batch_size, shuffle, bool(drop_last), batch_sampler)
        self.dataset = dataset
        self.is_stream = loader_arguments.is_stream(dataset)
        self.batch_size = None if batch_size is NOT_GIVEN else batch_size
        self.collate = loader_arguments.choose_collate(dataset, batching, collate_fn)
        self.keep_on_host = frozenset([keep_on_host] if isinstance(keep_on_host, str | int) else keep_on_host)
        self.epoch: int | None = None  # What the data set was last told.
        self.may_have_own_data = False  # Whether each rank may have another data set, as in a DataLoader.
        self.sampler: Any = None
        if self.is_stream:
            loader_arguments.check_stream(batching)
        else:
            self.sampler = loader_arguments.choose_sampler(dataset, batching)

        self._drop_last = bool(drop_last)
        self._options = WorkerOptions(options, may_persist=not (self.is_stream or self.is_epoch_aware))
        self._fetcher = Fetcher(dataset, self.collate)
        self._loading = Loading(self._fetcher, self.collate, self._options)
        self._is_in_child = False

    def __len__(self) -> int:
        """Return how many batches this rank gets in an epoch, outside a run. A stream's loader has no length."""
        if self.is_stream:
            raise TypeError("The length of a stream is not known until it ends, so its loader has no len().")
        return len(self.sampler)

    def __bool__(self) -> bool:
        return True  # Without asking for a length.

    def __iter__(self) -> Iterator[Any]:
        """Outside a run, yield this rank's batches for the sampler's epoch. The global generators are left alone."""
        return self.batches()

    def batches(self, omissions: Omissions | None = None) -> Iterator[Any]:
        """Yield what a `for` loop over the loader gets.

        Args:
            omissions: If samples that cannot be read may be left out.
        """
        batches = self.stream_batches((0, self.epoch or 0)) if self.is_stream else self._sampled_batches(omissions)
        while True:
            with contextlib.nullcontext() if self.workers else preserved(device_for_loading()):
                batch = next(batches, _NO_MORE_BATCHES)
            if batch is _NO_MORE_BATCHES:
                return
            yield batch

    @property
    def workers(self) -> int:
        """How many worker processes load the batches. It is 0 if this process does."""
        return self._options.workers

    @property
    def is_epoch_aware(self) -> bool:
        """Whether the data set, or one inside it, has a `set_epoch`."""
        return bool(epoch_receivers(self.dataset))

    @property
    def keying(self) -> Keying:
        """What the random numbers of a sample depend on, in a run that starts now."""
        if isinstance(self.dataset, ShardedData):
            return Keying.BATCH
        return Keying.PLACE if isinstance(self.sampler, UsersSampler) else Keying.INDEX

    def settings(self) -> dict[str, Any]:
        """Return what the order of the batches depends on, which a resume compares with the checkpoint's."""
        if self.is_stream:
            settings = {"sampler": "stream", "batch_size": self.batch_size}
            return {**settings, "drop_last": True} if self._drop_last else settings
        contents = {"contents": self.dataset.contents} if isinstance(self.dataset, ShardedData) else {}
        return {**self.sampler.settings(), "seed": self.sampler.seed, **contents}

    def stream(self) -> Stream:
        """Return all that reading the data set needs, if it is a stream."""
        size = self.batch_size or 1
        return Stream(self.dataset, size, self._drop_last, self.collate, self.patterns, self._options)

    @property
    def patterns(self) -> Sequence[str]:
        """The paths of the data set's own generators that are not keyed. A run sets them from its `leave_out`."""
        return self._fetcher.patterns

    @patterns.setter
    def patterns(self, patterns: Sequence[str]) -> None:
        self._fetcher.patterns = patterns
        if isinstance(self.sampler, UsersSampler):
            self.sampler.patterns = patterns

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
        forward_epoch(self.dataset, epoch)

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

    def load(
        self, requests: Iterable[BatchRequest], order: Order | None = None, omissions: Omissions | None = None
    ) -> Generator[Loaded, None, None]:
        """Yield the batch for each request, in order. Workers start when the first batch is asked for.

        Args:
            requests: The micro-batches to load, all of one epoch. With workers, they are read ahead.
            order: Theirs, if shards are to be read ahead.
            omissions: If samples that cannot be read may be left out.

        Raises:
            SampleError: If the data set or the collate function keeps raising an error, or keeps killing workers.
        """
        yield from self._loading.batches(iter(requests), order, omissions)

    def stream_batches(self, key: Key) -> Generator[Any, None, None]:
        """Yield all the batches that a stream gives this process.

        Args:
            key: What the stream's random numbers depend on.
        """
        layout = StreamLayout(self.workers, "stream", common_reads=0)
        with contextlib.closing(Lanes(self.stream(), layout, key, rank=0, ranks=1)) as lanes:
            while batches := lanes.take(1):
                yield batches[0].loaded.batch

    def fingerprint_elsewhere(
        self, make_request: Callable[[], BatchRequest], before: Callable[[], None]
    ) -> Fingerprint | None:
        """Load one micro-batch in a forked child process, and return its fingerprint.

        This process and its data set stay as they are. That matters for a data set that opens a file on first use: if
        it did so here, all workers that are forked later would share one handle.

        Args:
            make_request: Says in the child which micro-batch to load.
            before: Called in the child first, for example to tell a data set an epoch.

        Returns:
            What is the same in the fingerprints of two loads. None if that is nothing, or if the batch cannot be
            loaded there within a minute, as when the data is on an accelerator.
        """

        def load_twice() -> Fingerprint | None:
            before()
            request = make_request()
            first = harmless_fingerprint(self.load_in_child(request))
            # Every fork starts from the same state. So only a second load in the same child shows that a batch
            # depends on the loads before it.
            second = harmless_fingerprint(self.load_in_child(request))
            return steady_part(first, second) if first and second else None

        return call_in_fork(load_twice)

    def load_in_child(self, request: BatchRequest) -> Any:
        """In a forked child process, return the batch for a `request`, as a worker would load it."""
        if not self._is_in_child:
            self._is_in_child = True
            if self.workers and self._options.users_worker_init:
                self._options.users_worker_init(0)  # The data set may rely on it.
            self._fetcher.forget_generators()
        loaded = self._fetcher.answer(request)
        if isinstance(loaded, Failure):
            raise loaded.error()
        return loaded.batch

    def close(self) -> None:
        """End persistent workers, and the reading ahead of shards. The loader can be used again."""
        self._loading.close()

    def _sampled_batches(self, omissions: Omissions | None) -> Iterator[Any]:
        seed = self.sampler.seed or 0
        epoch = self.sampler.epoch
        request = BatchRequest(seed, "train", epoch, step=0, slot=0, samples=[], keying=self.keying)
        if self.keying is Keying.INDEX:  # Whatever the sampler's position, a batch then gets the same random numbers.
            requests = (request._replace(slot=samples[0], samples=samples) for samples in self.sampler)
        else:
            requests = (request._replace(step=step, samples=samples) for step, samples in enumerate(self.sampler))
        return (loaded.batch for loaded in self.load(requests, Order(self.sampler, seed), omissions))


def omissions_in_steps(loader: Loader, purpose: str, needs_every_batch: bool, occasion: int = 0) -> Omissions | None:
    """Return what the open run leaves out of one of its own passes over a loader.

    Args:
        loader: The data.
        purpose: "train", or the name of a validation set.
        needs_every_batch: Whether other ranks wait for this one in each forward pass.
        occasion: For a validation, the number of finished steps.
    """
    # If each rank has its own data set, the same index is another sample on each.
    own_data = loader.sampler.own_data if isinstance(loader.sampler, UsersSampler) else None
    name = f"{purpose} of rank {own_data[0]}" if own_data else purpose
    return supervision.omissions(name, occasion, neighbours_in(loader.dataset) if needs_every_batch else None)
