"""How a resumed script gets to where it was: which loops it passes, and which it enters at which iteration."""

from typing import Any

from resumable.data.fingerprint import same
from resumable.data.lazy_batches import harmless_fingerprint
from resumable.distributed.process_group import agreed
from resumable.errors import DamagedBundle, ResumableError
from resumable.history.checkpoints import Checkpoints
from resumable.integrations.loops import wrappers
from resumable.integrations.loops.level import NO_ITEM, Level
from resumable.integrations.loops.milestones import Milestones
from resumable.integrations.next_item import require_same_item
from resumable.integrations.session import Session
from resumable.lifecycle.find_checkpoint import open_checkpoint
from resumable.storage.bundle.index import CheckpointId
from resumable.storage.bundle.reader import Bundle


class WayBack:
    """Leads a script through its loops to the position in a checkpoint.

    Args:
        session: The run.
        checkpoint: What it goes on from.

    Attributes:
        stages: What is stored of each stage that had ended before the checkpoint's.
    """

    def __init__(self, session: Session, checkpoint: Bundle) -> None:
        self._session = session
        self._checkpoint = checkpoint
        self.stages: list[dict[str, Any]] = session.state.stored_by_client(checkpoint, "stages")
        self._levels: list[dict[str, Any]] = session.state.stored_by_client(checkpoint, "levels")

    def pass_stage(self, level: Level, number: int) -> dict[str, Any]:
        """Give the script the state in which stage `number` ended, in place of its `level`. Returns its record."""
        stage = self.stages[number]
        self._require_same_loop(level, stage)
        if stage["checkpoint"] is not None:
            checkpoint = self._open(CheckpointId(*stage["checkpoint"]))
            self._session.state.compare_group(checkpoint)
            self._session.state.restore_groups(checkpoint)
            self._session.outputs.write_again(checkpoint, cuts=False)
        if stage["length"] not in (None, level.limit):
            change = f"the loop in {level.site.line} has ended after {stage['length']} items, and now has {level.limit}"
            self._session.require_permission(f"stage{number + 1}.length", change)
        return stage

    def pass_inner_loop(self, level: Level, outer: Level, depth: int, milestones: Milestones) -> dict[str, Any] | None:
        """If a `level` had ended in the saved iteration of the `outer` one, go on as after it, and return its record.

        Args:
            level: The loop that the script is entering.
            outer: The loop around it.
            depth: How many loops are around it.
            milestones: The stage's.
        """
        ended = self._levels[depth - 1]["inner"]
        if len(outer.inner) >= len(ended):
            return None
        record = ended[len(outer.inner)]
        self._require_same_loop(level, record)
        self._restore_newest_group()
        milestones.go_back(record["at_end"], self._session.world.device)
        return record

    def enter(self, level: Level, depth: int, milestones: Milestones, iterator_id: int) -> bool:
        """Move a loop to its saved iteration, and draw that item.

        Args:
            level: The loop that the script is entering.
            depth: How many loops are around it.
            milestones: The stage's.
            iterator_id: That of the loop's iterator.

        Returns:
            Whether the script has arrived, so that all is restored.
        """
        session = self._session
        saved = self._levels[depth]
        self._require_same_loop(level, saved)
        level.index = saved["index"]
        level.has_inner = saved["has_inner"]
        level.at_entry = saved["at_entry"]
        level.at_iteration = saved["at_iteration"]
        if saved["first"] is not None:
            level.data.begin_at(saved["first"])

        is_last = depth == len(self._levels) - 1
        # A stage that has run out may have got more items since.
        has_items = saved["ending"] is None or (saved["ending"] == "exhausted" and not depth and level.data.can_seek)
        level.ending = None if has_items else saved["ending"]
        if is_last and level.data.can_seek:
            session.state.compare_group(self._checkpoint)
            session.begin(take_next=lambda: self._draw(level, saved))
        else:
            self._restore_newest_group()
            milestones.go_back(level.at_entry, self._session.world.device)
            self._draw(level, saved)
            if is_last:
                session.begin()
            else:
                milestones.go_back(level.at_iteration, self._session.world.device)
        if level.item is NO_ITEM and not is_last:
            raise self.lost(f"the loop in {level.site.line} no longer has the item {level.index + 1:,}")
        if level.item is not NO_ITEM and level.index:
            wrappers.move_on(iterator_id, level.site, level.index)
        return is_last

    @property
    def is_at_end_of_stage(self) -> bool:
        """Whether the checkpoint was saved after a stage's loop, and all its code, had ended."""
        return len(self._levels) == 1 and self._levels[0]["ending"] is not None

    def lost(self, what: str) -> BaseException:
        """The error for a script that does not get to where it was. `what` says how that has shown."""
        where = ", in ".join(
            f"iteration {each['index'] + 1:,} of a loop in {each['name']}" for each in self._levels[::-1]
        )
        return ResumableError(
            f"The run was saved in {where}, but {what}. Nothing was changed. The script must come to the same loops, "
            "in the same order, as when it was saved. Undo the edit, or start again in another folder.",
            kind="other_loops",
        )

    def _draw(self, level: Level, saved: dict[str, Any]) -> None:
        session = self._session
        keys = session.keys.of_pass(level.place)
        session.world.together(lambda: None if level.ending else level.open(keys, saved["data_at_start"]))
        what = f"the next item of the loop in {level.site.line}"
        expected = saved.get("next") if level.item is not NO_ITEM else None
        if expected and "item" in saved:
            present = harmless_fingerprint(level.item)
            if present and not same(expected, present):
                note = f"NOT EXACT, unless its items depend on the training: drawn again, {what} is another."
                session.plan.notes = [*session.plan.notes, note]
            level.item = saved["item"]
        require_same_item(session, expected, level.item, what)

    def _restore_newest_group(self) -> None:
        """The code on the way gets the checkpoint's models and objects, as the earlier ones are gone."""
        state = self._session.state
        state.compare_group(self._checkpoint)
        state.restore_groups(self._checkpoint, first=len(state.groups) - 1)

    def _open(self, checkpoint: CheckpointId) -> Bundle:
        folder = Checkpoints(self._session.lifecycle.launch.path).path(checkpoint)
        try:
            bundle = open_checkpoint(folder, self._session.world)
            if guide := self._session.lifecycle.launch.guide:
                guide.redirect_paths(bundle)
            return bundle
        except DamagedBundle as error:
            raise agreed(
                DamagedBundle(
                    f"The code after an earlier loop needs the state in which that ended, but {error}. Nothing was "
                    "changed. Restore that checkpoint from a copy, or go back to an earlier one with resume=STEP."
                )
            ) from None

    def _require_same_loop(self, level: Level, saved: dict[str, Any]) -> None:
        if level.site.name != saved["name"]:
            raise self.lost(f"the script has come to a loop in {level.site.name} where one in {saved['name']} was due")
        if statement := saved.get("return"):
            note = (
                f"NOT EXACT: the loop in {level.site.line} had ended with `{statement}`, and the function now goes on "
                "below the loop. Leave the loop with `break`, and return the value after it."
            )
            self._session.plan.notes = [*self._session.plan.notes, note]
