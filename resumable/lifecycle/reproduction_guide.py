"""The side of `resumable reproduce` that runs inside the user's script."""

from collections.abc import Mapping
from pathlib import Path, PurePath

from resumable.data.source import StepBatches
from resumable.distributed import source_code
from resumable.distributed.process_group import World
from resumable.errors import Preempted
from resumable.history.records import StepRecord
from resumable.lifecycle.check_plan import BY_CHECK
from resumable.lifecycle.reproduction_folders import copy_scripts_files, move_files, out_of, redirected
from resumable.lifecycle.reproduction_plan import Scratch
from resumable.lifecycle.stop_requests import Action, Request
from resumable.storage.bundle.encoded_tree import replace_texts
from resumable.storage.bundle.reader import Bundle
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
        scratch.require_inside(run)
        self.plan = scratch.read_plan()
        self._scratch = scratch
        self._run = run.resolve()
        self._added = self._run.relative_to(scratch.out).parts  # By the script, to `{out}`.
        self._world = world
        self._has_reported_data = False

    def prepare_folder(self) -> None:
        """Move the fork to where the script wants its run, and put the original out of reach. Every rank calls it."""
        self._world.on_first(self._fill_folder)
        if out := self._originals_out():
            forbid_writing_in(out, why="it belongs to the run that is being reproduced. Derive the path from {out}")

    def redirect_paths(self, checkpoint: Bundle) -> None:
        """Where a variable in a `checkpoint` holds a path in the original's folder, make it the same in ours."""
        moves: list[tuple[PurePath, Path]] = []
        for folder in filter(None, [checkpoint.manifest.info.get("folder"), self.plan.original]):
            moves.append((PurePath(folder), self._run))
            out = out_of(PurePath(folder), self._added)
            if not Path.cwd().is_relative_to(out):
                moves.append((out, self._scratch.out))
        for node in checkpoint.entries("found.script", "found.state"):
            replace_texts(node, lambda text: redirected(text, moves))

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

    def _fill_folder(self) -> None:
        scratch = self._scratch
        earlier = scratch.reports("run")
        if scratch.run == self._run:
            return
        if earlier and earlier[-1]["launch"] == self.plan.launch:  # The script has gone on to a second run.
            raise Preempted(BY_CHECK)
        move_files(scratch.run, self._run)  # Also from an earlier launch's folder, if the script names it by the time.
        scratch.report(0, "run", {"path": str(self._run), "launch": self.plan.launch})
        has_checkpoint = (self._run / "bundles").exists()
        if not earlier and has_checkpoint and (out := self._originals_out()):
            copy_scripts_files(out, self._run if out == Path(self.plan.original) else scratch.out)

    def _originals_out(self) -> Path | None:
        """What the original had for `{out}`, as far as that is its own. None if it is in an object store."""
        if "://" in self.plan.original:
            return None
        original = Path(self.plan.original)
        for folder in Path(out_of(original, self._added)), original:
            is_shared = Path.cwd().is_relative_to(folder) or self._scratch.folder.is_relative_to(folder)
            if not is_shared:
                return folder
        return None
