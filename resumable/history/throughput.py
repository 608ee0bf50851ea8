"""Measures speed and memory for the trackers' curves. These differ from run to run, so the ledger leaves them out."""

import math
import resource
import sys
import time
from collections.abc import Sequence

import numpy as np

from resumable.distributed.metric_reduction import FIGURES
from resumable.distributed.process_group import World

# A reading costs as much as a tiny step, so quick steps are averaged over this many seconds.
_INTERVAL = 0.25
_RANKS_SHOWN = 16
# The bytes in a unit of ru_maxrss.
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024

# For each rank, its FIGURES of one step.
_ByRank = list[list[float]]


class Throughput:
    """Collects the timings of steps, and averages them into points for the curves.

    Args:
        world: The ranks. It is asked for the GPU's peak memory.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._next_reading = 0.0
        self._steps: list[tuple[int, float, float, float, _ByRank]] = []

    def add(self, samples: int, weight: float, busy: float, waited: float, by_rank: _ByRank) -> None:
        """Count a finished step.

        Args:
            samples: How many samples it had, on all ranks.
            weight: The weight behind its loss, such as a number of tokens.
            busy: The seconds that it took.
            waited: Those of them that it waited for data.
            by_rank: Each rank's `FIGURES`.
        """
        self._steps.append((samples, weight, busy, waited, by_rank))

    @property
    def is_due(self) -> bool:
        """Whether enough time has passed for another `read`."""
        return time.monotonic() >= self._next_reading

    def read(self) -> dict[str, float]:
        """Return the means over the steps since the last reading, by tag. There must have been at least one."""
        samples, weights, busy, waited, by_rank = zip(*self._steps, strict=True)
        self._steps = []
        self._next_reading = time.monotonic() + _INTERVAL

        step_seconds = _mean(busy)
        data_seconds = _mean(waited)
        measured = {
            "speed/samples_per_second": _mean(samples) / step_seconds,
            "speed/weight_per_second": _mean(weights) / step_seconds,
            "time/data_seconds": data_seconds,
            "time/compute_seconds": max(0.0, step_seconds - data_seconds),
            "memory/host_peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT / 1e9,
            "memory/gpu_peak_gb": self._world.peak_gb(),
        }
        measured |= _rank_means(by_rank)
        return {tag: value for tag, value in measured.items() if not math.isnan(value)}


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def _rank_means(steps: Sequence[_ByRank]) -> dict[str, float]:
    """Each figure for the first few ranks, and for each timing which of all ranks is the slowest."""
    by_figure = np.mean(steps, axis=0).T.tolist()
    means = {}
    for name, by_rank in zip(FIGURES, by_figure, strict=False):
        for rank, value in enumerate(by_rank[:_RANKS_SHOWN]):
            means[f"rank_{name}/{rank}"] = value
        if name.endswith("seconds"):
            slowest = max(by_rank)
            means[f"straggler/{name}"] = slowest
            means[f"straggler/{name}_rank"] = by_rank.index(slowest)
    return means
