"""Making the process group, also after torchrun has restarted the ranks."""

import os
import platform
import socket
import time
import uuid
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from resumable.devices.traits import unique_id
from resumable.distributed.launcher_link import MUST_RESUME
from resumable.distributed.own_sockets import kept_from_forks
from resumable.errors import ResumableError

_REQUIRED_VARIABLES = ("RANK", "MASTER_ADDR", "MASTER_PORT")
_POLL_SECONDS = 0.005


def join(backend: str | None, device: torch.device, timeout: timedelta) -> None:
    """Make torch's default process group from the environment variables that torchrun sets. Call it on every rank.

    Args:
        backend: torch's name for the backend, such as "gloo" or "nccl". None chooses one that suits the devices.
        device: This rank's.
        timeout: How long to wait for the other ranks, now and in each later collective.

    Raises:
        ResumableError: If a variable is missing.
    """
    missing = [name for name in _REQUIRED_VARIABLES if name not in os.environ]
    if missing:
        world_size = os.environ["WORLD_SIZE"]
        raise ResumableError(
            f"WORLD_SIZE is {world_size}, but {missing[0]} is not set, so the ranks cannot meet. Start "
            f"the script with `resumable run`, torchrun, or srun and {world_size} tasks; or unset WORLD_SIZE.",
            kind="ranks_cannot_meet",
        )
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    # torchrun's store outlives a restart, with the dead ranks' addresses in it, so each start needs its own prefix.
    # The restart count cannot serve as one, as each node counts only its own failures.
    prefix = _hand_out_prefix(store, size, timeout) if rank == 0 else _ask_for_prefix(store, rank)
    fresh_store = dist.PrefixStore(prefix, store)
    backend = backend or _choose_backend(device, fresh_store, rank, size)
    # Once NCCL has seen a rank go, torch keeps the process alive for four times this long, by default a minute.
    os.environ.setdefault("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "2000")
    with kept_from_forks():
        dist.init_process_group(backend, store=fresh_store, rank=rank, world_size=size, timeout=timeout)


def restarted_by() -> str | None:
    """Return "resumable run", "torchrun" or "slurm" if that has started this process in place of one that ended."""
    if MUST_RESUME in os.environ:
        # It also counts a start that ended before it opened the run, which may then be another's and must be refused.
        if os.environ[MUST_RESUME] == "1":
            return "resumable run"
    elif os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
        return "torchrun"
    return "slurm" if os.environ.get("SLURM_RESTART_COUNT", "0") != "0" else None


def launcher() -> str:
    """Return a name for the process that started this one: its host and its process id."""
    return f"{platform.node()}:{os.getppid()}"


def _choose_backend(device: torch.device, store: dist.Store, rank: int, size: int) -> str:
    """torch's choice for the device, unless ranks share one. NCCL refuses that, and gloo takes a GPU's tensors too."""
    usual = dist.get_default_backend_for_device(device)
    if not (own_id := unique_id(device)):
        return usual
    store.set(f"device/{rank}", own_id)
    if rank == 0:
        ids = store.multi_get([f"device/{other}" for other in range(size)])
        store.set("backend", usual if len(set(ids)) == size else "gloo")
    return store.get("backend").decode()


def _ask_for_prefix(store: dist.Store, rank: int) -> str:
    """Leave a new name in the store, and wait for rank 0's answer to it. No earlier start can have answered that."""
    name = uuid.uuid4().hex
    store.set(f"resumable/hello/{rank}", name)
    prefix = store.get(f"resumable/answer/{name}").decode()
    store.add(f"{prefix}/heard", 1)
    return prefix


def _hand_out_prefix(store: dist.Store, size: int, timeout: timedelta) -> str:
    """On rank 0, answer every name in the store until all ranks have heard. Some names may be those of dead ranks."""
    prefix = uuid.uuid4().hex
    deadline = time.monotonic() + timeout.total_seconds()
    hello_keys = [f"resumable/hello/{rank}" for rank in range(1, size)]
    answered: set[bytes] = set()
    while store.add(f"{prefix}/heard", 0) < size - 1:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(
                f"Not all of the {size} ranks arrived within {timeout}. Look in the other ranks' output for an error, "
                "and check that all have the same MASTER_ADDR and MASTER_PORT."
            )
        for name in set(store.multi_get(hello_keys)) - answered:
            store.set(f"resumable/answer/{name.decode()}", prefix)
            answered.add(name)
        time.sleep(_POLL_SECONDS)
    return prefix


class Host(NamedTuple):
    """A rank's machine.

    Args:
        name: Its host name.
        is_reachable: Whether gloo would listen there on an address that other machines can use.
    """

    name: str
    is_reachable: bool


def this_host() -> Host:
    """Describe this machine. Gloo listens on the interface that it is told, or else on the host name's address."""
    name = socket.gethostname()
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return Host(name, is_reachable=True)
    try:
        # Debian and Ubuntu map the host name to 127.0.1.1.
        return Host(name, is_reachable=not socket.gethostbyname(name).startswith("127."))
    except OSError:
        return Host(name, is_reachable=False)


def are_one_machine(hosts: Sequence[Host]) -> bool:
    """Whether all these `hosts` have the same name."""
    return len({host.name for host in hosts}) == 1


def gloo_can_connect(hosts: Sequence[Host]) -> bool:
    """Whether a gloo group can be made of ranks on these `hosts`. NCCL finds its own way, so it may work without."""
    return are_one_machine(hosts) or all(host.is_reachable for host in hosts)
