"""Where curves and media go. The ledger is the record; a tracker only shows it."""

import contextlib
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from resumable.errors import DamagedBundle, ResumableError
from resumable.history.trackers import wandb_log
from resumable.history.trackers.base import Opening, Tracker
from resumable.storage.bundle import standalone
from resumable.storage.files import is_remote, list_names
from resumable.storage.plain_values import plain_value
from resumable.storage.secrets import Redactor

# A service that died may have been signalled with the whole job, whose save then comes before W&B's new start.
_RECONNECT_SECONDS = 120.0
_SERVICE_EXIT_SECONDS = 10.0


class WandB(Tracker):
    """Weights & Biases, as one W&B run across resumes, with one row for each step.

    W&B takes no row twice and none out of order. So a row is sent only once a later step has begun, and at each start
    whatever W&B lacks is made up from the ledger.

    Args:
        options: The arguments of `wandb.init`, such as `project` and `mode`.
    """

    def __init__(self, **options: Any) -> None:
        try:
            import wandb
            from wandb.sdk.mailbox import HandleAbandonedError, MailboxClosedError
        except ImportError as error:
            raise ResumableError(
                'wandb is not installed. Install resumable with its "wandb" extra.', kind="missing_package"
            ) from error
        self._wandb: Any = wandb
        self._service_errors = (ConnectionError, HandleAbandonedError, MailboxClosedError)
        self._options = options
        if options.get("config") is not None:
            self._options["config"] = Redactor(None).value(plain_value(options["config"]))

    def open(self, opening: Opening) -> None:
        self._opening = opening
        self._unsent = self._kept_rows()  # By step and tag: a number, or a medium as a dict of plain values.
        self._lost_at: float | None = None
        self._connect()

    def scalars(self, step: int, values: Mapping[str, Any]) -> None:
        self._unsent.setdefault(step, {}).update(values)
        if self._lost_at is not None and time.monotonic() - self._lost_at > _RECONNECT_SECONDS:
            self._connect()
        if self._lost_at is None:
            with self._noticing_loss():
                self._send(before=step)

    def text(self, step: int, tag: str, text: str) -> None:
        self.scalars(step, {tag: {"text": text}})

    def image(self, step: int, tag: str, pixels: Any) -> None:
        self.scalars(step, {tag: {"pixels": (pixels * 255).round().byte().permute(1, 2, 0).contiguous()}})

    def audio(self, step: int, tag: str, sound: Any, rate: int) -> None:
        self.scalars(step, {tag: {"sound": sound, "rate": rate}})

    def close(self, status: str) -> None:
        if self._lost_at is None:
            with self._noticing_loss():
                self._finish(status)
        if self._lost_at is not None:
            self._connect()
            self._finish(status)

    def _connect(self) -> None:
        """Start or resume the W&B run, and queue the steps that it lacks."""
        opening = self._opening
        own = {"name": opening.folder.name, "dir": None if is_remote(opening.folder) else opening.folder}
        with _secrets_hidden_in_argv():
            self._run = self._wandb.init(
                **own | self._options, id=opening.identity, resume="allow", reinit="create_new"
            )
        self._lost_at = None
        self._run.config.update(dict(opening.settings), allow_val_change=True)
        self._next_step = self._first_lacking()
        for step, values in opening.recorded_since(self._next_step).items():
            self._unsent[step] = {**values, **self._unsent.get(step, {})}

    def _first_lacking(self) -> int:
        opening = self._opening
        if not self._run.offline:
            return self._run.step if self._run.resumed else opening.step
        logs = Path(self._run.settings.wandb_dir).glob(f"offline-run-*/run-{opening.identity}.wandb")
        earlier = [log for log in logs if log != Path(self._run.settings.sync_file)]
        if not earlier:  # As after `wandb sync --clean`. Only the ledger can say how far they went.
            return max(opening.step, opening.shown_step)
        return max(wandb_log.last_step(log) or 0 for log in earlier) + 1

    def _send(self, before: float) -> None:
        for step in sorted(step for step in self._unsent if step < before):
            row = self._unsent[step]
            if step >= self._next_step:
                self._run.log({tag: self._converted(value) for tag, value in row.items()}, step=step, commit=True)
                self._next_step = step + 1
            elif step == self._next_step - 1:  # As when a finished run is launched again with another test set.
                self._summarize(row)
            del self._unsent[step]

    def _summarize(self, row: Mapping[str, Any]) -> None:
        self._run.summary.update({tag: value for tag, value in row.items() if not isinstance(value, dict)})

    def _converted(self, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if "text" in value:
            return self._wandb.Table(columns=["text"], data=[[value["text"]]])
        if "pixels" in value:
            return self._wandb.Image(value["pixels"].numpy())
        return self._wandb.Audio(value["sound"].numpy(), sample_rate=value["rate"])

    def _finish(self, status: str) -> None:
        last = max(self._unsent, default=0)
        # The next start may owe the last step a validation, which W&B would refuse once it has that step's row.
        is_unfinished = status in ("preempted", "failed")
        self._send(before=last if is_unfinished else last + 1)
        self._summarize(self._unsent.get(last, {}))
        if status == "preempted":
            self._run.mark_preempting()
        self._run.finish(exit_code=int(status not in ("completed", "early_stopped", "pruned")))
        self._keep_media(last)

    @property
    def _kept(self) -> Path:
        return self._opening.folder / "wandb" / f"unsent-{self._opening.identity}"

    def _keep_media(self, step: int) -> None:
        """The ledger has the numbers of a row that is left to the next start, but not its media."""
        row = self._unsent.get(step, {})
        if any(isinstance(value, dict) for value in row.values()):
            standalone.save(self._kept, {"step": step, "row": row})

    def _kept_rows(self) -> dict[int, dict[str, Any]]:
        with contextlib.suppress(DamagedBundle, FileNotFoundError):  # A kill while it was written costs only media.
            kept = standalone.load(self._kept) if list_names(self._kept) else None
            if kept and kept["step"] <= self._opening.step:  # A later step will be replayed.
                return {kept["step"]: kept["row"]}
        return {}

    @contextlib.contextmanager
    def _noticing_loss(self) -> Iterator[None]:
        """wandb's service is a Go program that ends at SIGTERM, even if it was started with that signal blocked."""
        try:
            yield
        except self._service_errors:
            self._lost_at = time.monotonic()
            # It writes its last rows as it ends, and wandb has no public way to wait for that.
            with contextlib.suppress(Exception):
                self._wandb.setup()._connection._proc._process.wait(_SERVICE_EXIT_SECONDS)
            # Both fail, but make wandb forget the run and the service, so that `init` starts new ones.
            for forget in self._run.finish, self._wandb.teardown:
                with contextlib.suppress(Exception, SystemExit):
                    forget()


@contextlib.contextmanager
def _secrets_hidden_in_argv() -> Iterator[None]:
    """wandb records sys.argv, and has no setting that replaces it."""
    typed = sys.argv
    sys.argv = Redactor(None).value(typed)
    try:
        yield
    finally:
        sys.argv = typed
