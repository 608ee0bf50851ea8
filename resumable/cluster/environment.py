"""What a run's bits depend on outside its settings: recorded, and pinned where that is possible."""

import contextlib
import functools
import os
import platform
import site
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch._dynamo
import xxhash

from resumable.cluster.world import World

_ROUNDING = "rounding may differ from an unbroken run's"
_CONSEQUENCES = {
    "ranks": "the state and each step's samples are the same; rounding and BatchNorm's running statistics differ",
    "commit": "the run is exact only if the training code does the same",
    **dict.fromkeys(["engine", "torch", "numpy", "device", "cpu", "backend", "threads", "deterministic"], _ROUNDING),
}
# With one graph for each input shape, this many shapes of one function are compiled before the run gives up.
_MAX_COMPILED_SHAPES = 128


def describe(world: World, engine: str, rank_independent: bool, deterministic: bool) -> dict[str, Any]:
    device = world.device
    try:
        release = version("resumable")
    except PackageNotFoundError:
        release = "not installed"
    return {
        "resumable": release,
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
    return [
        f"{name} changed from {saved.get(name)} to {present[name]}: {_CONSEQUENCES[name]}."
        for name in _changed(saved, present)
    ]


def rounds_alike(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether the same code must give the same bits in both."""
    return other["deterministic"] and set(_changed(one, other)) <= {"commit"}


def _changed(saved: dict[str, Any], present: dict[str, Any]) -> list[str]:
    changed = [name for name in _CONSEQUENCES if saved.get(name) != present[name]]
    if saved.get("rank_independent") and present["rank_independent"]:
        return [name for name in changed if name not in ("ranks", "backend")]
    return [name for name in changed if "ranks" not in changed or name not in ("backend", "threads")]


def code() -> dict[str, str]:
    """A hash of the script, and of each module that it has imported and that is not installed.

    A commit says nothing of edits that are not committed yet, which is how most experiments run.
    """
    hashes = {}
    for name, file in _users_files().items():
        with contextlib.suppress(OSError):
            hashes[name] = xxhash.xxh3_64_hexdigest(Path(file).read_bytes())
    return dict(sorted(hashes.items()))


def edited_files(saved: dict[str, str], present: dict[str, str]) -> list[str]:
    """The files that differ between two results of `code`. One that only either has shows in the one importing it."""
    files = _users_files()
    return [files.get(name, name) for name in present if name in saved and saved[name] != present[name]]


def is_users_file(file: str) -> bool:
    """Whether a source file belongs to neither Python nor an installed package."""
    return not file.startswith(_installed())


@functools.cache
def _installed() -> tuple[str, ...]:
    return sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), "<frozen"


def _users_files() -> dict[str, str]:
    files = {}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if isinstance(file, str) and file.endswith(".py") and is_users_file(file) and name != "__mp_main__":
            files["the script" if name == "__main__" else name] = file
    return files


def _git_commit() -> str | None:
    """Of the repository that holds the script, with "-dirty" if files differ from it."""
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        found = subprocess.run(command, cwd=Path(sys.argv[0]).parent, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return found.stdout.strip() or None


@contextlib.contextmanager
def pinned(deterministic: bool, threads: int) -> Iterator[None]:
    """Choose kernels by their inputs alone, and put the process's own settings back afterwards."""
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        undo.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        torch.use_deterministic_algorithms(deterministic)
        undo.callback(fill_new_tensors, torch.utils.deterministic.fill_uninitialized_memory)  # type: ignore[attr-defined]
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.backends.cudnn.benchmark = False
            # Left alone, torch.compile picks a kernel by the shapes that this process happened to see first.
            one_graph_per_shape = {
                "automatic_dynamic_shapes": False,
                "recompile_limit": _MAX_COMPILED_SHAPES,
                "accumulated_recompile_limit": 100 * _MAX_COMPILED_SHAPES,
                "fail_on_recompile_limit_hit": True,
            }
            undo.enter_context(torch._dynamo.config.patch(one_graph_per_shape))
        yield


def fill_new_tensors(fill: bool) -> None:
    """Whether deterministic mode writes NaN to all that torch.empty gives, also inside kernels: 3% of a step.

    No result needs it. It keeps stray bytes out of state that is not yet set, and shows a weight that never is.
    """
    torch.utils.deterministic.fill_uninitialized_memory = fill  # type: ignore[attr-defined]


def advice(error: BaseException) -> str | None:
    """The cure for an error that pinning caused."""
    if isinstance(error, RuntimeError) and "does not have a deterministic implementation" in str(error):
        cause = f"The kernel {str(error).split(' does not have')[0]} has no deterministic form. Avoid it"
    elif isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit):
        cause = f"torch.compile met over {_MAX_COMPILED_SHAPES} input shapes. Pad batches to fewer shapes"
    else:
        return None
    return (
        f"{cause}, or pass deterministic=False to Run. That is recorded; a resume then restores all state "
        "and the data order, but rounding may differ."
    )
