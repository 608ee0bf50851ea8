"""What happens when a script's loop is entered, goes on and ends. Read `Nest.advance` first."""

import contextlib
import types
from collections.abc import Mapping
from os import PathLike
from typing import Any

import torch

from resumable.data.passes import choose_pass
from resumable.integrations.loops.ended_stages import EndedStages
from resumable.integrations.loops.level import NO_ITEM, Level, Site, callers_of
from resumable.integrations.loops.side_readers import SideReaders
from resumable.integrations.loops.stage import Stage
from resumable.integrations.loops.way_back import WayBack
from resumable.integrations.loops.wrappers import FirstItems
from resumable.integrations.options import ProtectOptions, patterns_in
from resumable.integrations.session import Session
from resumable.objects.changes import ChangeApplier, ChangePacker
from resumable.samplers import derive_key


class Nest:
    """The loops of a run, of which those that are running are inside each other. Making it opens the run.

    Args:
        path: The run's folder or URL.
        options: The user's.
        device: Where the script computes.

    Attributes:
        levels: The loops that are running, outermost first.
        has_trained: Whether any has had an optimizer.
    """

    def __init__(self, path: str | PathLike[str], options: ProtectOptions, device: torch.device) -> None:
        self.session = session = Session(path, options, device, client=self)
        self.levels: list[Level] = []
        self.side_readers = SideReaders(session, self.levels)
        self.has_trained = False
        session.plan.has_left_loop = self._has_left_loop
        self._stage = Stage(session, self.levels, patterns_in(options), self.side_readers)
        self._ended = EndedStages(session)
        self._checked_sites: set[tuple[types.CodeType, int]] = set()
        with session.closing_on_error():
            self._way_back = WayBack(session, session.checkpoint) if session.checkpoint else None

    @property
    def is_in_step(self) -> bool:
        """Whether the script is in an iteration, and not below a loop inside it."""
        return self.session.is_in_step and not self.levels[-1].inner

    def _has_left_loop(self, stack: set[types.FrameType]) -> bool:
        """After an error that the script has caught, or a `break` that has not dropped the iterator."""
        return any(not (level.is_running(stack) or level.site.is_asking) for level in self.levels[:1])

    def enter(self, iterable: Any, iterator_id: int, site: Site) -> Level | None:
        """Begin a loop, and draw its first item.

        Args:
            iterable: What it goes through.
            iterator_id: That of the iterator which the script has got for it.
            site: Its `for` statement.

        Returns:
            The loop, or None if it must count as part of the step that it is in.
        """
        session = self.session
        outer = self.levels[-1] if self.levels else None
        if outer:
            outer.has_inner = True
            if outer.older is None:  # No resume could get here, as nothing was noted when this iteration began.
                return None
        place = derive_key(outer.place, outer.index, len(outer.inner)) if outer else derive_key(len(self._ended))
        level = Level(site, outer, place, choose_pass(iterable))
        self.levels.append(level)
        self._stage.take_in(level, outer)
        self.has_trained |= any(group.found.optimizers for group in session.state.groups)
        level.data = choose_pass(iterable, session.state.loaders)  # Now that the script's loaders are known.
        session.state.note_use(iterable)
        if self._way_back:
            self._follow_way_back(self._way_back, level, outer, iterator_id)
            return level

        if site.key not in self._checked_sites:
            self._checked_sites.add(site.key)
            level.first_items = FirstItems(iterator_id, site, is_stage=outer is None)
        if not level.data.can_seek:
            level.at_entry = self._stage.milestones.take(with_optimizers=False)
        level.is_after_step = session.lifecycle.owes_validation
        level.open(session.keys.of_pass(place))
        if not session.has_begun:
            session.begin()
        return level

    def advance(self, level: Level) -> Any:
        """Finish the iteration that a `level` is in, if any, save if that is due, and return its next item."""
        session = self.session
        if level.first_step is not None:
            self._end_iteration(level)
        if level.ending:
            self._end_loop(level)
            raise StopIteration
        if session.has_begun:
            if level.is_after_step and not session.is_in_step:
                session.settle()
            session.state.release()
            session.begin_step()
        self._stage.begin_iteration(level, is_on_way_back=not session.has_begun)
        level.first_step = session.lifecycle.progress.step if session.has_begun else -1
        session.keys.seed(level.place, level.index)
        item = level.hand_over()
        session.see_batches([item], level.data.last_indices())
        return item

    def leave(self, level: Level) -> None:
        """End a `level` at its `break` or `return`."""
        self._end_loops_inside(level)
        self._break(level)

    def end_abandoned_loops(self, caller: types.FrameType) -> None:
        """End the loops that a `caller` is not inside: after a caught error, or a `break` that kept their iterator."""
        stack = set(callers_of(caller))
        while self.levels and not self.levels[-1].is_running(stack):
            self._break(self.levels[-1], is_late=True)

    def close(self, error: BaseException | None) -> None:
        """End the run, perhaps by an `error`."""
        session = self.session
        launch = session.lifecycle.launch
        if error is None and not launch.listener.signals.cause:
            if any(level.ending == "failed" for level in self.levels):
                error = RuntimeError("an error or sys.exit() has ended the loop")
            elif self._way_back:
                launch.console.warning(str(self._way_back.lost("the script has ended before that")))
        try:
            session.close(error)  # First, as it may save the last finished step.
        finally:
            while self.levels:
                self.levels.pop().close()
            self._stage.release()

    def capture(self, packer: ChangePacker) -> dict[str, Any]:
        """The position, the variables and the side readers. A `packer` makes plain data of any value."""
        position = {"stages": self._ended.records, "levels": [level.capture() for level in self.levels]}
        return position | self._stage.capture(packer)

    def restore(self, stored: Mapping[str, Any], applier: ChangeApplier) -> None:
        """Put back the variables and the side readers that were `stored`, through an `applier`."""
        self._stage.restore(stored, applier)

    def mark(self) -> dict[str, Any]:
        """Between two steps, note the position and the variables. Returns the values that a step may write to."""
        self._marked_levels = [(level, level.mark()) for level in self.levels]
        values = self._stage.mark()
        for depth, (_, marked) in enumerate(self._marked_levels):
            if marked["item"] is not NO_ITEM:
                values[f"item{depth}"] = marked["item"]
        return values

    def rewind(self, undo: contextlib.ExitStack) -> None:
        """Go back to the `mark`, until `undo` is closed."""
        undo.callback(self.levels.__setitem__, slice(None), list(self.levels))
        self.levels[:] = [level for level, _ in self._marked_levels]
        for level, marked in self._marked_levels:
            vars(level).update(marked)
        self._stage.rewind(undo)

    def _follow_way_back(self, way: WayBack, level: Level, outer: Level | None, iterator_id: int) -> None:
        session = self.session
        depth = len(self.levels) - 1
        if outer:
            level.record = way.pass_inner_loop(level, outer, depth, self._stage.milestones)
        elif len(self._ended) < len(way.stages):
            level.record = way.pass_stage(level, len(self._ended))
        if level.record:
            level.ending = "left"
            return
        has_arrived = way.enter(level, depth, self._stage.milestones, iterator_id)
        if not has_arrived:
            return
        self._way_back = None
        others_go_on = any(session.world.gather(level.ending is None))
        level.is_saved = way.is_at_end_of_stage and not others_go_on and not session.lifecycle.owes_validation
        if level.ending and others_go_on:
            session.begin_step()
            self._record_step(level)

    def _end_iteration(self, level: Level) -> None:
        self._end_loops_inside(level)
        if self._way_back:
            raise self._way_back.lost(f"the script has come to no such loop inside that in {level.site.line}")
        if level.first_items:
            level.first_items.check_second()
            level.first_items = None
        is_step = level.first_step == self.session.lifecycle.progress.step  # No loop inside it has taken any.
        self._stage.end_iteration(level)
        level.index += 1
        try:
            level.draw()
        except BaseException as error:
            # Any other iterable may have changed the script's state on its way to the error.
            if not (level.data.can_seek and self.session.can_finish_step_after(error) and is_step):
                raise
            level.failure = error
        level.is_after_step = True
        if is_step:
            self._record_step(level)

    def _break(self, level: Level, is_late: bool = False) -> None:
        """End a loop that the script has left. If that `is_late` to be noticed, the code after the loop has run."""
        if self._way_back:
            raise self._way_back.lost(f"the script has left the loop in {level.site.line} before that")
        is_step = level.first_step == self.session.lifecycle.progress.step
        level.ending = "left"
        self._stage.end_iteration(level)
        if is_step:
            self._record_step(level)
        self._end_loop(level, is_late)

    def _record_step(self, level: Level) -> None:
        session = self.session
        ends_epoch = len(self.levels) > 1 or level.data.first is None  # A lone range or counter counts steps.
        any_goes_on = session.end_step(level.ending is None, ends_epoch, level.seconds_waited)
        if session.lifecycle.progress.step == 1:
            self._stage.check_first_step()
        while level.ending and any_goes_on:  # This rank has run out first, and must still take part in the saves.
            session.settle()
            session.begin_step()
            any_goes_on = session.end_step(goes_on=False, ends_epoch=ends_epoch)

    def _end_loop(self, level: Level, is_late: bool = False) -> None:
        session = self.session
        level.close()
        if level is self.levels[0]:
            self._ended.add(level)
            self._marked_levels = []
            self._stage.end(is_on_way_back=not session.has_begun)
            self.levels.pop()
        else:
            if session.has_begun and not (session.is_in_step or is_late):
                session.stop_if_preempted()
            self.levels.pop()
            self._stage.end_inner_loop(level, self.levels[-1])
        session.keys.seed(level.place, "end")

    def _end_loops_inside(self, level: Level) -> None:
        while self.levels[-1] is not level:
            self._break(self.levels[-1], is_late=True)
