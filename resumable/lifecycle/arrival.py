"""Entering a run: take its folder, and find what to go on from."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from resumable.distributed.process_group import World
from resumable.distributed.rendezvous import restarted_by
from resumable.errors import Preempted, ResumableError
from resumable.lifecycle.find_checkpoint import Origin, find_origin, survey
from resumable.lifecycle.settings import Permission
from resumable.lifecycle.stop_requests import Watch
from resumable.storage.folder_lock import Claim, acquire
from resumable.storage.plain_values import Settings
from resumable.storage.retry import is_storage_fault
from resumable.storage.secrets import Redactor


def arrive(
    run: Path,
    resume: bool | int | str,
    world: World,
    watch: Watch,
    check: Callable[[Origin], None],
    redactor: Redactor,
    cleanup: contextlib.ExitStack,
) -> Origin:
    """`cleanup` will give the folder back."""
    if resume is False and any(world.gather(restarted_by())):
        resume = True

    def vet() -> int:
        origin, _ = survey(run, resume)
        check(origin)
        return origin.start

    def lock() -> tuple[int, str]:
        try:
            lease = cleanup.enter_context(contextlib.closing(acquire(run, vet)))
            watch.lead(lease, cleanup)
        except Exception as error:
            if not is_storage_fault(error):
                raise
            raise ResumableError(
                redactor.text(f"{run} cannot be a run's folder: {error}"), kind="unusable_folder"
            ) from None
        return lease.claim.number, lease.claim.token

    watch.claim = Claim(run, *world.on_first(lock))
    origin = find_origin(run, resume, world, watch.claim)
    if origin.stays_stopped:
        raise Preempted(origin.stays_stopped)
    world.on_first(lambda: check(origin))
    return origin


def check_config(settings: Settings, permission: Permission, origin: Origin) -> None:
    """What can be checked already is, so that nobody waits for their data to load only to be refused."""
    if saved := origin.past.get("settings"):
        permission.check(
            {key: saved[key] for key in saved if key in settings or key.startswith(("config.", "seeds."))}, settings
        )
