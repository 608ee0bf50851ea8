"""Rank 0 tells the ledger, the curves and the terminal what happens. On other ranks this does nothing."""

import contextlib
import functools
import json
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from resumable.distributed.process_group import World
from resumable.distributed.rendezvous import launcher
from resumable.distributed.seeding import preserved
from resumable.history.backlog import values_since
from resumable.history.ledger import Ledger, Record, add_note, encode, first_line, open_segment, storable
from resumable.history.progress import Progress
from resumable.history.replay_check import recorded_fingerprints, step_fingerprint
from resumable.history.throughput import Throughput
from resumable.history.trackers.base import Opening, Tracker
from resumable.history.trackers.console import Display
from resumable.history.trackers.tensorboard import TensorBoard
from resumable.lifecycle.stop_requests import Watch
from resumable.storage.append_only_file import AppendOnlyFile
from resumable.storage.bundle.index import CheckpointId
from resumable.storage.bundle.manifest import LARGEST_JSON
from resumable.storage.checked_json import seal
from resumable.storage.files import list_names, read_bytes, write_atomically
from resumable.storage.retry import with_retries
from resumable.training.start import Start

# The ledger restates all counters this often, so that a reader finds them near its end.
_RESTATE_EVERY = 500


# A step's seconds, those that it waited for data, and each rank's FIGURES.
Timing = tuple[float, float, list[list[float]]]


class Recorder:
    def __init__(
        self,
        watch: Watch,
        world: World,
        start: Start,
        total_steps: int | None,
        log_every: int,
        trackers: Sequence[Tracker],
        display: Display,
    ) -> None:
        self._watch, self._folder = watch, watch.claim.run
        self._world, self._start = world, start
        self._total_steps, self._log_every = total_steps, log_every
        self._display, self._curves, self._trackers = display, TensorBoard(watch.claim), list(trackers)
        self._ledger: AppendOnlyFile | None = None
        self._recorded: dict[int, str] = {}
        self._gauges = Throughput(world)
        self._notes: list[str] = []
        self._noting: threading.Thread | None = None

    @property
    def is_open(self) -> bool:
        return self._ledger is not None

    def open(self) -> None:
        if self._world.rank:
            return
        folder, start, progress = self._folder, self._start, self._start.progress
        parent = start.past["start"] if start.resumed else 0
        cause = f"{'gone back to' if start.goes_back else 'resumed from'} {CheckpointId(parent, progress.step).name}"
        opening = {"cause": cause if parent else "from the beginning", "parent": parent, "progress": vars(progress)}
        opening |= {"total_steps": self._total_steps, "notes": start.notes, "launcher": launcher(), **start.description}
        opening |= {"layout": start.plan.layout, "code": start.code}
        line = first_line(opening)
        assert self._watch.lease
        with_retries(self._watch.lease.begin_writing)
        if not start.has_changes:
            self._recorded = with_retries(
                lambda: recorded_fingerprints(folder, parent, progress.step, start.description)
            )
        with_retries(lambda: _write_summary(folder / "run.json", start.description))
        shown = 0 if start.goes_back else max(progress.step, with_retries(lambda: Ledger(folder).progress().step))
        identity, settings = start.description["identity"], start.description["settings"]
        recorded = functools.partial(values_since, folder, self._log_every)
        facts = Opening(folder, identity, start.number, progress.step, shown, settings, recorded)
        with_retries(lambda: self._curves.open(facts))
        self._ledger = with_retries(lambda: open_segment(self._watch.claim, start.number, line))
        self._display.begin(folder, start.description, progress, self._total_steps, start.notes)
        self._tell_others("open", facts)

    def show(self, kind: str, step: int, *arguments: Any) -> None:
        """Call the trackers' method of that name."""
        if self._ledger:
            getattr(self._curves, kind)(step, *arguments)
            self._tell_others(kind, step, *arguments)

    def _tell_others(self, method: str, *arguments: Any) -> None:
        for tracker in list(self._trackers):
            try:
                with preserved(self._world.device):
                    getattr(tracker, method)(*arguments)
            except Exception as error:
                self._trackers.remove(tracker)
                self.say(f"{type(tracker).__name__} has failed. The run goes on without it: {error!r}", important=True)

    def say(self, text: str, important: bool = False) -> None:
        if self._world.rank == 0:
            self._display.say(text, important)

    def step(
        self, record: Record, progress: Progress, scores: Mapping[str, float], judged: bool, timing: Timing
    ) -> None:
        if not self._ledger:
            return
        self._gauges.add(record["samples"], record["weight"], *timing)
        values = record["values"]
        record["fingerprint"] = fingerprint = step_fingerprint(values)
        if judged or progress.step % _RESTATE_EVERY == 0:
            record["progress"] = vars(progress)
        self._ledger.append(encode(record))
        if self._recorded.pop(progress.step, fingerprint) != fingerprint:
            self._report_drift(progress.step)
        is_logged = progress.step % self._log_every == 0
        if is_logged and self._gauges.is_due:
            self.show("scalars", progress.step, values | self._gauges.read())
            self.flush()
        elif is_logged or scores:
            self.show("scalars", progress.step, values if is_logged else dict(scores))
        self._display.step(progress, record, scores)

    def _report_drift(self, step: int) -> None:
        self._recorded.clear()
        text = (
            f"NOT EXACT: step {step:,} differs from when it was first run. The code or the data has changed, or the "
            "script keeps state that no bundle holds. `resumable check` finds out which."
        )
        self.note(text)

    def note(self, text: str) -> None:
        """Say something that `resumable status` should show too. It is written in the background."""
        if not self._ledger:
            return
        self.say(text, important=True)
        self._notes.append(text)
        earlier, notes = self._noting, " ".join(self._notes)

        def write() -> None:
            if earlier:
                earlier.join()
            with contextlib.suppress(Exception):  # The next save reports a fault that lasts.
                self._watch.claim.require_intact()
                add_note(self._folder, self._start.number, notes)

        self._noting = threading.Thread(target=write, name="resumable-note", daemon=True)
        self._noting.start()

    def scores(self, scores: Mapping[str, float], progress: Progress, closing: bool) -> None:
        if self._ledger:
            record = {"kind": "closing" if closing else "scores", "step": progress.step, "values": storable(scores)}
            self._ledger.append(encode({**record, "progress": vars(progress)}))
            self.show("scalars", progress.step, dict(scores))
            self.flush()
            self._display.scores(progress, scores)

    def flush(self) -> None:
        if self._ledger:
            self._curves.flush()

    def sync(self) -> None:
        """What has been flushed. A save's thread calls it."""
        if self._ledger:
            self._ledger.sync()
            self._curves.journal.sync()

    def saved(self, entry: CheckpointId) -> None:
        if self._ledger:
            record = {"kind": "saved", "start": entry.start, "step": entry.step, "time": time.time()}
            self._ledger.append(seal(record | ({"weights_only": True} if entry.weights_only else {})))

    def close(self, status: str, cause: str, progress: Progress, scores: Mapping[str, float]) -> None:
        if self._ledger:
            with contextlib.closing(self._ledger), contextlib.closing(self._curves.journal):
                record = {"kind": "stop", "status": status, "cause": cause, "time": time.time()}
                self._ledger.append(seal({**record, "progress": vars(progress), "scores": storable(scores)}))
                self.flush()
                self._display.end(status, cause, progress)
                if self._noting:
                    self._noting.join()
                # Only a finished run has no later start to make up for what is missing.
                with_retries(self.sync, time.sleep if status in ("completed", "early_stopped") else lambda pause: True)
            self._tell_others("close", status)


def _write_summary(path: Path, description: Mapping[str, Any]) -> None:
    """For people to read. Other programs write a run.json too, and theirs stays."""
    if path.name in list_names(path.parent):
        try:
            is_ours = json.loads(read_bytes(path, LARGEST_JSON)).keys() >= {"settings", "environment", "identity"}
        except (AttributeError, ValueError, RecursionError):
            is_ours = False
        if not is_ours:
            return
    write_atomically(path, json.dumps(description, indent=2).encode() + b"\n")
