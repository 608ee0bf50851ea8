"""Choosing the graph for a call by the run's history, whatever this process has compiled so far.

The rule: a call gets the graph of the earliest example that takes it. If none does, it becomes an example itself.
Each graph refuses the calls that an earlier example takes, so the order in torch's own cache does not matter.
"""

import contextlib
import itertools
import logging
from collections.abc import Iterator
from typing import Any

from resumable.distributed.compiling import internals
from resumable.distributed.compiling.examples import Example, History, fits, generalised, is_dynamic
from resumable.distributed.compiling.internals import Call, Frame, Refusal

# Code can tie a dynamic graph to a few shapes. Once so many refuse one call, trying them costs more than it saves.
_MAX_REFUSALS = 4
_CANNOT_REPEAT = (
    "torch.compile could not compile %s again for the sizes of an earlier call, so each shape now gets a graph of its "
    "own. If the run was resumed, rounding may differ from an unbroken run's. torch.compile(dynamic=False) avoids this."
)
_log = logging.getLogger(__name__)


class GraphSelection:
    """Decides what torch.compile compiles.

    Attributes:
        history: The examples so far. It is replaced and never changed in place, so a reference to it is a snapshot.
        shares_graphs: If not, each shape gets a graph of its own, which needs no history.
    """

    def __init__(self) -> None:
        self.history: History = {}
        self.shares_graphs = False

    @contextlib.contextmanager
    def installed(self, shares_graphs: bool) -> Iterator[None]:
        """Take over torch.compile's choices. `shares_graphs` says whether a graph may serve several shapes."""
        self.shares_graphs = shares_graphs
        with internals.compiling_with(self._choose_graph):
            yield

    def go_to(self, history: History) -> None:
        """Go on from a saved `history`."""
        if history != self.history:
            self.history = history
            internals.forget_graphs()

    def stop_sharing(self) -> None:
        """Give each shape a graph of its own from now on."""
        self.shares_graphs = False
        self.go_to({})

    def _choose_graph(self, frame: Frame) -> Any:
        if not (self.shares_graphs and frame.may_be_dynamic):
            return frame.compile_as_written()
        result, call = frame.compile_static(is_wanted=self._wants_static)
        if not call:
            return result
        if result := self._compile_dynamic(frame, call):
            return result
        self._write(call.kind, ())
        return frame.compile_static(is_wanted=lambda call: True)[0]

    def _wants_static(self, call: Call) -> bool:
        if call.kind not in self.history:
            self._write(call.kind, (generalised(call.inputs, ()),))
        examples = self.history[call.kind]
        # Each example is at least as dynamic as the one before, so only the first can be static.
        return not examples or (not is_dynamic(examples[0]) and fits(examples[0], call.inputs))

    def _compile_dynamic(self, frame: Frame, call: Call) -> Any:
        """Return the graph of the earliest example that takes the call, or None if dynamic graphs are of no use."""
        unfitting: list[Example] = []
        refusals: list[Refusal] = []

        def is_in_use() -> bool:
            return bool(self.history.get(call.kind))

        for number in itertools.count():
            examples = self.history[call.kind]
            is_new = number == len(examples)
            if is_new:
                self._write(call.kind, (*examples, generalised(call.inputs, examples)))
            example = self.history[call.kind][number]
            if not fits(example, call.inputs):
                unfitting.append(example)
                continue
            try:
                result = frame.compile_dynamic(example, unfitting, refusals, is_in_use)
            except Exception:  # If dynamic sizes are not the cause, the static graph raises it again.
                _log.debug("%s cannot be compiled with dynamic sizes.", call.kind, exc_info=True)
                result = None
            if result is None and not is_new:  # An unbroken run may still have the graph, and go on with it.
                _log.warning(_CANNOT_REPEAT, call.kind)
            if not isinstance(result, Refusal):
                return result
            refusals.append(result)
            if is_new or len(refusals) == _MAX_REFUSALS:
                break
        return None

    def _write(self, kind: str, examples: tuple[Example, ...]) -> None:
        self.history = {**self.history, kind: examples}
