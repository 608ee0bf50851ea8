"""The names of a run's checkpoints, and what their folders and manifests say about which of them exist."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from resumable.errors import NewerFormat
from resumable.storage.bundle.manifest import MALFORMED, Manifest, is_committed
from resumable.storage.bundle.retention import KeptCheckpoint
from resumable.storage.files import list_names

_NAME = re.compile(r"step-(?P<step>\d{8,})-start-(?P<start>\d+)(?P<weights>-weights)?")


class CheckpointId(NamedTuple):
    """Identifies a checkpoint within its run. Sorts oldest first.

    A start saves a step once at most, so nothing is ever written over.

    Args:
        start: The start of the run that saved it, counted from 1.
        step: The step after which it was saved.
        weights_only: Whether a `break` left it. Then the weights can be read, but a run cannot go on from them.
    """

    start: int
    step: int
    weights_only: bool = False

    @property
    def name(self) -> str:
        """The name of its folder, such as "step-00000500-start-1"."""
        suffix = "-weights" if self.weights_only else ""
        return f"step-{self.step:08d}-start-{self.start}{suffix}"

    @classmethod
    def from_name(cls, name: str) -> "CheckpointId | None":
        """Return the checkpoint that has this name, or None if it is not a checkpoint's name.

        Args:
            name: The name of a folder.
        """
        match = _NAME.fullmatch(name)
        if match is None:
            return None
        return cls(int(match["start"]), int(match["step"]), weights_only=bool(match["weights"]))


class CheckpointIndex:
    """Lists a run's checkpoints from its `bundles` folder alone. Every call looks at the storage again.

    Args:
        run: The run's folder.
    """

    def __init__(self, run: Path) -> None:
        self.folder = run / "bundles"

    def path(self, entry: CheckpointId) -> Path:
        """Return a checkpoint's folder.

        Args:
            entry: The checkpoint, which need not exist.
        """
        return self.folder / entry.name

    def folders(self) -> list[CheckpointId]:
        """Return every checkpoint that has a folder, committed or not, newest first."""
        entries = [CheckpointId.from_name(name) for name in list_names(self.folder)]
        return sorted((entry for entry in entries if entry is not None), reverse=True)

    def committed(self) -> list[CheckpointId]:
        """Return the checkpoints that have their manifest, newest first."""
        return [entry for entry in self.folders() if is_committed(self.path(entry))]

    def listed(self) -> list[CheckpointId]:
        """Return what the newest sound manifest keeps, newest first, after any newer checkpoint with a corrupt one."""
        unreadable: list[CheckpointId] = []
        for entry in self.committed():
            if entry.weights_only:
                continue
            kept = self.kept_by(entry)
            if kept is not None:
                return unreadable + [CheckpointId(each.start, each.step) for each in reversed(kept)]
            unreadable.append(entry)
        return unreadable

    def kept_by(self, entry: CheckpointId) -> list[KeptCheckpoint] | None:
        """Read which checkpoints the run kept when it committed this one.

        Args:
            entry: The checkpoint whose manifest is read.

        Returns:
            The list, oldest first, or None if the manifest is missing or corrupt.

        Raises:
            NewerFormat: If a later release wrote the manifest.
        """
        try:
            stored = Manifest.read(self.path(entry)).info["kept"]
            return [_checked(*fields) for fields in stored]
        except NewerFormat:
            raise
        except MALFORMED:
            return None


def _checked(start: Any, step: Any, standing: Any) -> KeptCheckpoint:
    """Raises one of `MALFORMED` unless these are the numbers that a manifest should hold."""
    numbers = [float(number) for number in standing] if standing else None
    return KeptCheckpoint(int(start), int(step), numbers)
