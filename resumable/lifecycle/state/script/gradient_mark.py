"""The gradients that a script's step has found, which a checkpoint holds too."""

import contextlib
import weakref

import torch

from resumable.errors import StateGone

_MOST_BYTES_HELD = 64 << 20


class GradientMark:
    """Takes back what a step has done to some gradients, without copying them.

    A step that has cleared the earlier gradients will clear them again, so after an update they matter only if
    it has read them first. Those that still await their update always matter: an error's handler may have cleared them.

    Args:
        parameters: The tensors that have them.
        may_be_read: Whether the script's code reads a gradient anywhere.
    """

    def __init__(self, parameters: list[torch.Tensor], may_be_read: bool) -> None:
        self._parameters = parameters
        self._may_be_read = may_be_read
        self._is_needed = True
        self._marked: list[tuple[weakref.ref[torch.Tensor], int] | None] = []
        self._held: list[torch.Tensor | None] = []

    def take(self, may_be_pending: bool) -> None:
        """Note the present gradients, which `may_be_pending` unless every optimizer has just had its update."""
        self._is_needed = self._may_be_read or may_be_pending
        gradients = [parameter.grad for parameter in self._parameters]
        # Weakly, as the step may drop them to have room for its activations.
        self._marked = [None if each is None else (weakref.ref(each), each._version) for each in gradients]
        self._held = []
        if self._is_needed:
            size = sum(each.numel() * each.itemsize for each in gradients if each is not None)
            self._held = gradients if size <= _MOST_BYTES_HELD else []

    def rewind(self, undo: contextlib.ExitStack) -> None:
        """Go back to the last `take`, until `undo` is closed. Raises StateGone if that cannot be done."""
        for parameter, marked in zip(self._parameters, self._marked, strict=True):
            earlier = self._earlier_gradient(parameter.grad, *marked) if marked else None
            undo.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = earlier

    def _earlier_gradient(
        self, present: torch.Tensor | None, reference: "weakref.ref[torch.Tensor]", version: int
    ) -> torch.Tensor | None:
        """The marked gradient, or one that is as good."""
        marked = reference()
        if marked is not None and marked._version == version:
            return marked
        # autograd adds out of place to a gradient that is sparse or has a graph.
        may_have_grown = present is not None and (present.is_sparse or present.requires_grad)
        if may_have_grown or (present is not None and present is marked and present.any()):
            raise StateGone("the step had added to the gradients of an earlier one")
        if self._is_needed:
            raise StateGone("the gradients of an earlier step had been cleared, and the script may need them")
        return present if present is marked else None
