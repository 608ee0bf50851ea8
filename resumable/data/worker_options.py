"""The options of a loader that say how batches are loaded. They mean what they do for torch's `DataLoader`."""

import multiprocessing
from collections.abc import Callable, Mapping
from typing import Any

from torch.utils.data import DataLoader

from resumable.data.pool.patience import Patience
from resumable.data.pool.pinning import can_pin
from resumable.distributed import signals

_WITHOUT_EFFECT = {"generator", "in_order"}
_ONLY_FOR_WORKERS = {"persistent_workers", "prefetch_factor", "multiprocessing_context", "timeout"}
_USUAL_PREFETCH = 2


class WorkerOptions:
    """The user's options, checked.

    Args:
        options: Such as `num_workers` and `pin_memory`.
        may_persist: Whether workers may outlast an epoch. They would keep the first epoch's copy of the data set.

    Attributes:
        prefetch: How many batches each worker is asked for ahead.
        patience: How long a worker may take for one.
    """

    def __init__(self, options: Mapping[str, Any], may_persist: bool) -> None:
        self.workers: int = options.get("num_workers", 0)
        dropped = _WITHOUT_EFFECT if self.workers else _WITHOUT_EFFECT | _ONLY_FOR_WORKERS
        no_data: Any = ()
        # torch refuses what is wrong, in the words that people know. This loader is never started.
        checked = DataLoader(no_data, None, **{name: value for name, value in options.items() if name not in dropped})
        self.asks_to_persist = bool(options.get("persistent_workers"))
        self.persists = self.asks_to_persist and may_persist
        self.users_worker_init: Callable[[int], None] | None = checked.worker_init_fn
        self.prefetch: int = checked.prefetch_factor or _USUAL_PREFETCH
        self.patience = Patience(checked.timeout)
        self._asks_to_pin = checked.pin_memory
        self._context = checked.multiprocessing_context

    @property
    def pins(self) -> bool:
        """Whether batches go to pinned memory."""
        return self._asks_to_pin and can_pin()

    def context(self) -> Any:
        """Return multiprocessing's context for the way in which workers are started."""
        if self._context:
            return self._context
        # Not a fork server, which newer Pythons prefer: a signal to the job would end it, and its workers with it.
        default = "fork" if signals.CAN_SHIELD_WORKERS else None
        return multiprocessing.get_context(multiprocessing.get_start_method(allow_none=True) or default)
