"""Finding a machine that computes wrongly. Steps are exact, so other bits at a second try show a fault."""

import contextlib
import copy
import platform
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from resumable.distributed.process_group import agreed
from resumable.errors import ResumableError
from resumable.training.training_setup import TrainingSetup

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# A start's first step may give lazy layers their shapes. Its second shows soon whether the script can repeat a step.
_FIRST_CHECKED = 2


class _Evidence(NamedTuple):
    own: str  # This rank's losses and gradients, before they met any other rank's.
    summed: str  # The norms of the sums over all ranks.


class SpotCheck:
    """Computes a step twice before its update: one in so many, and each that would be skipped.

    Args:
        setup: The models and the ranks.
        every: The steps between two checks.
    """

    def __init__(self, setup: TrainingSetup, every: int) -> None:
        if setup.lifecycle.launch.options.deterministic is False:
            raise ResumableError(
                "spot_check_every compares bits, which deterministic=False gives up. Leave out one of them.",
                kind="cannot_repeat_step",
            )
        self._setup = setup
        self._every = every
        self._steps_begun = 0
        self._first: _Evidence | None = None
        self._hooks = contextlib.ExitStack()
        self._checksums: list[torch.Tensor] = []
        self._spare_batches: dict[int, Any] = {}

    @property
    def wants_repeat(self) -> bool:
        """Whether the step has been computed once, and held back."""
        return self._first is not None

    def begin_pass(self, step: int) -> None:
        """Before the `step` with this number is computed, for the first time or the second."""
        if not self.wants_repeat:
            self._steps_begun += 1
            self._spare_batches = {}
        self._step = step
        self._checksums = []
        self._hooks.close()
        for model in self._setup.engine.models.modules:
            for parameter in model.parameters():
                if parameter.requires_grad and not torch.nn.parameter.is_lazy(parameter):
                    self._hooks.enter_context(parameter.register_hook(self._add_gradient))

    def batch(self, number: int, loaded: Any) -> Any:
        """Return this rank's micro-batch `number` as it was `loaded`, before the first pass could write to it."""
        if self.wants_repeat:
            return self._spare_batches[number]
        # Without the rest of a storage that a tensor is a view of.
        tensors = {id(leaf): leaf.clone() for leaf in tree_leaves(loaded) if isinstance(leaf, torch.Tensor)}
        self._spare_batches[number] = copy.deepcopy(loaded, tensors)
        return loaded

    def holds_back(self, losses: list[float], summed_norms: Iterable[float], is_suspect: bool) -> bool:
        """Before the update, look at what the step has computed. Every rank calls it.

        Args:
            losses: This rank's.
            summed_norms: Those of the gradients of all ranks.
            is_suspect: Whether the step is about to be skipped.

        Returns:
            Whether it must be computed again first.

        Raises:
            ResumableError: It has been, with other bits.
        """
        self._hooks.close()
        first = self._first
        is_due = self._step % self._every == 0 or self._steps_begun == _FIRST_CHECKED
        if first is None and (self._steps_begun < _FIRST_CHECKED or not (is_due or is_suspect)):
            return False
        checksums = torch.stack(self._checksums).tolist() if self._checksums else []
        present = _Evidence(repr([losses, checksums]), repr(list(summed_norms)))
        self._first = present if first is None else None
        if first is not None:
            self._compare(first, present)
        return first is None

    def close(self) -> None:
        """Take the hooks off the parameters."""
        self._hooks.close()

    def _add_gradient(self, gradient: torch.Tensor) -> None:
        values = gradient._values() if gradient.is_sparse else gradient
        values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
        self._checksums.append(values.detach().view(_INTEGERS[values.element_size()]).sum(dtype=torch.int64))

    def _compare(self, first: _Evidence, second: _Evidence) -> None:
        world = self._setup.world
        suspect = f"rank {world.rank} ({platform.node()}, {world.device})" if first.own != second.own else None
        is_inexact = bool(self._setup.lifecycle.launch.inexact_kernels.names)
        reports = world.gather((suspect, first.summed != second.summed, is_inexact))
        suspects, sums_differ, are_inexact = zip(*reports, strict=True)
        if any(are_inexact) or not (any(suspects) or any(sums_differ)):
            return
        where = ", ".join(filter(None, suspects)) or "the sum of the gradients over the ranks"
        raise agreed(
            ResumableError(
                f"Step {self._step:,} was computed twice, and gave other bits in {where}. Unless the loss reads the "
                "clock or other state that the run does not hold, that hardware is faulty, and may have spoilt earlier "
                "steps too. Resume on another machine. Run(resume=STEP) goes back to an earlier checkpoint.",
                kind="faulty_hardware",
            )
        )
