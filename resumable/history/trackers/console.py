"""What a run shows on standard error: a progress bar on a terminal, and plain lines in a log file.

Each line is a record of the logger "resumable", so a handler that the user adds to it gets them too.
"""

import contextlib
import logging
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


class _ToConsole(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        """Hand `record` back to the console that logged it, which knows whether a bar is in the way."""
        if console := getattr(record, "console", None):
            console.write(record)


_logger = logging.getLogger("resumable")
_logger.addHandler(_ToConsole())
_logger.propagate = False  # After logging.basicConfig(), each line would appear twice.
if _logger.level == logging.NOTSET:
    _logger.setLevel(logging.INFO)


def duration(seconds: float) -> str:
    """Spell `seconds` as hours, minutes and seconds."""
    return str(timedelta(seconds=round(seconds)))


class Console:
    """One run's messages and progress.

    Args:
        redactor: Hides the run's secrets in every line.
        verbose: Whether to show progress. Warnings are always shown.
        is_silent: Whether to show nothing at all, as on every rank but 0.

    Attributes:
        shows_steps: Whether to show the steps and their scores, beside the start and the end.
    """

    def __init__(self, redactor: Redactor, verbose: bool, is_silent: bool) -> None:
        self.shows_steps = True
        self._redactor = redactor
        self._verbose = verbose
        self._is_silent = is_silent
        self._bar: rich.progress.Progress | None = None
        self._total_steps: int | None = None
        self._last_shown = -math.inf
        self._has_shown_idle_step = False
        # The pace is measured from the end of this start's first step, which pays for warming up.
        self._first_step = 0
        self._first_step_ended = 0.0

    def info(self, text: str) -> None:
        """Show the line `text`, unless the run has verbose=False."""
        self._log(logging.INFO, text)

    def warning(self, text: str) -> None:
        """Show the line `text`, even with verbose=False."""
        self._log(logging.WARNING, text)

    def write(self, record: logging.LogRecord) -> None:
        """Put a log `record` on standard error, above the progress bar if there is one."""
        # A log on a full disk, or a terminal that has hung up, must not cost a save.
        with contextlib.suppress(OSError):
            if self._bar:
                self._bar.console.print(record.getMessage(), markup=False, highlight=False, emoji=False, soft_wrap=True)
            elif self._verbose or record.levelno >= logging.WARNING:
                print(record.getMessage(), file=sys.stderr, flush=True)

    def begin(self, folder: Path, start: Mapping[str, Any], progress: Progress) -> None:
        """Say what is starting, and put up the progress bar.

        Args:
            folder: The run's folder.
            start: The start's record in the ledger.
            progress: Where the run is.
        """
        self._total_steps = start["total_steps"]
        where = start["environment"]
        parameters = sum(counts["parameters"] for counts in start.get("models", {}).values())
        what = f"Resuming {folder} after step {progress.step:,}" if progress.step else f"Starting {folder}"
        self.info(f"{what}: {parameters:,} parameters, {where['ranks']} x {where['device']}.")
        for note in start["notes"]:
            self.warning(note)
        if self._verbose and self.shows_steps and sys.stderr.isatty():
            self._start_bar(progress)

    def step(self, record: Mapping[str, Any], progress: Progress) -> None:
        """Show the step that has just been finished, given its ledger `record` and the `progress` after it."""
        if not self.shows_steps:
            return
        if skip := record.get("skipped"):
            samples = ", ".join(map(str, skip["samples"][:_SAMPLES_SHOWN]))
            more = ", ..." if len(skip["samples"]) > _SAMPLES_SHOWN else ""
            self.info(f"step {progress.step:,} skipped: {skip['cause']} (samples {samples}{more})")
        if "idle" in record and "train/loss" in record["values"] and not self._has_shown_idle_step:
            self._has_shown_idle_step = True
            self.warning(f"step {progress.step:,} changed nothing, as all its batches have weight 0")
        now = time.monotonic()
        if not self._first_step:
            self._first_step = progress.step
            self._first_step_ended = now
        is_due = now - self._last_shown >= (_BAR_SECONDS if self._bar else _LINE_SECONDS)
        if is_due or progress.step == self._total_steps:
            self._last_shown = now
            self._show_progress(record, progress, now)

    def scores(self, scores: Mapping[str, float], progress: Progress) -> None:
        """Show a validation's `scores`, and whether `progress` has them as the best."""
        if not self.shows_steps:
            return
        fields = [f"step {progress.step:,}"]
        fields += [f"{name} {value:.5g}" for name, value in scores.items() if value or not name.endswith("/nonfinite")]
        if progress.best_step == progress.step:
            fields.append("(best)")
        self.info("  ".join(fields))

    def end(self, status: str, cause: str, progress: Progress) -> None:
        """Take down the progress bar, and say with which `status`, `cause` and `progress` the run has ended."""
        if self._bar:
            with contextlib.suppress(OSError):
                self._bar.stop()
            self._bar = None
        best = f" Best score {progress.best_score:.5g}, at step {progress.best_step:,}." if progress.best_step else ""
        reason = "" if status == "failed" else f": {cause}"  # A failure is about to be raised.
        self.info(f"{status.replace('_', ' ').capitalize()} at step {progress.step:,}{reason}.{best}")

    def _log(self, level: int, text: str) -> None:
        if not self._is_silent:
            # The text may hold the user's names, paths and errors.
            _logger.log(level, "%s", printable(self._redactor.text(text)), extra={"console": self})

    def _show_progress(self, record: Mapping[str, Any], progress: Progress, now: float) -> None:
        epoch = progress.epoch if "ends_epoch" in record else progress.epoch + 1
        fields = [f"epoch {epoch}"]
        for name in "loss", "lr":
            if f"train/{name}" in record["values"]:
                fields.append(f"{name} {record['values'][f'train/{name}']:.4g}")
        if steps := progress.step - self._first_step:
            pace = (now - self._first_step_ended) / steps
            fields.append(f"{1 / pace:.1f} steps/s" if pace < 1 else f"{pace:.1f} s/step")
            if self._total_steps:
                fields.append(f"ETA {duration(pace * (self._total_steps - progress.step))}")
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=progress.step, description="  ".join(fields))
            with contextlib.suppress(OSError):
                self._bar.refresh()
        else:
            total = f"/{self._total_steps:,}" if self._total_steps else ""
            self.info("  ".join([f"step {progress.step:,}{total}", *fields]))

    def _start_bar(self, progress: Progress) -> None:
        import rich.console
        from rich import progress as bars
        from rich.table import Column

        self._bar = bars.Progress(
            bars.BarColumn(bar_width=None),
            bars.MofNCompleteColumn(table_column=Column(no_wrap=True)),
            bars.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
            console=rich.console.Console(stderr=True),
            auto_refresh=False,  # With a refreshing thread, a loader worker forked while it held a lock would hang.
            redirect_stdout=sys.stdout.isatty(),
        )
        self._bar.add_task("", total=self._total_steps, completed=progress.step)
        self._bar.start()
        self._bar.console.show_cursor()  # A killed run could not bring it back.
