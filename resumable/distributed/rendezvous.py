"""Making the process group, also after torchrun has restarted the ranks."""

import os
import platform
import time
import uuid
from datetime import timedelta

import torch.distributed as dist

from resumable.errors import ResumableError


def join(backend: str, timeout: timedelta) -> None:
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise ResumableError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but {missing[0]} is not set, so the ranks cannot meet. Start "
            f"the script with torchrun, or with srun and {os.environ['WORLD_SIZE']} tasks; or unset WORLD_SIZE.",
            kind="ranks_cannot_meet",
        )
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    fresh = dist.PrefixStore(_fresh_prefix(store, rank, size, timeout), store)
    dist.init_process_group(backend, store=fresh, rank=rank, world_size=size, timeout=timeout)


def _fresh_prefix(store: dist.Store, rank: int, size: int, timeout: timedelta) -> str:
    """torchrun's store outlives a restart, with the dead ranks' addresses in it.

    Its restart count cannot serve as a prefix, as each node counts only its own failures. So each rank leaves a new
    name, and rank 0 answers every name that it finds until all ranks have heard.
    """
    name = uuid.uuid4().hex
    if rank:
        store.set(f"resumable/hello/{rank}", name)
        prefix = store.get(f"resumable/answer/{name}").decode()
        store.add(f"{prefix}/heard", 1)
        return prefix
    deadline, answered = time.monotonic() + timeout.total_seconds(), set[bytes]()
    while store.add(f"{name}/heard", 0) < size - 1:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"Not all of the {size} ranks arrived within {timeout}.")
        for other in set(store.multi_get([f"resumable/hello/{other}" for other in range(1, size)])) - answered:
            store.set(f"resumable/answer/{other.decode()}", name)
            answered.add(other)
        time.sleep(0.005)
    return name


def restarted_by() -> str | None:
    """Which scheduler or launcher has started this process in place of one that ended, if any has."""
    counts = {"torchrun": "TORCHELASTIC_RESTART_COUNT", "slurm": "SLURM_RESTART_COUNT"}
    return next((name for name, variable in counts.items() if os.environ.get(variable, "0") != "0"), None)


def launcher() -> str:
    """Names the process that started this one."""
    return f"{platform.node()}:{os.getppid()}"
