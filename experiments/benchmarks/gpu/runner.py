"""Running each benchmark in a process of its own, so that a crash or a hang loses no other.

This module imports no torch, and leaves the device to those processes.
"""

import contextlib
import dataclasses
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from experiments.benchmarks.gpu.results import Goal, Result

ROOT = Path(__file__).parents[3]
# The benchmarks, and the seconds after which each is ended.
TIME_LIMITS = {"gpt2": 100, "small": 60, "waits": 60, "save": 130}


@dataclasses.dataclass(frozen=True)
class Options:
    """How to run the benchmarks.

    Attributes:
        device: The type of device, such as "cuda".
        small: Whether to shrink everything, only to see that it runs.
        prepare: The name of a function, as "module:function", that each process calls before anything else. It may
            install a device, and returns the `WaitCounter` for that.
    """

    device: str = "cuda"
    small: bool = False
    prepare: str | None = None

    @property
    def times_count(self) -> bool:
        """Whether the times say anything about the goals."""
        return self.device == "cuda" and not self.small


def run_apart(name: str, options: Options, seconds_left: float = math.inf) -> Result:
    """Run one benchmark in a new process, and print its result. An error or a hang is among the result's failures.

    Args:
        name: The benchmark's.
        options: How to run it.
        seconds_left: Ends it sooner than its own time limit would.
    """
    # A small run is a check on any machine, however slow or busy.
    limit = max(TIME_LIMITS.values()) if options.small else TIME_LIMITS[name]
    limit = max(0, int(min(limit, seconds_left)))
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="bench-", dir=".") as scratch:  # Not /tmp, which may be memory.
        file = Path(scratch, "result.json").absolute()
        arguments = [name, json.dumps(dataclasses.asdict(options)), str(file), str(limit)]
        # cuBLAS reads this when it starts, and needs it for deterministic results.
        variables = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "HF_HUB_OFFLINE": "1"}
        code = run_python(["-m", f"{__package__}.worker", *arguments], limit, variables)
        if file.exists():
            fields = json.loads(file.read_text())
            fields["goals"] = [Goal(**goal) for goal in fields["goals"]]
            result = Result(**fields)
        else:
            ending = f"was ended after {limit} seconds" if code is None else f"died with the exit code {code}"
            result = Result(name, f"The benchmark `{name}`", failures=[f"The benchmark failed, as it {ending}."])
    print(f"\n{result.markdown(options.times_count)}\n\nThat took {time.monotonic() - began:.0f} s.\n", flush=True)
    return result


def run_python(arguments: Sequence[str], seconds: float, variables: Mapping[str, str]) -> int | None:
    """Run Python with this checkout importable, and then end every process that it has left behind.

    Args:
        arguments: Python's command line.
        seconds: When to interrupt it. It then has a few more to end by itself.
        variables: To add to its environment.

    Returns:
        Its exit code, or None if it had to be interrupted.
    """
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, **variables, "PYTHONPATH": path}
    process = subprocess.Popen(
        [sys.executable, *arguments], env=environment, stdin=subprocess.DEVNULL, start_new_session=True
    )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
