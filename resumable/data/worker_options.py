"""The options of a loader that say how batches are loaded, and torch's `DataLoader` that does it."""

import functools
import multiprocessing
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from resumable.data.worker_start import start_worker
from resumable.data.workers import unchanged
from resumable.distributed import signals

_WITHOUT_EFFECT = {"generator", "in_order"}
_ONLY_FOR_WORKERS = {"persistent_workers", "prefetch_factor", "multiprocessing_context", "timeout"}


class WorkerOptions:
    """Makes `DataLoader`s whose workers ignore signals, and live as long as their rank.

    Args:
        options: The user's, such as `num_workers` and `pin_memory`.
        may_persist: Whether workers may outlast an epoch. They would keep the first epoch's copy of the data set.
    """

    def __init__(self, options: Mapping[str, Any], may_persist: bool) -> None:
        dropped = _WITHOUT_EFFECT if may_persist else {*_WITHOUT_EFFECT, "persistent_workers"}
        self._options = {name: value for name, value in options.items() if name not in dropped}
        self.asks_to_persist = bool(options.get("persistent_workers"))
        self.workers: int = self._options.pop("num_workers", 0)
        self.users_worker_init: Callable[[int], None] | None = self._options.pop("worker_init_fn", None)

    def needs_torch_loader(self, workers: int) -> bool:
        """Whether a `DataLoader` with so many `workers` would do anything but call its data set."""
        return bool(workers or self._options.get("pin_memory"))

    def torch_loader(self, batches: Any, workers: int, **arguments: Any) -> DataLoader[Any]:
        """Make a `DataLoader` with so many `workers` and further `arguments`, for a data set of whole `batches`."""
        options = {name: value for name, value in self._options.items() if workers or name not in _ONLY_FOR_WORKERS}
        if workers:
            options["worker_init_fn"] = functools.partial(start_worker, self.users_worker_init)
        if workers and signals.CAN_SHIELD_WORKERS:
            options["worker_init_fn"] = functools.partial(signals.shield_worker, options["worker_init_fn"])
            # Not a fork server, which newer Pythons prefer: a signal to the job would end it, and its workers with it.
            default = multiprocessing.get_start_method(allow_none=True) or "fork"
            options["multiprocessing_context"] = options.get("multiprocessing_context") or default
        generator = torch.Generator()  # Without its own, making an iterator would draw from the global one.
        return DataLoader(
            batches, None, collate_fn=unchanged, generator=generator, num_workers=workers, **arguments, **options
        )

    def start(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """Begin to go through a `loader` from `torch_loader`, so that no signal kills a worker as it starts."""
        context = loader.multiprocessing_context if signals.CAN_SHIELD_WORKERS else None
        with signals.starting_workers(context.get_start_method() if context else None):
            return iter(loader)
