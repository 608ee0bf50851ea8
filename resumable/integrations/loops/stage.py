"""The script's objects, variables and files during one stage."""

import contextlib
import csv
import gc
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from resumable.errors import StateGone
from resumable.integrations.loops.level import Level
from resumable.integrations.loops.lost_state import OPEN_GRAPH, find_lost_state
from resumable.integrations.loops.milestones import Milestones
from resumable.integrations.loops.open_graphs import OpenGraphs
from resumable.integrations.loops.side_readers import SideReaders
from resumable.integrations.loops.variables import Older, Variables, roots_in
from resumable.integrations.session import Session
from resumable.lifecycle.state.output_file import is_output_file
from resumable.lifecycle.state.script.group import Group, Roots
from resumable.objects.changes import ChangeApplier, ChangePacker
from resumable.objects.copies import next_hook
from resumable.objects.kinds import Kind
from resumable.objects.walk import Scope, walk

_DATA = "the loop's data"
_CSV_WRITERS = (csv.DictWriter, type(csv.writer(type("Nowhere", (), {"write": len})())))


class Stage:
    """Keeps the run's state in step with the loops of the present stage.

    Args:
        session: The run.
        levels: The loops that are running. The list is the caller's, and changes.
        patterns: The names that the user has left out.
        side_readers: The run's.
    """

    milestones: Milestones  # While a stage is running.
    _variables: Variables

    def __init__(
        self, session: Session, levels: Sequence[Level], patterns: Sequence[str], side_readers: SideReaders
    ) -> None:
        self._session = session
        self._state = session.state
        self._levels = levels
        self._patterns = patterns
        self._side_readers = side_readers
        self._earlier_group: Group | None = None
        self._graphs: OpenGraphs | None = None
        self._loses_graph = False
        session.should_wait = self._has_open_graph

    def take_in(self, level: Level, outer: Level | None) -> None:
        """Take in what the script has built before a `level`, since the iteration of the `outer` one began."""
        if not outer:
            self._variables = Variables(self._levels, self._patterns, self._session.lifecycle.launch.settings.redactor)
            self.milestones = Milestones(self._variables, self._state.groups)
            self._graphs = OpenGraphs()
        for frame in level.frames:
            self._state.code.add_frame(frame)
        older = self._variables.left_out() | (outer.older.ids() if outer else set())
        roots = [*roots_in(self._variables.read()), (_DATA, level.data.iterable)]
        if not outer:
            roots += self._session.tracked.items()
        group = self._state.add_group([root for root in roots if id(root[1]) not in older], older)
        level.groups = len(self._state.groups)
        if self._earlier_group:
            group.take_over_schedules(self._earlier_group)
            self._earlier_group = None

        # What was there before has been searched, but this loop may be the first to name a file itself.
        searched = [root for root in roots if id(root[1]) not in older or is_output_file(root[1])]
        for file in _files_in(searched, self._variables.names_in_loops()):
            if file.name not in self._session.outputs:
                is_in_checkpoint = self._session.checkpoint is not None and not self._session.has_begun
                self._session.outputs.add(file, level.place, is_in_checkpoint)
                (outer or level).outputs.append((file.name, outer is not None))

    def begin_iteration(self, level: Level, is_on_way_back: bool) -> None:
        """Note what a resume into an inner loop would need of a `level`. If it `is_on_way_back`, that is known."""
        level.older = None
        level.first_hook = next_hook()
        if level.has_inner or not level.index:
            if not is_on_way_back:
                level.at_iteration = self.milestones.take()
            level.older = Older(self._variables.read())

    def end_iteration(self, level: Level) -> None:
        """Forget what was built in the iteration that a `level` has finished."""
        level.first_step = None
        if level.older is None:
            return
        level.inner = []
        level.at_iteration = {}
        level.older = None
        self._state.end_groups(kept=level.groups)
        self._forget_outputs(level, of_iteration=True)

    def end_inner_loop(self, level: Level, outer: Level) -> None:
        """Note that a `level` has ended inside an `outer` one."""
        self._forget_outputs(level, of_iteration=False)
        outer.inner.append(level.record or {"name": level.site.name, "at_end": self.milestones.take()})
        outer.older = Older(self._variables.read())

    def end(self, is_on_way_back: bool) -> None:
        """Note that the stage has ended. If it `is_on_way_back`, the next stage may need its first settings."""
        self._forget_outputs(self._levels[0], of_iteration=False)
        if is_on_way_back and self._state.changes:
            self._earlier_group = self._state.groups[0]
        self.release()

    def release(self) -> None:
        """Let go of the script's objects, whose memory it may need."""
        if self._graphs:
            self._graphs.close()
        self._state.groups.clear()
        self._state.release()
        self._state.drop_mark()
        vars(self).pop("_variables", None)
        vars(self).pop("milestones", None)

    def check_first_step(self) -> None:
        """Refuse state that no checkpoint could hold, and say what is protected. Every rank calls it."""
        saved = self._session.check_state()
        files = [name for level in self._levels for name, _ in level.outputs]
        plain = [path for path in saved if not path.startswith(_DATA)]
        self._session.tell_what_is_protected([*plain, *files])

    def capture(self, packer: ChangePacker) -> dict[str, Any]:
        """The variables and the side readers. A `packer` makes plain data of any value."""
        side_readers = self._side_readers.capture(self._variables.read())
        variables = self._variables.capture(packer, apart_from=side_readers)
        lost = find_lost_state(self._levels, self._state, self._variables, self._side_readers)
        if self._loses_graph:
            lost["a loss"] = OPEN_GRAPH
        scope = Scope(patterns=self._patterns)
        packer.findings.unstorable |= {path: why for path, why in lost.items() if not scope.leaves_out(path)}
        return {"variables": variables, "side_readers": side_readers}

    def restore(self, stored: Mapping[str, Any], applier: ChangeApplier) -> None:
        """Put back what `capture` has `stored`, through an `applier`."""
        self._variables.restore(stored["variables"], applier)
        self._side_readers.restore(stored["side_readers"], self._variables.read())

    def mark(self) -> dict[str, Any]:
        """Between two steps, note the variables and the side readers. Returns the values that can be written to."""
        self._side_readers.mark()
        return self._variables.mark()

    def rewind(self, undo: contextlib.ExitStack) -> None:
        """Go back to the `mark`, until `undo` is closed. Raises StateGone if a backward pass was still due."""
        assert self._graphs
        self._variables.rewind(undo)
        self._side_readers.rewind(undo)
        if self._is_training() and self._graphs.may_have_been_open(self._tensors_still_needed()):
            raise StateGone("a variable held a graph from an earlier step, which no checkpoint can")

    def _forget_outputs(self, level: Level, of_iteration: bool) -> None:
        for output in list(level.outputs):
            name, was_opened_in_iteration = output
            if was_opened_in_iteration or not of_iteration:
                self._session.outputs.remove(name)
                level.outputs.remove(output)

    def _has_open_graph(self) -> bool:
        assert self._graphs
        if not self._is_training():
            return False
        should_wait, self._loses_graph = self._graphs.should_wait(self._tensors_still_needed())
        return should_wait

    def _is_training(self) -> bool:
        return any(group.found.optimizers for group in self._state.groups) and bool(self._state.code.uses("backward"))

    def _tensors_still_needed(self) -> Iterator[Any]:
        nodes = walk(roots_in(self._variables.still_needed()), Scope(patterns=self._patterns, follows_code=False))
        return (node.value for node in nodes if node.kind is Kind.TENSOR)


def _files_in(roots: Roots, named: frozenset[str]) -> Iterator[Any]:
    """The files that a loop may write to. Another may be one that other jobs add their results to."""
    used = [(name, value) for name, value in roots if name.rpartition(".")[2] in named]
    for node in walk(used, Scope()):
        value = node.value
        if isinstance(value, _CSV_WRITERS):
            methods = gc.get_referents(getattr(value, "writer", value))
            value = next((each.__self__ for each in methods if hasattr(each, "__self__")), None)
        if is_output_file(value):
            yield value
