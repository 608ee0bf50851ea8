"""Carrying the ledger on when rank 0 is gone. Its last lines may never have reached the storage."""

import collections
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from resumable.errors import StateGone
from resumable.history.ledger import Ledger, Record
from resumable.history.progress import Progress

# More than the steps between two uploads to an object store, or two flushes of a machine's page cache.
_MOST_RECORDS = 20_000


class RecentRecords:
    """The last records of a start, as a rank that writes none has seen them.

    Args:
        progress: Where the start began.
    """

    def __init__(self, progress: Progress) -> None:
        # Each record with the counters after it. The first stands for the checkpoint.
        first: Mapping[str, Any] = {"kind": "start", "step": progress.step}
        self._entries = collections.deque([(first, dict(vars(progress)))], _MOST_RECORDS)

    def add(self, record: Mapping[str, Any], progress: Progress) -> None:
        """Note the `record` of a step or a validation, and the `progress` after it."""
        self._entries.append((record, dict(vars(progress))))

    def continuation(self, run: Path, start: int) -> tuple[Progress, list[Record]]:
        """Find what a further segment must hold, for the history to be whole up to the last record here.

        Args:
            run: The run's folder.
            start: The start whose segment has broken off.

        Returns:
            Where the further segment takes over, and its records.

        Raises:
            StateGone: The ledger lacks more than is remembered.
        """
        records = (record for record in Ledger(run).backwards(start) if record["kind"] in ("step", "scores"))
        written = next(records, None)
        oldest, _ = self._entries[0]
        newest, _ = self._entries[-1]
        # The last step is written again, as the ledger may have its validation and this rank not, or the other way.
        cut = min(written["step"] if written else 0, newest["step"]) - 1
        if cut < oldest["step"] and oldest["kind"] != "start":
            raise StateGone("the ledger lacks too many of the last steps")
        cut = max(cut, oldest["step"])
        counters = [counters for record, counters in self._entries if record["step"] == cut][-1]
        later = [
            {**record, "progress": counters}
            for record, counters in self._entries
            if record["step"] > cut or (record["kind"] == "scores" and record["step"] == cut and not written)
        ]
        return Progress(**counters), later
