"""What a run shows on standard error: a progress bar on a terminal, and plain lines in a log file."""

import contextlib
import math
import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from resumable.history.progress import Progress
from resumable.storage.secrets import Redactor
from resumable.terminal_text import printable

if TYPE_CHECKING:
    import rich.progress

_BAR_SECONDS = 0.1
_LINE_SECONDS = 10.0
_SAMPLES_SHOWN = 8


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class Display:
    def __init__(self, verbose: bool, redactor: Redactor) -> None:
        self._verbose = verbose
        self._redactor = redactor
        self._bar: rich.progress.Progress | None = None
        self._total: int | None = None
        self._shown, self._has_idled = -math.inf, False
        self._first: tuple[int, float] | None = None

    def begin(
        self, folder: Path, description: Mapping[str, Any], progress: Progress, total: int | None, notes: list[str]
    ) -> None:
        self._total, where = total, description["environment"]
        parameters = sum(counts["parameters"] for counts in description["models"].values())
        what = f"Resuming {folder} after step {progress.step:,}" if progress.step else f"Starting {folder}"
        self.say(f"{what}: {parameters:,} parameters, {where['ranks']} x {where['device']}.")
        for note in notes:
            self.say(note, important=True)
        if self._verbose and sys.stderr.isatty():
            self._start_bar(progress)

    def say(self, text: str, important: bool = False) -> None:
        """Show one line.

        Args:
            text: It may hold the user's names, paths and errors. Their control characters are spelled out.
            important: Whether to show it even with verbose=False.
        """
        text = printable(self._redactor.text(text))
        # A log on a full disk, or a terminal that has hung up, must not cost a save.
        with contextlib.suppress(OSError):
            if self._bar:
                self._bar.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)
            elif self._verbose or important:
                print(text, file=sys.stderr, flush=True)

    def step(self, progress: Progress, record: Mapping[str, Any], scores: Mapping[str, float]) -> None:
        if skip := record.get("skipped"):
            samples = ", ".join(map(str, skip["samples"][:_SAMPLES_SHOWN]))
            more = ", ..." * (len(skip["samples"]) > _SAMPLES_SHOWN)
            self.say(f"step {progress.step:,} skipped: {skip['cause']} (samples {samples}{more})")
        if "idle" in record and "train/loss" in record["values"] and not self._has_idled:
            self._has_idled = True
            self.say(f"step {progress.step:,} changed nothing, as all its batches have weight 0", important=True)
        now = time.monotonic()
        # The pace is measured from the end of this start's first step, which pays for warming up.
        self._first = self._first or (progress.step, now)
        if now - self._shown >= (_BAR_SECONDS if self._bar else _LINE_SECONDS) or progress.step == self._total:
            self._shown = now
            self._show(progress, record, now)
        if scores:
            self.scores(progress, scores)

    def scores(self, progress: Progress, scores: Mapping[str, float]) -> None:
        shown = [f"{name} {value:.5g}" for name, value in scores.items() if value or not name.endswith("/nonfinite")]
        self.say("  ".join([f"step {progress.step:,}", *shown]) + "  (best)" * (progress.best_step == progress.step))

    def end(self, status: str, cause: str, progress: Progress) -> None:
        if self._bar:
            with contextlib.suppress(OSError):
                self._bar.stop()
            self._bar = None
        best = f" Best score {progress.best_score:.5g}, at step {progress.best_step:,}." if progress.best_step else ""
        reason = "" if status == "failed" else f": {cause}"  # A failure is about to be raised.
        self.say(f"{status.replace('_', ' ').capitalize()} at step {progress.step:,}{reason}.{best}")

    def _show(self, progress: Progress, record: Mapping[str, Any], now: float) -> None:
        assert self._first
        fields = [f"epoch {progress.epoch + ('ends_epoch' not in record)}"]
        fields += [
            f"{name} {record['values'][tag]:.4g}"
            for name in ("loss", "lr")
            if (tag := f"train/{name}") in record["values"]
        ]
        if steps := progress.step - self._first[0]:
            pace = (now - self._first[1]) / steps
            fields.append(f"{1 / pace:.1f} steps/s" if pace < 1 else f"{pace:.1f} s/step")
            if self._total:
                fields.append(f"ETA {duration(pace * (self._total - progress.step))}")
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=progress.step, description="  ".join(fields))
            with contextlib.suppress(OSError):
                self._bar.refresh()
        else:
            self.say("  ".join([f"step {progress.step:,}" + (f"/{self._total:,}" if self._total else ""), *fields]))

    def _start_bar(self, progress: Progress) -> None:
        from rich import progress as bars
        from rich.console import Console
        from rich.table import Column

        text = bars.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
        columns = (bars.BarColumn(bar_width=None), bars.MofNCompleteColumn(table_column=Column(no_wrap=True)), text)
        # No refreshing thread: a loader worker forked while it held a lock would hang.
        self._bar = bars.Progress(
            *columns, console=Console(stderr=True), auto_refresh=False, redirect_stdout=sys.stdout.isatty()
        )
        self._bar.add_task("", total=self._total, completed=progress.step)
        self._bar.start()
        self._bar.console.show_cursor()  # A killed run could not bring it back.
