"""What a tracker has missed, read back from the ledger."""

from pathlib import Path

from resumable.history.ledger import Ledger, readable


def values_since(folder: Path, log_every: int, first: int) -> dict[int, dict[str, float]]:
    """Return the recorded values that trackers are shown, by step and tag, oldest first.

    Args:
        folder: The run's folder.
        log_every: Steps between points of the training curves. Scores are shown at any step.
        first: The first step that is wanted.
    """
    # Backwards, as a tracker seldom lacks more than the end of a long ledger.
    newest_first = []
    for record in Ledger(folder).steps_backwards():
        if record["step"] < first:
            break
        newest_first.append(record)

    shown: dict[int, dict[str, float]] = {}
    for record in reversed(newest_first):
        step = record["step"]
        for tag, value in readable(record["values"]).items():
            if step % log_every == 0 or not tag.startswith("train/"):
                shown.setdefault(step, {})[tag] = value
    return shown
