"""The ranks of a run: finding each other, and agreeing.

Tensors travel over torch's default process group. Everything that ranks only tell each other, such as metrics,
requests and errors, travels over a gloo control group. It needs no accelerator, and cannot get in between the
collectives of a backward pass. Only where gloo could not connect the machines does the default group do both jobs.
On one machine, the few numbers that the ranks exchange in every step take a quicker way, in `local_sockets`.
"""

import array
import contextlib
import math
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from resumable.devices.numbers import Number, as_number, as_tensor
from resumable.devices.readout import Readout
from resumable.devices.traits import has_streams, widest_float
from resumable.distributed import inherited_groups, rendezvous, slurm
from resumable.distributed.groups import groups
from resumable.distributed.local_sockets import LARGEST_MESSAGE
from resumable.errors import ResumableError

T = TypeVar("T")

_BROADCAST_BYTES = 64 << 20
_TOO_LARGE = b"too large"  # In place of a pickle.


class World:
    """This process's place among the ranks. It joins the launcher's process group, or uses the user's own as it is.

    Args:
        device: The device to compute on. None means torch's accelerator if there is one, and otherwise the CPU.
        backend: Of the default process group. None means torch's choice for the device, or gloo if ranks share one.
        timeout: How many seconds to wait for another rank.

    Attributes:
        readout: Everything that a step reads from the device goes through it, so that the step waits only once.
    """

    def __init__(
        self, device: str | torch.device | None = None, backend: str | None = None, timeout: float = 1800.0
    ) -> None:
        slurm.adopt_ranks()
        self.device = _pick_device(device)
        self.timeout = timeout
        self.readout = Readout()
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            rendezvous.join(backend, self.device, timedelta(seconds=timeout))
            groups.own_default()
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.size = dist.get_world_size() if dist.is_initialized() else 1
        self.backend = str(dist.get_backend()) if self.size > 1 else None
        self._wire = torch.device("cpu") if "gloo" in (self.backend or "gloo") else self.device
        if self.size > 1:
            groups.make_control(self._wire, timeout)
        inherited_groups.hold_across_forks()
        host = groups.processes[self.rank].host if self.size > 1 else None
        processes = enumerate(groups.processes if self.size > 1 else ())
        self._neighbours = {rank: each for rank, each in processes if each.host == host and each.is_seen_alive()}

    def ensure_group(self) -> None:
        """Make a process group even for one process, for libraries that need one."""
        if not dist.is_initialized():
            backend = dist.get_default_backend_for_device(self.device)
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            groups.own_default()
            inherited_groups.hold_across_forks()

    def leave(self) -> None:
        """After a failure, close the connections. That wakes the ranks that wait for this one, and waits for none."""
        groups.leave_after_failure()

    def is_seen_dead(self, rank: int) -> bool:
        """Whether a `rank` is known to have ended. Only one on this machine can be."""
        return rank in self._neighbours and not self._neighbours[rank].is_seen_alive()

    @contextlib.contextmanager
    def standing_in_for_first(self) -> Iterator[None]:
        """Let this rank pass for rank 0, to write what that would have. No collective may be called meanwhile."""
        own = self.rank
        self.rank = 0
        try:
            yield
        finally:
            self.rank = own

    def watching_for_failure(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which another rank's `leave` also ends this rank's wait for its device."""
        return groups.watching_for_failure()

    def peak_gb(self) -> float:
        """The most memory that this rank's accelerator has held, in GB. NaN without one."""
        if not has_streams(self.device):
            return math.nan
        return torch.accelerator.max_memory_allocated(self.device) / 1e9

    def gather(self, value: T) -> list[T]:
        """Give every rank every rank's `value`."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=groups.control)
        return values

    def gather_small(self, value: T) -> list[T]:
        """Like `gather`, but quicker on one machine if every rank's `value` is small. Otherwise it is a bit slower."""
        if groups.local:
            pickled = pickle.dumps(value)
            messages = groups.local.exchange(pickled if len(pickled) <= LARGEST_MESSAGE else _TOO_LARGE)
            if _TOO_LARGE not in messages:
                return list(map(pickle.loads, messages))
        return self.gather(value)

    def collect(self, value: T) -> list[T]:
        """Give rank 0 every rank's `value`. What the others get back means nothing."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.gather_object(value, values if self.rank == 0 else None, dst=0, group=groups.control)
        return values

    def gather_numbers(self, numbers: list[float]) -> list[list[float]]:
        """Give every rank a row of `numbers` from each rank, in one collective. The rows must be equally long."""
        row = array.array("d", numbers)
        if groups.local and len(row) * row.itemsize <= LARGEST_MESSAGE:
            messages = groups.local.exchange(row.tobytes())
            _require_same_length(messages)
            return [array.array("d", theirs).tolist() for theirs in messages]
        copies = torch.frombuffer(row * self.size, dtype=torch.float64).view(self.size, -1)
        copies = copies.to(self._control_device)
        rows = torch.empty_like(copies)
        # This takes one round, where gloo's all_gather passes the rows around a ring.
        dist.all_to_all_single(rows, copies, group=groups.control)
        return rows.tolist()

    def share(self, number: float) -> list[float]:
        """Give every rank every rank's `number`."""
        return [theirs for (theirs,) in self.gather_numbers([number])] if self.size > 1 else [number]

    def add_up(self, numbers: list[float]) -> list[float]:
        """Add each of `numbers` over the ranks."""
        if self.size == 1:
            return numbers
        total = torch.tensor(numbers, dtype=torch.float64, device=self._control_device)
        dist.all_reduce(total, group=groups.control)
        return total.tolist()

    def add_up_on_device(self, numbers: torch.Tensor) -> torch.Tensor:
        """Add each of `numbers` over the ranks, in place. It and the next three do not wait for the device."""
        if self.size > 1:
            dist.all_reduce(numbers)
        return numbers

    def share_on_device(self, number: Number) -> torch.Tensor:
        """Give every rank every rank's `number`."""
        if self.device.type == "cpu":
            return torch.tensor(self.share(float(number)), dtype=torch.float64, device="cpu")
        numbers = torch.zeros(self.size, dtype=widest_float(self.device), device=self.device)
        numbers[self.rank] = as_tensor(number, self.device)
        return self.add_up_on_device(numbers)

    def largest(self, number: Number) -> Number:
        """Return the largest of the ranks' `number`."""
        return as_number(self.share_on_device(number).max()) if self.size > 1 else number

    def total(self, number: Number) -> Number:
        """Return the sum of the ranks' `number`."""
        return as_number(self.share_on_device(number).sum()) if self.size > 1 else number

    def broadcast(self, tensors: Sequence[torch.Tensor]) -> None:
        """Write rank 0's values into every rank's `tensors`."""
        dense = [tensor.detach() for tensor in tensors if not tensor.is_sparse and 0 not in tensor.stride()]
        if self.size > 1 and dense:
            dist._broadcast_coalesced(dist.group.WORLD, dense, _BROADCAST_BYTES, 0)  # type: ignore[arg-type]

    def together(self, work: Callable[[], T]) -> T:
        """Do `work` on every rank, and return this rank's result. If it raises on one rank, it raises on all."""
        own, _ = self._agree(work, shares_result=False)
        return own

    def on_first(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0. Every rank gets its result, or its error."""
        _, results = self._agree(work if self.rank == 0 else lambda: None, shares_result=True)
        return results[0]

    def each(self, work: Callable[[], T]) -> list[T]:
        """Do `work` on every rank, like `together`, and give every rank all the results."""
        _, results = self._agree(work, shares_result=True)
        return results

    @property
    def _control_device(self) -> torch.device:
        return self._wire if groups.control is None else torch.device("cpu")

    def _agree(self, work: Callable[[], Any], shares_result: bool) -> tuple[Any, Any]:
        try:
            result = work()
        except Exception as error:
            # Only our own errors are sure to survive pickling.
            described = ResumableError(f"Rank {self.rank} failed: {error!r}", kind="other_rank_failed")
            self.gather((error if isinstance(error, ResumableError) else described, None))
            agreed(error)
            raise
        reports: list[tuple[Any, Any]] = self.gather((None, result if shares_result else None))
        for failure, _ in reports:
            if failure:
                raise agreed(failure)
        return result, [shared for _, shared in reports]


def slots_of(rank: int, ranks: int, count: int) -> range:
    """Choose which of a step's micro-batches a rank runs. Rank 0, whose buffers count, is never idle.

    Args:
        rank: The rank.
        ranks: How many ranks there are.
        count: How many micro-batches the step has.
    """
    size, extra = divmod(count, ranks)
    return range(rank * size + min(rank, extra), (rank + 1) * size + min(rank + 1, extra))


def agreed(error: BaseException) -> BaseException:
    """Mark an `error` that every rank raises at the same point, so that none is left waiting for another."""
    error.all_ranks_know = True  # type: ignore[attr-defined]
    return error


def is_agreed(error: BaseException | None) -> bool:
    """Whether `error` was marked by `agreed`."""
    return hasattr(error, "all_ranks_know")


def _require_same_length(messages: list[bytes]) -> None:
    lengths = list(map(len, messages))
    if len(set(lengths)) > 1:
        raise ResumableError(
            f"Ranks are out of sync: they have sent each other {lengths} bytes. Every rank must make the same calls, "
            "so look for one that depends on a value that differs between ranks.",
            kind="ranks_out_of_sync",
        )


def _pick_device(wanted: str | torch.device | None) -> torch.device:
    device = torch.device(wanted or torch.accelerator.current_accelerator(check_available=True) or "cpu")
    if device.type in ("cpu", "mps"):
        return device
    count = torch.accelerator.device_count()
    if device.index is None:
        if "LOCAL_RANK" not in os.environ:
            index = torch.accelerator.current_device_index()
        else:
            # A scheduler that binds one device to each task shows it as number 0. Otherwise the ranks share it.
            index = int(os.environ["LOCAL_RANK"]) if count > 1 else 0
        device = torch.device(device.type, index)
    if device.index >= count:
        raise ResumableError(
            f"This rank needs {device}, but only {count} devices are visible. Start one rank for each device.",
            kind="too_few_devices",
        )
    torch.accelerator.set_device_index(device)
    return device
