"""Which checkpoints belong to a run's present history. That takes the ledger as well as their folders."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from resumable.errors import DamagedBundle, ResumableError
from resumable.history.ledger import Ledger
from resumable.storage.bundle.index import CheckpointId, CheckpointIndex
from resumable.storage.bundle.retention import Kept, KeptCheckpoint, ranked

T = TypeVar("T")

_ATTEMPTS = 50


class Checkpoints(CheckpointIndex):
    """Finds a run's checkpoints. The ledger tells it which have been lost, and which the run has gone back on.

    Args:
        run: The run's folder.
    """

    def __init__(self, run: Path) -> None:
        super().__init__(run)
        self.run = run

    def current(self) -> list[CheckpointId]:
        """Return the checkpoints that a resume may use, newest first.

        One that the run should have, but has lost, is among them.
        """
        last_saved = next(self._full_saves(), None)
        return _with_newest(last_saved, self.listed())

    def readable(self) -> list[CheckpointId]:
        """Return the `current` checkpoints, newest first, after the weights that a `break` may have left."""
        last_saved = next(self._saves(), None)
        newest_committed = self.committed()[:1]
        entries = sorted({*newest_committed, *self.current()}, reverse=True)
        return _with_newest(last_saved, entries)

    def latest_in_a_row(self) -> list[CheckpointId]:
        """Return the newest checkpoints, as far back as none was pruned between them.

        An old one that is only kept for its score is not among them.
        """
        last_steps = self.last_steps()
        current = self.current()
        if not last_steps:  # Without a ledger, there is no telling what was pruned.
            return current[:1]
        kept_steps = {entry.step for entry in current}
        for saved in self._full_saves():
            if _is_in_history(saved, last_steps) and saved.step not in kept_steps:
                return [entry for entry in current if entry.step > saved.step]
        return current

    def kept(self) -> Kept:
        """Return the list of kept checkpoints, with their scores, from the newest manifest that can be read."""
        for entry in self.current():
            if kept := self.kept_by(entry):
                return [list(each) for each in kept]
        return []

    def find(self, which: int | str, best_step: int | None) -> CheckpointId:
        """Return the checkpoint that a user has asked for.

        Args:
            which: "best", a step, or a checkpoint's name. One that the run has gone back on is only found by name.
            best_step: The step with the best score, according to the ledger.

        Raises:
            ResumableError: If there is no such checkpoint.
        """
        if which == "best":
            return self._find_best(best_step)
        return Lookup(self).find(which)

    def _find_best(self, best_step: int | None) -> CheckpointId:
        # The ledger knows of a closing validation, but may also be ahead of the checkpoints.
        steps = [best_step]
        if by_score := ranked(self.kept()):
            steps.append(KeptCheckpoint(*by_score[0]).step)
        readable = self.readable()
        for step in steps:
            for entry in readable:
                if entry.step == step:
                    return entry
        raise ResumableError(
            f"{self.run} has no best checkpoint. A run keeps one if it has a finite monitored score, and "
            'keep_best > 0. Ask for "last" or for a step instead.',
            kind="no_best_checkpoint",
        )

    def last_steps(self) -> dict[int, float]:
        """Return, for each start in the present history, the last of its steps that counts."""
        return dict(Ledger(self.run).chain())

    def _saves(self) -> Iterator[CheckpointId]:
        """Newest first. A checkpoint that has lost its manifest looks as if never committed, but the ledger knows."""
        for record in Ledger(self.run).saves_backwards():
            yield CheckpointId(record["start"], record["step"], record.get("weights_only", False))

    def _full_saves(self) -> Iterator[CheckpointId]:
        return (entry for entry in self._saves() if not entry.weights_only)


class Lookup:
    """Finds checkpoints by step or name. It lists them only once, so finding many takes no longer than finding one.

    Args:
        checkpoints: Those of a run.
    """

    def __init__(self, checkpoints: Checkpoints) -> None:
        self._run = checkpoints.run
        self._committed = checkpoints.committed()
        self._last_steps = checkpoints.last_steps()
        self._readable = set(checkpoints.readable())
        self._by_name = {entry.name: entry for entry in self._committed}
        self._by_step: dict[str, list[CheckpointId]] = defaultdict(list)
        for entry in self._committed:
            self._by_step[str(entry.step)].append(entry)

    def find(self, which: int | str) -> CheckpointId:
        """Return the checkpoint that a user has asked for.

        Args:
            which: A step, or a checkpoint's name. One that the run has gone back on is only found by name.

        Raises:
            ResumableError: If there is no such checkpoint.
        """
        if str(which) in self._by_name:
            return self._by_name[str(which)]
        of_step = self._by_step[str(which)]
        for entry in of_step:
            if entry in self._readable or _is_in_history(entry, self._last_steps):
                return entry
        if of_step:
            raise ResumableError(
                f"{self._run} has gone back on its step {which}, so that checkpoint is no longer part of its history. "
                f"To use it anyway, give its name in place of the step: {of_step[0].name}.",
                kind="checkpoint_set_aside",
            )
        if self._committed:
            names = ", ".join(entry.name for entry in reversed(self._committed))
            advice = f"Give the step or the name of one that it has: {names}."
        else:
            advice = "It has none at all, so let it train until its first save."
        raise ResumableError(f"{self._run} has no checkpoint {which!r}. {advice}", kind="no_such_checkpoint")


def _is_in_history(entry: CheckpointId, last_steps: dict[int, float]) -> bool:
    return entry.step <= last_steps.get(entry.start, -1)


def _with_newest(newest: CheckpointId | None, entries: list[CheckpointId]) -> list[CheckpointId]:
    if newest is not None and all(newest > entry for entry in entries):
        return [newest, *entries]
    return entries


def retry_after_pruning(runs: Sequence[Path], work: Callable[[], T]) -> T:
    """Call `work`, and call it again if it fails because a live run has deleted a checkpoint from under it.

    Args:
        runs: The folders of the runs that `work` reads.
        work: Finds a checkpoint and reads it.

    Returns:
        What `work` returns.

    Raises:
        ResumableError: If the checkpoints keep changing.
    """

    def committed() -> list[list[CheckpointId]]:
        return [CheckpointIndex(run).committed() for run in runs]

    for _ in range(_ATTEMPTS):
        before = committed()
        try:
            return work()
        except (DamagedBundle, FileNotFoundError):
            if committed() == before:
                raise
    raise ResumableError(
        f"The checkpoints of {' or '.join(map(str, runs))} are replaced faster than they can be read: {_ATTEMPTS} "
        "attempts failed. Stop the run first, or give it a larger keep_last.",
        kind="pruned_while_reading",
    )
