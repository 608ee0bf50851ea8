"""The ranks of a run: finding each other, and agreeing."""

import atexit
import math
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from resumable.distributed import rendezvous, slurm
from resumable.errors import ResumableError

T = TypeVar("T")
Rows = NDArray[np.float64]  # One from each rank.
# Takes this rank's row into a later collective, and returns what gives all rows after it; or None, if it has no room.
Carrier = Callable[[list[float]], Callable[[], Rows] | None]

_BROADCAST_BYTES = 64 << 20


class World:
    """Joins the launcher's process group, or uses as it is the one that the user has made."""

    _made_group = False

    def __init__(self, device: str | torch.device | None, backend: str | None, timeout: float) -> None:
        slurm.adopt_ranks()
        self.device, self.timeout = _pick_device(device), timeout
        if not dist.is_initialized() and (int(os.environ.get("WORLD_SIZE", "1")) > 1):
            rendezvous.join(backend or dist.get_default_backend_for_device(self.device), timedelta(seconds=timeout))
            # The group outlives the run, as a script may hold several runs and groups cannot always be made twice.
            World._made_group = True
            atexit.register(World.leave)
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.backend = str(dist.get_backend()) if self.size > 1 else None
        self._wire = torch.device("cpu") if "gloo" in (self.backend or "gloo") else self.device

    def ensure_group(self) -> None:
        """For libraries that need a process group even for one process."""
        if not dist.is_initialized():
            backend = dist.get_default_backend_for_device(self.device)
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            World._made_group = True
            atexit.register(World.leave)

    @staticmethod
    def leave() -> None:
        """Close the connections, which also wakes ranks that wait for this one."""
        if World._made_group and dist.is_initialized():
            dist.destroy_process_group()
        World._made_group = False

    def peak_gb(self) -> float:
        """Of this rank's accelerator."""
        has_own = self.device.type in ("cuda", "xpu")
        return torch.accelerator.max_memory_allocated(self.device) / 1e9 if has_own else math.nan

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def collect(self, value: T) -> list[T]:
        """Every rank's value, on rank 0 only."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.gather_object(value, values if self.rank == 0 else None, dst=0)
        return values

    def gather_numbers(self, numbers: list[float]) -> Rows:
        """A row of float64 from each rank, in one collective."""
        rows = torch.empty(self.size, len(numbers), dtype=torch.float64, device=self._wire)
        dist.all_gather(list(rows), torch.tensor(numbers, dtype=torch.float64, device=self._wire))
        return rows.cpu().numpy()

    def share(self, number: float) -> list[float]:
        """Every rank's number."""
        return self.gather_numbers([number])[:, 0].tolist() if self.size > 1 else [number]

    def add_up(self, numbers: list[float]) -> list[float]:
        total = torch.tensor(numbers, dtype=torch.float64, device=self._wire)
        if self.size > 1:
            dist.all_reduce(total)
        return total.tolist()

    def broadcast(self, tensors: Sequence[torch.Tensor]) -> None:
        """Give every rank rank 0's values."""
        dense = [tensor.detach() for tensor in tensors if not tensor.is_sparse and 0 not in tensor.stride()]
        if self.size > 1 and dense:
            dist._broadcast_coalesced(dist.group.WORLD, dense, _BROADCAST_BYTES, 0)  # type: ignore[arg-type]

    def together(self, work: Callable[[], T]) -> T:
        """Do `work` on every rank. If it raises on one, it raises on all."""
        return self._agree(work, lambda result: None)[0]

    def on_first(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0. Every rank gets its result, or its error."""
        return self._agree(work if self.rank == 0 else lambda: None, lambda result: result)[1][0]

    def each(self, work: Callable[[], T]) -> list[T]:
        """Like `together`, and every rank gets all the results."""
        return self._agree(work, lambda result: result)[1]

    def _agree(self, work: Callable[[], Any], share: Callable[[Any], Any]) -> tuple[Any, Any]:
        try:
            result = work()
        except Exception as error:
            known = isinstance(error, ResumableError)
            self.gather(
                (
                    error if known else ResumableError(f"Rank {self.rank} failed: {error!r}", kind="other_rank_failed"),
                    None,
                )
            )
            agreed(error)
            raise
        reports: list[tuple[Any, Any]] = self.gather((None, share(result)))
        for failure, _ in reports:
            if failure:
                raise agreed(failure)
        return result, [shared for _, shared in reports]


def slots_of(rank: int, ranks: int, count: int) -> range:
    """Which of a step's `count` micro-batches a rank runs. Rank 0, whose buffers count, is never idle."""
    size, extra = divmod(count, ranks)
    return range(rank * size + min(rank, extra), (rank + 1) * size + min(rank + 1, extra))


def agreed(error: BaseException) -> BaseException:
    """Mark an error that every rank raises at the same point, so that none is left waiting for another."""
    error.all_ranks_know = True  # type: ignore[attr-defined]
    return error


def is_agreed(error: BaseException) -> bool:
    return hasattr(error, "all_ranks_know")


def _pick_device(wanted: str | torch.device | None) -> torch.device:
    device = torch.device(wanted or torch.accelerator.current_accelerator(check_available=True) or "cpu")
    if device.type in ("cpu", "mps"):
        return device
    count = torch.accelerator.device_count()
    if device.index is None:
        if "LOCAL_RANK" not in os.environ:
            index = torch.accelerator.current_device_index()
        else:
            # A scheduler that binds one device to each task shows it as number 0.
            index = int(os.environ["LOCAL_RANK"]) if count > 1 else 0
        device = torch.device(device.type, index)
    if device.index >= count:
        raise ResumableError(
            f"This rank needs {device}, but {count} are visible. Start one rank for each device.",
            kind="too_few_devices",
        )
    torch.accelerator.set_device_index(device)
    return device
