"""What the benchmarks share. Contenders take turns, as a machine's speed drifts."""

import importlib
import json
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

Figures = dict[str, float]

SLOW_PEER = 10.0  # Seconds. One that takes longer is so far behind that one turn shows it.


def timed(work: Callable[..., Any], *arguments: Any) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def in_turns(contenders: Mapping[str, Callable[[], Any]], rounds: int, slow: float = math.inf) -> dict[str, list[Any]]:
    """Each round begins with another contender, so that none always follows the same one.

    One whose turn has taken more than `slow` seconds gets no further turn.
    """
    names = list(contenders)
    results: dict[str, list[Any]] = {name: [] for name in names}
    finished = set()
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            if name in finished:
                continue
            began = time.perf_counter()
            results[name].append(contenders[name]())
            if time.perf_counter() - began > slow:
                finished.add(name)
    return results


def medians(contenders: Mapping[str, Callable[[], float]], rounds: int, slow: float = math.inf) -> Figures:
    return {name: statistics.median(each) for name, each in in_turns(contenders, rounds, slow).items()}


def beyond(results: dict[str, list[float]], floor: str) -> Figures:
    """The median of each contender's excess over `floor` in the same round."""
    excess = {name: [a - b for a, b in zip(each, results[floor], strict=True)] for name, each in results.items()}
    return {name: statistics.median(each) for name, each in excess.items() if name != floor}


def show(title: str, figures: Figures, unit: str = "ms") -> None:
    """Times are given in seconds. The first figure is ours, and the others also show as multiples of it."""
    scale, ours = {"µs": 1e6, "ms": 1e3}.get(unit, 1), next(iter(figures.values()))
    print(f"\n{title}")
    for number, (name, figure) in enumerate(figures.items()):
        ratio = f"{figure / ours:10,.2f}x" if number and ours > 0 else ""
        print(f"  {name:<44}{figure * scale:12,.2f} {unit:<3}{ratio}", flush=True)


def peak_mb() -> float:
    """This process's peak memory since the last call."""
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    Path("/proc/self/clear_refs").write_text("5")
    return peak * 1024 / 1e6


def apart(function: Callable[..., Any], *arguments: Any, ranks: int = 1, env: Mapping[str, str] | None = None) -> Any:
    """Call a function in new processes. Returns each rank's result."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    call = json.dumps([function.__module__, function.__name__, arguments], default=str)
    job = subprocess.run(
        [sys.executable, *(torchrun if ranks > 1 else []), "-m", __name__, call],
        env=env,
        capture_output=True,
        text=True,
    )
    if job.returncode:
        sys.exit(job.stderr)
    return [json.loads(line.partition(_RESULT)[2]) for line in job.stdout.splitlines() if _RESULT in line]


_RESULT = "Result: "

if __name__ == "__main__":
    module, name, given = json.loads(sys.argv[1])
    sys.stdout.write(_RESULT + json.dumps(getattr(importlib.import_module(module), name)(*given)) + "\n")
