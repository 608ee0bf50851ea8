"""Taking back what a step's forward passes have done to plain attributes. The engine does the same for buffers."""

from resumable.errors import ResumableError
from resumable.lifecycle.state.found.forward import ForwardState
from resumable.objects.generators import is_counter


class StepAttributes:
    """Lets a skipped step leave no trace in the models' attributes and the loss's variables.

    It watches from the step's first batch to the skip. What the script sets before and after that, it means to keep.

    Args:
        forward: The models and the loss.
    """

    def __init__(self, forward: ForwardState) -> None:
        self._forward = forward
        self._before_step = forward.snapshot()
        self._is_watching = False

    def begin_step(self) -> None:
        """Forget the last step."""
        self._is_watching = False

    def begin_pass(self) -> None:
        """Before a pass over the step's batches."""
        if not self._is_watching:
            self._before_step.take()
            self._is_watching = True

    def enter_batch(self, slot: int | None) -> None:
        """Before each of this rank's micro-batches, with its `slot` in the step; and with None after the last."""

    def roll_back(self) -> None:
        """Undo the passes since the step began, or since the last call."""
        if self._is_watching:
            # Like the data, generators move on. Otherwise the draw that has spoilt this step would spoil every other.
            self._before_step.put_back(keeps_generators=True)
            self._is_watching = False


class RankIndependentAttributes(StepAttributes):
    """For the elastic engine. Each micro-batch starts from the same attributes, and those after the first are kept.

    Args:
        forward: The models and the loss.
        rank: This rank. Rank 0 runs the first micro-batch.
    """

    def __init__(self, forward: ForwardState, rank: int) -> None:
        super().__init__(forward)
        self._rank = rank
        self._before_pass = forward.snapshot()
        self._after_first = forward.snapshot()
        self._slot: int | None = None
        self._before_pass.take()
        for node in self._before_pass.nodes:
            if is_counter(node.value):
                raise ResumableError(
                    f"The elastic engine cannot make this independent of the ranks: {node.path} is an iterator, which "
                    "cannot go back between micro-batches. Count in a number, or name it in Run(leave_out=[...]).",
                    kind="depends_on_ranks",
                )

    def begin_pass(self) -> None:
        """Before a pass over the step's batches."""
        super().begin_pass()
        self._before_pass.take()
        self._slot = None

    def enter_batch(self, slot: int | None) -> None:
        """Do for the attributes what `ElasticEngine.enter_batch` does for the buffers, before this `slot`."""
        if slot is None:
            if self._slot and self._rank == 0:
                self._after_first.put_back()
            self._forward.take_from_first(self._before_pass)
        elif self._slot is not None:
            if self._slot == 0:
                self._after_first.take()
            self._before_pass.put_back()
        if slot:
            self._before_pass.branch_generators(slot)
        self._slot = slot
