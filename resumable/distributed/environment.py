"""Recording the software and hardware that a run's bits depend on, and saying what a change of them means."""

import platform
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch._dynamo

from resumable.distributed.process_group import World

_ROUNDING = "rounding may differ from an unbroken run's"
# The entries that can change a run's bits, with what a resume says when they differ.
_CONSEQUENCES = {
    "ranks": "the state and each step's samples are the same; rounding and BatchNorm's running statistics differ",
    "commit": "the run is exact only if the training code does the same",
    **dict.fromkeys(["engine", "torch", "numpy", "device", "cpu", "backend", "threads", "deterministic"], _ROUNDING),
}


def describe(world: World, engine: str, rank_independent: bool, deterministic: bool) -> dict[str, Any]:
    """Return the record of this process's environment, which each start and each checkpoint stores.

    Args:
        world: The ranks and this rank's device.
        engine: The engine's name.
        rank_independent: Whether the engine gives the same bits on any number of ranks.
        deterministic: Whether torch is held to deterministic kernels.
    """
    device = world.device
    return {
        "resumable": _own_version(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "system": platform.platform(),
        "host": platform.node(),
        "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "threads": torch.get_num_threads(),
        "ranks": world.size,
        "backend": world.backend,
        "engine": engine,
        "rank_independent": rank_independent,
        "deterministic": deterministic,
        "commit": _git_commit(),
    }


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
    changed = [name for name in _CONSEQUENCES if saved.get(name) != present[name]]
    left_out: tuple[str, ...] = ()
    if saved.get("rank_independent") and present["rank_independent"]:
        left_out = ("ranks", "backend")  # They do not affect the bits.
    elif "ranks" in changed:
        left_out = ("backend", "threads")  # They follow from the ranks, so one note says it all.
    return [name for name in changed if name not in left_out]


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
