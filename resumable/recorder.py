"""Rank 0 tells the ledger, the curves and the terminal what happens. On other ranks this does nothing."""

import contextlib
import json
import resource
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import torch

from resumable.catalogue import Entry
from resumable.cluster.rendezvous import launcher
from resumable.cluster.world import World
from resumable.curves import Curves
from resumable.display import Display
from resumable.journal import Journal
from resumable.ledger import Record, add_note, open_segment, storable
from resumable.progress import Progress
from resumable.replay import recorded_fingerprints, step_fingerprint
from resumable.start import Start
from resumable.storage import persist, publish, seal

# The ledger restates all counters this often, so that a reader finds them near its end.
_RESTATE_EVERY = 500
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Recorder:
    def __init__(
        self, folder: Path, world: World, start: Start, total_steps: int | None, log_every: int, verbose: bool
    ) -> None:
        self._folder, self._world, self._start = folder, world, start
        self._total_steps, self._log_every = total_steps, log_every
        self._display = Display(verbose)
        self._ledger: Journal | None = None
        self._recorded: dict[int, str] = {}

    @property
    def is_open(self) -> bool:
        return self._ledger is not None

    def open(self) -> None:
        if self._world.rank:
            return
        folder, start, progress = self._folder, self._start, self._start.progress
        parent = start.past["start"] if start.resumed else 0
        cause = f"{'gone back to' if start.goes_back else 'resumed from'} {Entry(parent, progress.step).name}"
        opening = {"cause": cause if parent else "from the beginning", "parent": parent, "progress": vars(progress)}
        opening |= {"total_steps": self._total_steps, "notes": start.notes, "launcher": launcher(), **start.description}
        if not start.has_changes:
            self._recorded = persist(lambda: recorded_fingerprints(folder, parent, progress.step, start.description))
        persist(lambda: publish(folder / "run.json", json.dumps(start.description, indent=2).encode() + b"\n"))
        self._curves = persist(lambda: Curves(folder, start.number, progress.step))
        self._ledger = persist(lambda: open_segment(folder, start.number, opening))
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
        fingerprint = step_fingerprint(values)
        restated = {"progress": vars(progress)} if judged or progress.step % _RESTATE_EVERY == 0 else {}
        self._ledger.append(seal({**record, "values": storable(values), "fingerprint": fingerprint, **restated}))
        if self._recorded.pop(progress.step, fingerprint) != fingerprint:
            self._report_drift(progress.step)
        if progress.step % self._log_every == 0:
            self._curves.add(progress.step, values | self._measurements(record, busy, waited))
        elif scores:
            self._curves.add(progress.step, scores)
        self._display.step(progress, record, scores)

    def _report_drift(self, step: int) -> None:
        self._recorded.clear()
        text = (
            f"NOT EXACT: step {step:,} differs from when it was first run. The code or the data has changed, or the "
            "script keeps state that no bundle holds. `resumable check` finds out which."
        )
        self.say(text, important=True)
        with contextlib.suppress(OSError):
            add_note(self._folder, self._start.number, text)

    def scores(self, scores: Mapping[str, float], progress: Progress, closing: bool) -> None:
        if self._ledger:
            record = {"kind": "closing" if closing else "scores", "step": progress.step, "values": storable(scores)}
            self._ledger.append(seal({**record, "progress": vars(progress)}))
            self._curves.add(progress.step, scores)
            self._display.scores(progress, scores)

    def sync(self) -> None:
        if self._ledger:
            self._ledger.sync()
            self._curves.journal.sync()

    def saved(self, entry: Entry) -> None:
        if self._ledger and not entry.weights_only:
            self._ledger.append(seal({"kind": "saved", "start": entry.start, "step": entry.step, "time": time.time()}))

    def close(self, status: str, cause: str, progress: Progress, scores: Mapping[str, float]) -> None:
        if self._ledger:
            with contextlib.closing(self._ledger), contextlib.closing(self._curves.journal):
                record = {"kind": "stop", "status": status, "cause": cause, "time": time.time()}
                self._ledger.append(seal({**record, "progress": vars(progress), "scores": storable(scores)}))
                self._display.end(status, cause, progress)
                # Only a finished run has no later start to make up for what is missing.
                persist(self.sync, time.sleep if status in ("completed", "early_stopped") else lambda pause: True)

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
