"""Taking a torch `DataLoader` wherever an `rs.Loader` serves."""

from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from resumable.data.loader import Loader
from resumable.data.loader_arguments import is_stream
from resumable.data.streams.libraries import has_begun_reading
from resumable.data.workers import unchanged
from resumable.errors import ResumableError
from resumable.objects.ownership import package_of

AnyLoader = Loader | DataLoader[Any]

_OPTIONS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)


def as_loader(use: str, loader: Any) -> Loader:
    """Return the `rs.Loader` that gives what a user's loader would.

    Args:
        use: What the data is for, as the first word of an error's message, such as "Training".
        loader: What the user has given.

    Raises:
        ResumableError: If it is no loader.
    """
    if isinstance(loader, Loader):
        return loader
    if isinstance(loader, DataLoader) and package_of(type(loader).__iter__) in ("torch", "torchdata"):
        return _rebuilt(loader, loader.batch_sampler)
    if isinstance(loader, DataLoader) and has_begun_reading(loader):
        # As in timm and YOLO, it repeats its batch sampler for ever, only to keep its workers between epochs.
        repeated = getattr(loader.batch_sampler, "sampler", None)
        if isinstance(repeated, BatchSampler):
            return _rebuilt(loader, repeated)
    if isinstance(loader, DataLoader) or _wraps_torch_loader(loader):
        # It does something of its own to the batches, so all that is known of it is what comes out.
        return Loader(loader, batch_size=None, collate_fn=unchanged)
    raise ResumableError(
        f"{use} data must be a DataLoader or an rs.Loader, but got a {type(loader).__name__}. "
        "Write rs.Loader(dataset, batch_size=32), or batch_size=None if its items are batches already.",
        kind="not_a_loader",
    )


def _rebuilt(loader: DataLoader[Any], batch_sampler: Any) -> Loader:
    options = {name: getattr(loader, name) for name in _OPTIONS}
    if is_stream(loader.dataset):
        batching: dict[str, Any] = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    elif batch_sampler is not None:
        batching = {"batch_sampler": batch_sampler}
    else:
        batching = {"sampler": loader.sampler, "batch_size": None}
    rebuilt = Loader(loader.dataset, collate_fn=loader.collate_fn, **batching, **options)
    rebuilt.may_have_own_data = not rebuilt.is_stream
    return rebuilt


def _wraps_torch_loader(loader: Any) -> bool:
    """As a prefetcher does, or WebDataset's `WebLoader`."""
    parts = [*getattr(loader, "__dict__", {}).values(), *getattr(loader, "pipeline", ())]
    return is_stream(loader) and any(isinstance(part, DataLoader) for part in parts)
