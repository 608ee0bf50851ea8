"""Optimizers with `train()` and `eval()`, such as the schedule-free ones, which have other weights for validation."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from resumable.lifecycle.state.optimizer_state import copy_weights, parameters_of
from resumable.objects.copies import shallow_copies
from resumable.objects.walk import Scope, walk


def with_modes(optimizers: Iterable[Any]) -> list[Any]:
    """Those of the `optimizers` that have `train` and `eval`."""
    return [each for each in optimizers if all(callable(getattr(each, name, None)) for name in ("train", "eval"))]


def has_stepped(optimizer: Any) -> bool:
    """Whether `optimizer` has any state. Until then both modes have the same weights, and some cannot switch."""
    entries = getattr(optimizer, "state", {None: None}).values()
    return any(not isinstance(entry, dict) or entry for entry in entries)


@contextlib.contextmanager
def in_evaluation_mode(optimizer: Any) -> Iterator[None]:
    """Switch `optimizer` to its evaluation mode, and afterwards leave no trace of that.

    Its own `train()` only computes the way back, which rounds. So the weights come back from a copy.
    """
    if not has_stepped(optimizer):
        yield
        return
    parameters = [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
    put_back_weights = copy_weights(optimizer)
    versions = [parameter._version for parameter in parameters]
    scope = Scope(longest=None, follows_code=False)
    copies = [copy for node in walk([("optimizer", optimizer)], scope) for copy in shallow_copies(node, scope)]
    optimizer.eval()
    # The script may have switched it already.
    has_switched = any(copy.differs() for copy in copies) or versions != [each._version for each in parameters]
    try:
        yield
    finally:
        if has_switched:
            optimizer.train()
        for copy in copies:
            copy.put_back()
        put_back_weights()
