"""Reading and collating one micro-batch. This runs in a loader's workers, if it has any.

The global random generators, and those that the data set owns, are seeded from the batch's position first. So it does
not matter which process reads it.
"""

import array
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from resumable.data.collating import quickest_default_collate
from resumable.data.own_generators import Lent, OwnGenerators, give_back
from resumable.data.pool.serving import Reader
from resumable.data.rereading import ReadFailed, Rereading
from resumable.data.sample_reader import SampleReader
from resumable.data.workers import BatchRequest, Failure, Loaded, collated, one_thread
from resumable.distributed.seeding import device_for_loading, seed_all


class Fetcher(Reader):
    """Answers a `BatchRequest` with a whole batch.

    Args:
        dataset: The user's data set.
        collate: Makes a batch from a list of samples.

    Attributes:
        patterns: The paths of the generators that the user has left out.
    """

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self.dataset = dataset
        self.patterns: Sequence[str] = ()
        self._collate = collate
        self._lent: Lent = {}
        self._subsets = []
        self._innermost = dataset
        while type(self._innermost) is Subset:
            self._subsets.append(self._innermost)
            self._innermost = self._innermost.dataset
        # Plain tensors can be batched without reading each sample.
        self._selects_rows = collate is default_collate and _is_dense(self._innermost)
        self.forget_generators()

    def forget_generators(self) -> None:
        """Search for the generators again at the next read, as `set_epoch` or `worker_init_fn` may make new ones."""
        self._reader = SampleReader(self.dataset, self._innermost, self.patterns, self._lent)
        self._collate_generators: OwnGenerators | None = None
        self._default_collate = quickest_default_collate()

    def answer(self, task: BatchRequest) -> Loaded | Failure:
        """Return the collated batch for the request that is the `task`, or what has gone wrong."""
        if task.shards_in_use is not None:
            self.dataset.close_all_but(task.shards_in_use)
        if self._selects_rows and not task.left_out:
            try:
                return Loaded(self._select_rows(task.samples))
            except (IndexError, RuntimeError, TypeError):
                # Reading each sample works for any dtype and index, and names a bad sample.
                self._selects_rows = False
        rereading = Rereading(task)
        try:
            with one_thread():
                loaded = self._read_and_collate(task, rereading)
        except ReadFailed as failed:
            return failed.failure
        finally:
            give_back(self._lent)
        if rereading.failures or rereading.mended:
            return loaded._replace(failures=rereading.failures, mended=rereading.mended)
        return loaded

    def _select_rows(self, samples: list[int]) -> Any:
        """Return what stacking the samples would give, in one call for each tensor."""
        for subset in self._subsets:
            samples = [subset.indices[index] for index in samples]
        rows = torch.frombuffer(array.array("q", samples), dtype=torch.int64)
        if isinstance(self._innermost, TensorDataset):
            return [tensor.index_select(0, rows) for tensor in self._innermost.tensors]
        return self._innermost.index_select(0, rows)

    def _read_and_collate(self, request: BatchRequest, rereading: Rereading) -> Loaded:
        samples = self._reader.read(request, rereading)
        if rereading.left_out and not rereading.kept_places():
            return Loaded(None)
        try:
            loaded = self._collated(samples, request)
        except Exception as error:
            raise ReadFailed(Failure.of(f"Collating {request.describe()}", error)) from None
        if self._collate_generators is not None and self._collate_generators.must_repeat():
            # The samples are read again too, as collating may have changed them.
            return self._read_and_collate(request, rereading)
        return loaded

    def _collated(self, samples: Any, request: BatchRequest) -> Loaded:
        if self._collate is default_collate:
            return Loaded(self._default_collate(samples))
        if self._collate_generators is None:
            self._collate_generators = OwnGenerators([("collate", self._collate)], self.patterns, self._lent)
        position = (request.seed, *request.position("collate"))
        seed_all(device_for_loading(), *position)
        self._collate_generators.seed(*position)
        return collated(samples, self._collate)


def _is_dense(dataset: Any) -> bool:
    tensors = dataset.tensors if type(dataset) is TensorDataset else [dataset]
    return all(type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout == torch.strided for tensor in tensors)
