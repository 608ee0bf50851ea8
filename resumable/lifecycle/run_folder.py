"""Taking a run's folder for one start, on all its ranks."""

from collections.abc import Callable
from pathlib import Path

from resumable.distributed.process_group import World
from resumable.errors import ResumableError
from resumable.lifecycle.stop_requests import Listener
from resumable.storage.folder_lock import Claim, Lease, acquire
from resumable.storage.retry import is_storage_fault
from resumable.storage.secrets import Redactor


class RunFolder:
    """One start's hold on a run's folder. Rank 0 has the lease, and every rank knows its claim.

    Args:
        path: The folder.
        world: The ranks.
    """

    claim: Claim  # Once the folder is taken.

    def __init__(self, path: Path, world: World) -> None:
        self._path = path
        self._world = world
        self._lease: Lease | None = None

    def take(self, vet: Callable[[], int], listener: Listener, redactor: Redactor) -> None:
        """Become the folder's writer. Every rank calls it.

        Args:
            vet: Gives the next start's number, or raises, so that a launch which is refused does not take over.
            listener: Begins to listen to the folder.
            redactor: Hides the credentials that a store's error may quote.
        """

        def take_lease() -> tuple[int, str]:
            try:
                self._lease = acquire(self._path, vet)
                listener.lead(self._lease)
            except Exception as error:
                if not is_storage_fault(error):
                    raise
                message = redactor.text(f"{self._path} cannot be a run's folder: {error}")
                raise ResumableError(message, kind="unusable_folder") from None
            return self._lease.claim.number, self._lease.claim.token

        self.claim = Claim(self._path, *self._world.on_first(take_lease))

    def claim_next_start(self, listener: Listener) -> None:
        """Take the next start's number for us and the `listener`, holding on to the folder. Every rank calls it."""

        def renew() -> tuple[int, str]:
            assert self._lease
            self._lease = self._lease.hand_on()
            listener.lead(self._lease)
            return self._lease.claim.number, self._lease.claim.token

        self.claim = Claim(self._path, *self._world.on_first(renew))

    def begin_writing(self) -> None:
        """On rank 0, before the first write: fence out earlier writers for good."""
        assert self._lease
        self._lease.begin_writing()

    def confirm(self) -> None:
        """On rank 0, raise `Fenced` if the folder is no longer ours."""
        assert self._lease
        self._lease.confirm()

    def close(self) -> None:
        """Give the folder back."""
        if self._lease:
            self._lease.close()
