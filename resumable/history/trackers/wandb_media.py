"""Texts, images and sounds on their way to W&B.

Until it is sent, each is a dict of plain values and tensors, so that it can be stored for the run's next start. The
ledger has the numbers of a row that is left to that start, but not its media.
"""

import contextlib
from pathlib import Path
from typing import Any

from resumable.errors import DamagedBundle
from resumable.history.trackers.base import Opening
from resumable.storage.bundle import standalone
from resumable.storage.files import list_names

# One step's values by tag. Each is a number, or a medium: {"text"}, {"pixels"} or {"sound", "rate"}.
Row = dict[str, Any]


def is_medium(value: Any) -> bool:
    """Say whether a value is a text, an image or a sound, and not a number.

    Args:
        value: One value of a `Row`.
    """
    return isinstance(value, dict)


def to_wandb(medium: dict[str, Any]) -> Any:
    """Return the object that wandb logs for a medium.

    Args:
        medium: A value of a `Row` that `is_medium`.
    """
    import wandb

    if "text" in medium:
        return wandb.Table(columns=["text"], data=[[medium["text"]]])
    if "pixels" in medium:
        return wandb.Image(medium["pixels"].numpy())
    return wandb.Audio(medium["sound"].numpy(), sample_rate=medium["rate"])


def save_unsent(opening: Opening, step: int, row: Row) -> None:
    """Store a row for the next start, if it has any media.

    Args:
        opening: Says which run it is.
        step: The row's step.
        row: The row that this start has not sent.
    """
    if any(map(is_medium, row.values())):
        standalone.save(_unsent_path(opening), {"step": step, "row": row})


def load_unsent(opening: Opening) -> dict[int, Row]:
    """Return the row that an earlier start has stored, under its step, or nothing.

    Args:
        opening: Says which run it is, and where this start goes on from.
    """
    path = _unsent_path(opening)
    with contextlib.suppress(DamagedBundle, FileNotFoundError):  # A kill while it was written costs only media.
        stored = standalone.load(path) if list_names(path) else None
        if stored and stored["step"] <= opening.step:  # A later step will be replayed.
            return {stored["step"]: stored["row"]}
    return {}


def _unsent_path(opening: Opening) -> Path:
    return opening.folder / "wandb" / f"unsent-{opening.identity}"
