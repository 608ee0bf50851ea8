"""Saving the examples that torch.compile's graphs were made for, so that a resume gets the same kernels."""

import json
from collections.abc import Mapping, Set
from typing import Any

from resumable.distributed.compiling.examples import History, from_plain, to_plain
from resumable.distributed.compiling.selection import GraphSelection
from resumable.storage.bundle.reader import Bundle
from resumable.storage.provider import RankCopy, State, StateProvider, find_copy

_KEY = "compiled.examples"
_SHARES = "shares_graphs"


def may_share_graphs(past: Mapping[str, Any]) -> bool:
    """Whether a run with this `past` may share graphs. One that began with a graph for each shape keeps to that."""
    return not past or bool(past.get(_SHARES))


class CompiledGraphs(StateProvider):
    """The history of a rank's compiled functions.

    Args:
        selection: Holds it.
        rank: This rank. Each meets shapes of its own.
    """

    def __init__(self, selection: GraphSelection, rank: int) -> None:
        self._selection = selection
        self._rank = rank
        self._marked = selection.history

    def describe(self) -> dict[str, Any]:
        """Whether a graph may serve several shapes."""
        return {_SHARES: self._selection.shares_graphs}

    def restore(self, checkpoint: Bundle, changed: Set[str]) -> None:
        """Go on from the history in `checkpoint`, whatever has `changed`."""
        where = self._selection.shares_graphs and find_copy(checkpoint, _KEY, self._rank)
        self._selection.go_to(from_plain(json.loads(checkpoint.load(*where))) if where else {})

    def capture(self) -> State:
        """The history, if anything has been compiled."""
        return _as_state(self._selection.history)

    def mark(self) -> None:
        """Note the history as it is."""
        self._marked = self._selection.history

    def has_own_changes(self) -> bool:
        """Whether there are new examples since the mark."""
        return self._marked is not self._selection.history

    def capture_own(self) -> State:
        """The history at the mark."""
        return _as_state(self._marked)

    def capture_alone(self) -> State:
        """The same."""
        return self.capture_own()


def _as_state(history: History) -> State:
    return State(copies={_KEY: RankCopy(json.dumps(to_plain(history)))} if history else {})
