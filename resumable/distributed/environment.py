"""Recording the software and hardware that a run's bits depend on, and saying what a change of them means."""

import os
import platform
import subprocess
import sys
from collections import Counter
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch._dynamo
import torch.cuda.nccl
import xxhash

from resumable.devices.traits import model_name, unique_id
from resumable.distributed.process_group import World

_ROUNDING = "rounding may differ from an unbroken run's"
# The entries that can change a run's bits, with what a resume says when they differ.
_CONSEQUENCES = {
    "ranks": "the state and each step's samples are the same; rounding and BatchNorm's running statistics differ",
    "commit": "the run is exact only if the training code does the same",
    **dict.fromkeys(["engine", "torch", "numpy", "device", "cpu", "backend", "threads", "deterministic"], _ROUNDING),
}
# The same, for the entries that only a run on accelerators has.
_ACCELERATOR_ENTRIES = ("other_devices", "ranks_per_node", "cuda", "cudnn", "nccl", "nccl_settings", "tf32")
_CONSEQUENCES |= dict.fromkeys(_ACCELERATOR_ENTRIES, _ROUNDING)
# What decides the order of NCCL's sums. Two terms have only one.
_ORDER_OF_SUMS = ("ranks_per_node", "nccl", "nccl_settings")
_FEWEST_RANKS_WITH_AN_ORDER = 3
# Variables that only name an address or ask for a log, and often differ from one job to the next.
_IDLE_NCCL_VARIABLES = ("NCCL_DEBUG", "NCCL_COMM_ID", "NCCL_HOSTID", "NCCL_SOCKET_IFNAME", "NCCL_VERSION")


def describe(world: World, engine: str, rank_independent: bool, deterministic: bool) -> dict[str, Any]:
    """Return the record of this process's environment, which each start and each checkpoint stores.

    Every rank calls it.

    Args:
        world: The ranks and this rank's device.
        engine: The engine's name.
        rank_independent: Whether the engine gives the same bits on any number of ranks.
        deterministic: Whether torch is held to deterministic kernels.
    """
    return {
        "resumable": _own_version(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "system": platform.platform(),
        "host": platform.node(),
        "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "device": model_name(world.device),
        "threads": torch.get_num_threads(),
        "ranks": world.size,
        "backend": world.backend,
        "engine": engine,
        "rank_independent": rank_independent,
        "deterministic": deterministic,
        "commit": _git_commit(),
        **_describe_accelerators(world),
    }


def notes(present: dict[str, Any]) -> list[str]:
    """Return what the user should know of this start's environment, given as `present`."""
    if not present.get("shares_devices"):
        return []
    return [f"Several ranks share one device, and talk over {present['backend']}. For speed, give each its own."]


def may_sum_otherwise(saved: dict[str, Any], present: dict[str, Any]) -> bool:
    """Tell whether a start has moved to nodes that look alike, but may be connected otherwise.

    Args:
        saved: The checkpoint's result of `describe`.
        present: This start's result of `describe`.
    """
    return _has_order_of_sums(present) and saved.get("nodes") not in (None, present.get("nodes"))


def differences(saved: dict[str, Any], present: dict[str, Any]) -> list[str]:
    """Return one sentence for each change that can affect the run's bits.

    Args:
        saved: The checkpoint's result of `describe`.
        present: This start's result of `describe`.
    """
    return [
        f"{name} changed from {saved.get(name)} to {present[name]}: {_CONSEQUENCES[name]}."
        for name in _changed(saved, present)
    ]


def rounds_alike(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Tell whether the same code must give the same bits in two environments.

    Args:
        one: The earlier result of `describe`.
        other: The later result of `describe`.
    """
    return other["deterministic"] and set(_changed(one, other)) <= {"commit"}


def _changed(saved: dict[str, Any], present: dict[str, Any]) -> list[str]:
    # An earlier release, or a start on another kind of device, lacks some entries.
    changed = [name for name in _CONSEQUENCES if name in saved and name in present and saved[name] != present[name]]
    left_out = () if _has_order_of_sums(present) else _ORDER_OF_SUMS
    if saved.get("rank_independent") and present["rank_independent"]:
        return [name for name in changed if name not in ("ranks", "backend", *left_out)]  # They do not affect the bits.
    if "ranks" in changed:  # The others follow from the ranks, so one note says it all.
        return [name for name in changed if name not in ("backend", "threads", *_ORDER_OF_SUMS)]
    return [name for name in changed if name not in left_out]


def _has_order_of_sums(environment: dict[str, Any]) -> bool:
    follows_connections = environment["backend"] != "gloo" and not environment["rank_independent"]
    return follows_connections and environment["ranks"] >= _FEWEST_RANKS_WITH_AN_ORDER


def _describe_accelerators(world: World) -> dict[str, Any]:
    everyones = world.gather((platform.node(), model_name(world.device), unique_id(world.device)))
    if world.device.type == "cpu":
        return {}
    hosts, models, ids = zip(*everyones, strict=True)
    settings = {name: value for name, value in sorted(os.environ.items()) if name.startswith("NCCL_")}
    description = {
        "other_devices": sorted(set(models) - {models[0]}),
        "shares_devices": len(set(zip(hosts, ids, strict=True))) < world.size,
        "ranks_per_node": list(Counter(hosts).values()),
        "nodes": xxhash.xxh3_64_hexdigest(repr(everyones).encode()),
        "nccl_settings": {name: value for name, value in settings.items() if not name.startswith(_IDLE_NCCL_VARIABLES)},
        "tf32": _tf32_operations(),
    }
    if world.device.type == "cuda":
        description["cuda"] = torch.version.cuda or f"ROCm {torch.version.hip}"
        description["cudnn"] = torch.backends.cudnn.version()
        if "nccl" in (world.backend or ""):
            description["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return description


def _tf32_operations() -> list[str]:
    """The kinds of fp32 operation that round their inputs to TF32."""
    backends: Any = torch.backends
    kinds = {"matmul": backends.cuda.matmul, "conv": backends.cudnn.conv, "rnn": backends.cudnn.rnn}
    return [name for name, kind in kinds.items() if kind.fp32_precision == "tf32"]


def _own_version() -> str:
    try:
        return version("resumable")
    except PackageNotFoundError:
        return "not installed"


def _git_commit() -> str | None:
    """Return the commit of the repository that holds the script, with "-dirty" if files differ from it."""
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        found = subprocess.run(command, cwd=Path(sys.argv[0]).parent, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return found.stdout.strip() or None
