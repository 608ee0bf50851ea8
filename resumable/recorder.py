"""Rank 0 tells the ledger, the curves and the terminal what happens. On other ranks this does nothing."""

import json
import resource
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import torch

from resumable.catalogue import Entry
from resumable.cluster.world import World
from resumable.curves import Curves
from resumable.display import Display
from resumable.ledger import LedgerWriter, Record, storable
from resumable.progress import Progress
from resumable.start import Start
from resumable.storage import publish

# The ledger restates all counters this often, so that a reader finds them near its end.
_RESTATE_EVERY = 500
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Recorder:
    def __init__(self, world: World, total_steps: int | None, log_every: int, verbose: bool) -> None:
        self._world, self._total_steps, self._log_every = world, total_steps, log_every
        self._display = Display(verbose)
        self._ledger: LedgerWriter | None = None

    def open(self, folder: Path, start: Start) -> None:
        if self._world.rank:
            return
        progress = start.progress
        origin = Entry(start.past["start"], progress.step).name if start.resumed else None
        cause = f"{'gone back to' if start.goes_back else 'resumed from'} {origin}" if origin else "from the beginning"
        opening = {"cause": cause, "parent": start.past["start"] if origin else 0, "progress": vars(progress)}
        opening |= {"total_steps": self._total_steps, "notes": start.notes, **start.description}
        publish(folder / "run.json", json.dumps(start.description, indent=2).encode() + b"\n")
        self._curves = Curves(folder, start.number, progress.step)
        self._ledger = LedgerWriter(folder, start.number, **opening)
        self._display.begin(folder, start.description, progress, self._total_steps, start.notes)

    def say(self, text: str, important: bool = False) -> None:
        if self._world.rank == 0:
            self._display.say(text, important)

    def step(
        self, record: Record, progress: Progress, scores: Mapping[str, float], judged: bool, busy: float, waited: float
    ) -> None:
        if not self._ledger:
            return
        values = record["values"]
        restated = {"progress": vars(progress)} if judged or progress.step % _RESTATE_EVERY == 0 else {}
        self._ledger.append({**record, "values": storable(values), **restated})
        if progress.step % self._log_every == 0:
            self._curves.add(progress.step, values | self._measurements(record, busy, waited))
        elif scores:
            self._curves.add(progress.step, scores)
        self._display.step(progress, record, scores)

    def closing(self, scores: Mapping[str, float], progress: Progress) -> None:
        if self._ledger:
            record = {"kind": "closing", "step": progress.step, "values": storable(scores), "progress": vars(progress)}
            self._ledger.append(record)
            self._curves.add(progress.step, scores)
            self._display.scores(progress, scores)

    def sync(self) -> None:
        if self._ledger:
            self._ledger.sync()
            self._curves.sync()

    def saved(self, entry: Entry) -> None:
        if self._ledger and not entry.weights_only:
            self._ledger.append({"kind": "saved", "start": entry.start, "step": entry.step, "time": time.time()})

    def close(self, status: str, cause: str, progress: Progress, scores: Mapping[str, float]) -> None:
        if self._ledger:
            self._display.end(status, cause, progress)
            record = {"kind": "stop", "status": status, "cause": cause, "time": time.time()}
            self._ledger.append({**record, "progress": vars(progress), "scores": storable(scores)})
            self._ledger.close()
            self._curves.close()

    def _measurements(self, record: Record, busy: float, waited: float) -> dict[str, float]:
        measured = {
            "speed/samples_per_second": record["samples"] / busy,
            "speed/weight_per_second": record["weight"] / busy,
            "time/data_seconds": waited,
            "time/compute_seconds": max(0.0, busy - waited),
            "memory/host_peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT / 1e9,
        }
        if self._world.device.type in ("cuda", "xpu"):
            measured["memory/gpu_peak_gb"] = torch.accelerator.max_memory_allocated(self._world.device) / 1e9
        return measured
