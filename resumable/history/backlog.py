"""What a tracker has missed, read back from the ledger."""

import itertools
from pathlib import Path

from resumable.history.ledger import Ledger, readable


def values_since(folder: Path, log_every: int, first: int) -> dict[int, dict[str, float]]:
    """By step, oldest first, the recorded values that trackers are shown.

    Args:
        folder: The run's.
        log_every: Steps between points of the training curves. Scores are shown at any step.
        first: The first step that is wanted.
    """
    newest_first = itertools.takewhile(lambda record: record["step"] >= first, Ledger(folder).steps_backwards())
    shown: dict[int, dict[str, float]] = {}
    for record in reversed(list(newest_first)):
        for tag, value in readable(record["values"]).items():
            if record["step"] % log_every == 0 or not tag.startswith("train/"):
                shown.setdefault(record["step"], {})[tag] = value
    return shown
