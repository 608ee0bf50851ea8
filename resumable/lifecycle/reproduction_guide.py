"""The side of `resumable reproduce` that runs inside the user's script."""

import os
from collections.abc import Mapping
from pathlib import Path

from resumable.data.source import StepBatches
from resumable.distributed import source_code
from resumable.distributed.process_group import World
from resumable.errors import ResumableError
from resumable.history.records import StepRecord
from resumable.lifecycle.check_plan import BY_CHECK
from resumable.lifecycle.reproduction_plan import Scratch
from resumable.lifecycle.stop_requests import Action, Request
from resumable.storage.files import is_remote
from resumable.storage.write_guard import forbid_writing_in


class ReproductionGuide:
    """Gives the script's run its beginning, stops it at the planned step, and reports what has changed.

    Args:
        scratch: The command's folder.
        run: Where the script has asked for its run to be.
        world: The ranks.

    Raises:
        ResumableError: That is not in `{out}`.
    """

    def __init__(self, scratch: Scratch, run: Path, world: World) -> None:
        if is_remote(run) or not run.resolve().is_relative_to(scratch.out):
            raise ResumableError(
                f"A run is reproduced in a scratch folder, but the script's run is in {run}. Pass it {{out}}.",
                kind="check_ignores_out",
            )
        self.plan = scratch.read_plan()
        self._scratch = scratch
        self._run = run.resolve()
        self._world = world
        self._has_reported_data = False

    def prepare_folder(self) -> None:
        """Move the fork to where the script wants its run, and put the original out of reach. Every rank calls it."""
        self._world.on_first(self._move_fork)
        if "://" not in self.plan.original:
            forbid_writing_in(
                self._originals_out(),
                why="it belongs to the run that is being reproduced. If a saved variable holds this path, only a "
                "stretch from step 0 can do without it",
            )

    def is_in_scratch(self, path: str) -> bool:
        """Whether the file at `path` is the reproduction's own. Any other may hold the original's results."""
        return Path(path).resolve().is_relative_to(self._scratch.out)

    def report_changes(self, changes: Mapping[str, str]) -> None:
        """Pass on `changes`, which are descriptions by key, for which a resume might have been refused."""
        if changes:
            self._scratch.report(self._world.rank, "changes", dict(changes))

    def report_code(self) -> None:
        """Say where the source files are, which the ledger knows only by their modules' names."""
        if self._world.rank == 0:
            self._scratch.report(0, "files", source_code.users_files())

    def report_end(self) -> None:
        """Say that the script has no further step to take."""
        self._scratch.report(self._world.rank, "end", {})

    def see_step(self, record: StepRecord, batches: StepBatches) -> None:
        """At the first step whose `record` has another checksum than the original's, say what its `batches` held."""
        expected = self.plan.data_checksums.get(str(record["step"]))
        if self._has_reported_data or expected is None or record.get("data", expected) == expected:
            return
        self._has_reported_data = True
        indices = {slot: list(each) for slot, each in batches.indices.items()}
        facts = {"step": record["step"], "rank": self._world.rank, "sizes": batches.sizes, "indices": indices}
        self._scratch.report(self._world.rank, "samples", facts)

    def requests(self, step: int, owes_validation: bool) -> set[Request]:
        """After a `step`, ask to save and exit if it is the last. One that `owes_validation` may have to wait."""
        must_wait = owes_validation and not self.plan.stops_before_validation
        return set() if step < self.plan.last_step or must_wait else {Request(Action.PREEMPT, BY_CHECK)}

    def _move_fork(self) -> None:
        if not self._scratch.fork.exists():  # An earlier launch has done so.
            return
        self._run.mkdir(parents=True, exist_ok=True)
        for entry in self._scratch.fork.iterdir():
            entry.rename(self._run / entry.name)
        self._scratch.fork.rmdir()
        self._scratch.report(0, "run", {"path": str(self._run)})

    def _originals_out(self) -> Path:
        """What the original had for `{out}`: its own folder, or one above it if the script adds to the path."""
        original = Path(self.plan.original)
        added = self._run.relative_to(self._scratch.out).parts
        if not added or original.parts[-len(added) :] != added:
            return original
        out = original.parents[len(added) - 1]
        is_shared_with_others = Path(os.getcwd()).is_relative_to(out) or self._scratch.folder.is_relative_to(out)
        return original if is_shared_with_others else out
