"""Noticing at a resume that a script's data has changed."""

from typing import Any

from resumable.data.fingerprint import Fingerprint, same_core
from resumable.data.lazy_batches import harmless_fingerprint
from resumable.integrations.session import Session


def require_same_item(session: Session, saved: Fingerprint | None, item: Any, what: str) -> None:
    """Refuse a resume whose next item is not the one that the checkpoint expects. Every rank calls it.

    Args:
        session: The run.
        saved: The item's fingerprint in the checkpoint, or None if this rank has nothing to compare.
        item: The item as it has been drawn now.
        what: Names it for the user.
    """
    present = harmless_fingerprint(item) if saved else None
    is_same = saved is None or present is None or same_core(saved, present)
    permission = session.lifecycle.launch.settings.permission
    is_explained = any(key.startswith("data.") for key in session.state.changes)
    is_explained |= any(map(permission.covers, ("seed", "ranks", "batch_size")))
    if not all(session.world.gather(is_same)) and not is_explained:
        session.require_permission(
            "data",
            f"{what} is not what it was when the run was saved. The data or its order has changed, or the script "
            "makes it from random numbers before they are seeded",
        )
