"""Speed and memory, for the curves. They are no part of the history."""

import math
import resource
import sys
import time

import numpy as np

from resumable.distributed.metric_reduction import FIGURES
from resumable.distributed.process_group import World

# Reading the gauges costs as much as a tiny step, so quick steps are averaged over this many seconds.
_INTERVAL = 0.25
_RANKS_SHOWN = 16
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Throughput:
    def __init__(self, world: World) -> None:
        self._world, self._due = world, 0.0
        self._steps: list[tuple[int, float, float, float, list[list[float]]]] = []

    def add(self, samples: int, weight: float, busy: float, waited: float, by_rank: list[list[float]]) -> None:
        """A step's seconds, those of them that it `waited` for data, and each rank's FIGURES."""
        self._steps.append((samples, weight, busy, waited, by_rank))

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def read(self) -> dict[str, float]:
        """Means over the steps since the last reading."""
        steps, self._steps, self._due = self._steps, [], time.monotonic() + _INTERVAL
        *columns, by_rank = zip(*steps, strict=True)
        samples, weight, busy, waited = (sum(column) / len(steps) for column in columns)
        measured = {
            "speed/samples_per_second": samples / busy,
            "speed/weight_per_second": weight / busy,
            "time/data_seconds": waited,
            "time/compute_seconds": max(0.0, busy - waited),
            "memory/host_peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT / 1e9,
            "memory/gpu_peak_gb": self._world.peak_gb(),
        }
        for name, column in zip(FIGURES, np.mean(by_rank, 0).T.tolist(), strict=False):
            measured |= {f"rank_{name}/{rank}": value for rank, value in enumerate(column[:_RANKS_SHOWN])}
            if name.endswith("seconds"):
                measured |= {f"straggler/{name}": max(column), f"straggler/{name}_rank": column.index(max(column))}
        return {name: value for name, value in measured.items() if not math.isnan(value)}
