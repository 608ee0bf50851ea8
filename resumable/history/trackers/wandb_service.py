"""The wandb package and its service process: starting a W&B run, and cleaning up after a service that has died."""

import contextlib
import sys
from typing import Any

from resumable.errors import ResumableError
from resumable.storage.secrets import Redactor

_EXIT_SECONDS = 10.0


class WandBService:
    """Imports wandb, which sends everything through a separate process.

    That is a Go program which ends at SIGTERM, even if it was started with that signal blocked. So it may die while
    the run is still saving.

    Attributes:
        death_errors: What wandb's calls raise once the service has died.

    Raises:
        ResumableError: If wandb is not installed.
    """

    def __init__(self) -> None:
        try:
            import wandb
            from wandb.sdk.mailbox import HandleAbandonedError, MailboxClosedError
        except ImportError as error:
            raise ResumableError(
                'rs.WandB needs wandb, which is not installed. Install resumable with its "wandb" extra: '
                'pip install ".[wandb]" in its clone.',
                kind="missing_package",
            ) from error
        self._wandb: Any = wandb
        self.death_errors = (ConnectionError, HandleAbandonedError, MailboxClosedError)

    def start_run(self, identity: str, options: dict[str, Any]) -> Any:
        """Start or resume a W&B run, and return it. This also starts the service, if there is none.

        Args:
            identity: The W&B run's id.
            options: Further arguments of `wandb.init`.
        """
        # wandb records sys.argv, and has no setting that replaces it.
        typed = sys.argv
        sys.argv = Redactor(None).value(typed)
        try:
            return self._wandb.init(**options, id=identity, resume="allow", reinit="create_new")
        finally:
            sys.argv = typed

    def clean_up_after_death(self, run: Any) -> None:
        """Make wandb forget a dead service and its run, so that `start_run` starts new ones.

        Args:
            run: The W&B run that was using it.
        """
        # The service writes its last rows as it ends, and wandb has no public way to wait for that.
        with contextlib.suppress(Exception):
            self._wandb.setup()._connection._proc._process.wait(_EXIT_SECONDS)
        # Both calls fail, but only after they have dropped what wandb remembers.
        with contextlib.suppress(Exception, SystemExit):
            run.finish()
        with contextlib.suppress(Exception, SystemExit):
            self._wandb.teardown()
