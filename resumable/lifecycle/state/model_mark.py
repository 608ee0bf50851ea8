"""What a step may do to the models before its update, beside changing their attributes and buffers."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from resumable.errors import StateGone
from resumable.lifecycle.state.models import Models
from resumable.objects.copies import assign
from resumable.objects.uncopied import TensorWrites
from resumable.objects.watch import are_identical

_IS_TRAINING = operator.attrgetter("training")
_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class ModelMark:
    """The modes of some models and the settings of their optimizers, when a step began.

    The weights and the optimizers' state are only watched.

    Args:
        models: The models and their optimizers.
        holders: Further objects, such as schedulers, whose attributes are replaced and never written into.
        trusts_versions: Whether no code seems to write to a tensor through `.data`. The first step puts it to the test.
    """

    def __init__(self, models: Sequence[Models], holders: Sequence[Any], trusts_versions: bool) -> None:
        self._models = models
        self._holders = [vars(holder) for holder in holders]
        self._trusts_versions = trusts_versions
        self._is_on_trial = trusts_versions
        self._writes = TensorWrites(trusts_versions=False)
        self._were_written = False
        self.look_again()

    def look_again(self) -> None:
        """List the layers and their parameters anew, as the script may have changed them."""
        states = [state for models in self._models for state in models.states.values()]
        self._modules = [module for state in states for module in state.model.modules()]
        self._parameters = [parameter for state in states for parameter in state.model.parameters()]
        self._weights = self._present_weights()
        self._optimizers = [optimizer for models in self._models for optimizer in models.optimizers.values()]

    @property
    def parameters(self) -> list[nn.Parameter]:
        """Those of all the models."""
        return self._parameters

    def take(self) -> None:
        """Note how all is now."""
        self._modes = list(map(_IS_TRAINING, self._modules))
        self._trained = list(map(_REQUIRES_GRAD, self._parameters))
        self._tables = self._present_tables()
        self._table_copies = list(map(dict, self._tables))
        settings = (value for group in self._groups() for value in group.values())
        self._tensor_settings = [(each, each.detach().clone()) for each in settings if isinstance(each, Tensor)]
        self._writes.note(self._weights)
        self._note_optimizer_state()
        self._were_written = False

    def end_trial(self) -> None:
        """Before an update, learn whether the steps write to the weights in a way that torch does not count."""
        if self._is_on_trial:
            self._is_on_trial = False
            if self._writes.are_counted() or not self._writes.have_happened():
                self._were_written = self._writes.are_counted()
                self._writes = TensorWrites(trusts_versions=True)
                self._writes.note(self._weights)

    @contextlib.contextmanager
    def changing_weights(self) -> Iterator[None]:
        """Surround a change of the weights that the caller can take back, and will before `rewind`."""
        were_written = self._were_written or self._writes.are_counted() or self._has_other_optimizer_state()
        self._were_written = True  # For another thread that wants to save meanwhile.
        try:
            yield
        finally:
            self._were_written = were_written
            self._writes.forget_counted()
            self._note_optimizer_state()

    def rewind(self, undo: contextlib.ExitStack) -> None:
        """Go back to the last `take`, until `undo` is closed.

        Raises:
            StateGone: The weights have changed, or an optimizer has a new parameter group.
        """
        if self._were_written or self._writes.have_happened():
            raise StateGone("the step had changed the weights already")
        if self._has_other_optimizer_state():
            raise StateGone("the step had changed the optimizer's state already")
        is_same_structure = are_identical(self._present_weights(), self._weights)
        if not (is_same_structure and are_identical(self._present_tables(), self._tables)):
            raise StateGone("the step had changed which parameters are trained")
        for module, was_training in zip(self._modules, self._modes, strict=True):
            if module.training != was_training:
                undo.callback(setattr, module, "training", module.training)
                module.training = was_training
        for parameter, was_trained in zip(self._parameters, self._trained, strict=True):
            if parameter.requires_grad != was_trained:
                undo.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_(was_trained)
        for table, copy in zip(self._tables, self._table_copies, strict=True):
            undo.callback(table.update, dict(table))
            table.update(copy)
        for tensor, values in self._tensor_settings:  # Such as a compiled optimizer's learning rate.
            undo.callback(assign, tensor, tensor.detach().clone())
            assign(tensor, values)

    def _note_optimizer_state(self) -> None:
        # Not the tensors themselves, which an update may replace to free them.
        self._optimizer_state = self._summarize_optimizer_state()

    def _has_other_optimizer_state(self) -> bool:
        return self._optimizer_state != self._summarize_optimizer_state()

    def _summarize_optimizer_state(self) -> list[int]:
        states = (state for optimizer in self._optimizers for state in getattr(optimizer, "state", {}).values())
        values = [value for state in states if isinstance(state, dict) for value in state.values()]
        return [*map(id, values), *[each._version for each in values if type(each) is Tensor]]

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _present_weights(self) -> list[Any]:
        states = [state for models in self._models for state in models.states.values()]
        return [weight for state in states for weight in state.stepped().values() if not is_lazy(weight)]

    def _present_tables(self) -> list[dict[str, Any]]:
        return self._groups() + self._holders


def scheduler_parts(scheduler: Any) -> Iterator[Any]:
    """A `scheduler`, and those that it chains."""
    if hasattr(scheduler, "__dict__"):
        yield scheduler
        for inner in getattr(scheduler, "_schedulers", ()):
            yield from scheduler_parts(inner)
