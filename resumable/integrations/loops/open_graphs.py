"""Losses that one step computes and a later one sends backward, as in REINFORCE. No checkpoint holds their graphs."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook


class OpenGraphs:
    """Tells whether a save should wait, as a backward pass may still come for a tensor that the script keeps."""

    def __init__(self) -> None:
        self._last_update = _next_node_number()  # An older graph is of weights that have changed since.
        self._waited_for: list[Any] = []
        self._waiting_since = 0
        self._hook = register_optimizer_step_post_hook(self._note_update)

    def should_wait(self, tensors: Iterable[torch.Tensor]) -> tuple[bool, bool]:
        """Look at the `tensors` that the script keeps, when a save is due.

        Returns:
            Whether to wait, which lasts until the next update at most; and otherwise whether a graph will be lost.
        """
        nodes = [node for tensor in tensors for node in self._open_nodes(tensor.grad_fn)]
        if nodes and not self._waited_for:
            self._waited_for = nodes
            self._waiting_since = self._last_update
        if nodes and self._waiting_since == self._last_update:
            return True, False
        # A script that only forgot `no_grad` never sends its graphs backward.
        is_lost = bool(nodes) and any(map(_is_spent, self._waited_for))
        self._waited_for = []
        return False, is_lost

    def may_have_been_open(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Whether any of some `tensors` has a graph that is newer than the last update, even if it is spent by now."""
        return any(tensor.grad_fn and tensor.grad_fn._sequence_nr() >= self._last_update for tensor in tensors)

    def close(self) -> None:
        """Stop listening to the optimizers."""
        self._hook.remove()
        self._waited_for = []

    def _note_update(self, *_: Any) -> None:
        self._last_update = _next_node_number()

    def _open_nodes(self, root: Any) -> list[Any]:
        """The nodes on the ways from a `root` to a parameter that a backward pass could still take."""
        seen = set()
        pending = [root] if root is not None else []
        reaches_parameter = False
        while pending:
            node = pending.pop()
            if hasattr(node, "variable"):
                reaches_parameter = True
            elif node not in seen and node._sequence_nr() >= self._last_update:
                if _is_spent(node):
                    return []
                seen.add(node)
                pending += [each for each, _ in node.next_functions if each is not None]
        return list(seen) if reaches_parameter else []


def _next_node_number() -> int:
    return torch._C._autograd._get_sequence_nr()


def _is_spent(node: Any) -> bool:
    """Whether a backward pass has freed the tensors that a `node` had saved."""
    try:
        for name in dir(node):
            if name.startswith("_saved_"):
                getattr(node, name)
    except RuntimeError as error:
        return "freed" in str(error)
    return False
