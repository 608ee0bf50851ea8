"""The tracker for Weights & Biases: which row is sent when, so that W&B gets each step once."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from resumable.history.trackers import wandb_log
from resumable.history.trackers.base import Opening, Tracker
from resumable.history.trackers.wandb_media import Row, is_medium, load_unsent, save_unsent, to_wandb
from resumable.history.trackers.wandb_service import WandBService
from resumable.storage.files import is_remote
from resumable.storage.plain_values import plain_value
from resumable.storage.secrets import Redactor

# A service that died may have been signalled with the whole job, whose save then comes before W&B's new start.
_RECONNECT_SECONDS = 120.0


class WandB(Tracker):
    """Sends a run to Weights & Biases, as one W&B run across resumes, with one row for each step.

    It replaces your own calls of `wandb.init` and `wandb.log`: pass `trackers=[rs.WandB(project="speech")]` to
    `rs.Run`. Going back to an earlier checkpoint begins a new W&B run.

    W&B takes no row twice and none out of order. So a row is sent only once a later step has begun, and at each start
    whatever W&B lacks is made up from the ledger.

    Args:
        **options: The arguments of `wandb.init`, such as `project`, `tags` and `mode`. `name` and `dir` default to
            the run's folder. Leave out `id`, `resume` and `reinit`, which the tracker sets. Credentials in `config`
            are hidden.

    Raises:
        ResumableError: If wandb is not installed. It comes with the "wandb" extra.
    """

    def __init__(self, **options: Any) -> None:
        self._service = WandBService()
        self._options = options
        if options.get("config") is not None:
            self._options["config"] = Redactor(None).value(plain_value(options["config"]))

    def open(self, opening: Opening) -> None:
        """Start or resume the W&B run. See `Tracker.open`."""
        self._opening = opening
        self._unsent = load_unsent(opening)
        self._service_died_at: float | None = None
        self._connect()

    def scalars(self, step: int, values: Mapping[str, Any]) -> None:
        """Add values to a step's row, and send the rows of earlier steps. See `Tracker.scalars`."""
        self._unsent.setdefault(step, {}).update(values)
        died_at = self._service_died_at
        if died_at is not None and time.monotonic() - died_at > _RECONNECT_SECONDS:
            self._connect()
        if self._service_died_at is None:
            with self._noticing_service_death():
                self._send(before=step)

    def text(self, step: int, tag: str, text: str) -> None:
        """Add a text to a step's row. See `Tracker.text`."""
        self.scalars(step, {tag: {"text": text}})

    def image(self, step: int, tag: str, pixels: Any) -> None:
        """Add an image to a step's row. See `Tracker.image`."""
        as_bytes = (pixels * 255).round().byte()
        channels_last = as_bytes.permute(1, 2, 0).contiguous()
        self.scalars(step, {tag: {"pixels": channels_last}})

    def audio(self, step: int, tag: str, sound: Any, rate: int) -> None:
        """Add a sound to a step's row. See `Tracker.audio`."""
        self.scalars(step, {tag: {"sound": sound, "rate": rate}})

    def close(self, status: str) -> None:
        """Send the remaining rows and finish the W&B run, with a new service if need be. See `Tracker.close`."""
        if self._service_died_at is None:
            with self._noticing_service_death():
                self._finish(status)
        if self._service_died_at is not None:  # Earlier, or just now.
            self._connect()
            self._finish(status)

    def _connect(self) -> None:
        """Start or resume the W&B run, and queue the steps that it lacks."""
        opening = self._opening
        defaults = {"name": opening.folder.name, "dir": None if is_remote(opening.folder) else opening.folder}
        self._run = self._service.start_run(opening.identity, defaults | self._options)
        self._service_died_at = None
        self._run.config.update(dict(opening.settings), allow_val_change=True)
        self._next_step = self._first_lacking_step()
        for step, values in opening.recorded_since(self._next_step).items():
            self._unsent[step] = {**values, **self._unsent.get(step, {})}

    def _first_lacking_step(self) -> int:
        opening = self._opening
        if not self._run.offline:
            return self._run.step if self._run.resumed else opening.step
        settings = self._run.settings
        logs = Path(settings.wandb_dir).glob(f"offline-run-*/run-{opening.identity}.wandb")
        earlier_logs = [log for log in logs if log != Path(settings.sync_file)]
        if not earlier_logs:  # As after `wandb sync --clean`. Only the ledger can say how far they went.
            return max(opening.step, opening.shown_step)
        last_logged = max(wandb_log.last_step(log) or 0 for log in earlier_logs)
        return last_logged + 1

    def _send(self, before: int) -> None:
        for step in sorted(step for step in self._unsent if step < before):
            row = self._unsent[step]
            if step >= self._next_step:
                converted = {tag: to_wandb(value) if is_medium(value) else value for tag, value in row.items()}
                self._run.log(converted, step=step, commit=True)
                self._next_step = step + 1
            elif step == self._next_step - 1:  # As when a finished run is launched again with another test set.
                self._summarize(row)
            del self._unsent[step]

    def _summarize(self, row: Row) -> None:
        self._run.summary.update({tag: value for tag, value in row.items() if not is_medium(value)})

    def _finish(self, status: str) -> None:
        last_step = max(self._unsent, default=0)
        if status in ("preempted", "failed"):
            # The next start may owe the last step a validation, which W&B would refuse once it has that step's row.
            self._send(before=last_step)
        else:
            self._send(before=last_step + 1)
        held_back = self._unsent.get(last_step, {})
        self._summarize(held_back)
        if status == "preempted":
            self._run.mark_preempting()
        has_succeeded = status in ("completed", "early_stopped", "pruned")
        self._run.finish(exit_code=0 if has_succeeded else 1)
        save_unsent(self._opening, last_step, held_back)

    @contextlib.contextmanager
    def _noticing_service_death(self) -> Iterator[None]:
        try:
            yield
        except self._service.death_errors:
            self._service_died_at = time.monotonic()
            self._service.clean_up_after_death(self._run)
