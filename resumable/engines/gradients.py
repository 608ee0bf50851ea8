"""One optimizer's gradients: accumulated by weight on each rank, then summed over the ranks.

torch's DistributedDataParallel regroups its buckets after a process's first backward, which changes the order of
the sums and so the bits of a resumed run. It also needs every rank to run a backward. Buckets here depend on the
parameters alone.
"""

import math

import torch
from numpy.typing import ArrayLike
from torch import nn
from torch.optim import Optimizer

from resumable.distributed.process_group import World
from resumable.errors import ResumableError

_BUCKET_BYTES = 25 << 20
_HALF = (torch.float16, torch.bfloat16)


class Gradients:
    """One optimizer's gradients on a single rank.

    At all times, `unit` x `.grad` is the sum of weight x gradient. `unit` is 0 until an update's first backward.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self.parameters: list[nn.Parameter] = []
        self.unit = 0.0
        self._weight = 0.0

    def refresh(self) -> None:
        """List the trainable parameters again, as some may have been frozen, unfrozen or added."""
        self.parameters = [p for group in self._optimizer.param_groups for p in group["params"] if p.requires_grad]

    def admit(self, weight: float, heaviest: float, scale: float) -> float:
        """Make room for one more micro-batch, and return what to multiply its mean loss by.

        The result is never above 2 x scale, so fp16 has room whatever the weights are.

        Args:
            weight: The micro-batch's weight.
            heaviest: The largest weight among the ranks that must count in the same unit.
            scale: The loss scale.
        """
        if not self.unit:
            self.unit = (heaviest or 1) / scale
        elif heaviest > 2 * scale * self.unit:
            multiply(self._existing_grads(), self.unit * scale / heaviest)
            self.unit = heaviest / scale
        self._weight += weight
        return weight / self.unit

    def after_backward(self) -> None:
        """The gradients stay where autograd has put them."""

    def reduce(self) -> float:
        """Return the 2-norm of the weighted sum. Subclasses first sum it over the ranks."""
        self._refuse_direct_backward()
        return self.unit * norm(
            [grad.coalesce().values() if grad.is_sparse else grad for grad in self._existing_grads()]
        )

    def rescale(self, factor: float) -> None:
        """Set each `.grad` to `factor` x the weighted sum, ready for the optimizer."""
        multiply(self._existing_grads(), factor * self.unit)

    def clear(self) -> None:
        """Forget the gradients."""
        self.unit = 0.0
        self._weight = 0.0
        for parameter in self.parameters:
            parameter.grad = None

    def expect_last_backward(self) -> None:
        """There is nothing to start early on one rank."""

    def start_reducing(self) -> None:
        """There is nothing to send on one rank."""

    def close(self) -> None:
        """Free everything, when training ends."""
        self.clear()

    def _existing_grads(self) -> list[torch.Tensor]:
        return [grad for parameter in self.parameters if (grad := parameter.grad) is not None]

    def _refuse_direct_backward(self) -> None:
        if not self.unit and self._existing_grads():
            raise ResumableError(
                "These gradients came from loss.backward(). Call step.backward(loss) instead.", kind="direct_backward"
            )


class BucketedGradients(Gradients):
    """Summed in flat buckets, of which the parameters then get views."""

    def __init__(self, optimizer: Optimizer, sparse: set[torch.Tensor], world: World) -> None:
        super().__init__(optimizer)
        self._sparse = sparse
        self._world = world
        self._buckets: list[Bucket] = []
        self._used: set[nn.Parameter] = set()
        self._padding = 0  # Behind the flags.

    def refresh(self) -> None:
        """List the trainable parameters again, and make new buckets if they have changed."""
        before = self.parameters
        super().refresh()
        has_changed = list(map(id, before)) != list(map(id, self.parameters))
        if has_changed or not self._buckets:
            self._make_buckets()

    def _make_buckets(self) -> None:
        groups: list[list[nn.Parameter]] = []
        size = 0
        for parameter in reversed(self.parameters):  # Roughly the order in which gradients arrive.
            if not groups or size >= _BUCKET_BYTES or _sum_dtype(parameter) != _sum_dtype(groups[-1][0]):
                groups.append([])
                size = 0
            groups[-1].append(parameter)
            size += parameter.nbytes
        # The last bucket also carries a flag for each parameter that got a gradient, and one for "send again".
        extra = len(self.parameters) + 1 + self._padding
        self._buckets = [Bucket(group, extra if group is groups[-1] else 0) for group in groups]

    def _note_used(self) -> bool:
        """Read from the summed flags which parameters any rank has used. Returns whether to send again."""
        flags = self._buckets[-1].flags[: len(self.parameters) + 1]
        *used, again = flags.cpu().numpy().real.tolist()
        self._used = {parameter for parameter, count in zip(self.parameters, used, strict=True) if count}
        return bool(again)

    def rescale(self, factor: float) -> None:
        """Multiply the buckets by `factor`, and give each used parameter its part as `.grad`."""
        for bucket in self._buckets:
            bucket.gradients.mul_(factor)
            for parameter, view in zip(bucket.parameters, bucket.views, strict=True):
                # As in one process, an optimizer leaves alone a parameter that no sample has used.
                if parameter in self._used:
                    grad = view if view.dtype == parameter.dtype else view.to(parameter.dtype)
                    parameter.grad = grad.to_sparse(1) if parameter in self._sparse else grad

    def close(self) -> None:
        """Free the gradients and the buckets."""
        super().close()
        self._buckets = []


class Bucket:
    """One flat tensor that holds several parameters' gradients, so that they travel in one collective.

    Args:
        parameters: Whose gradients it holds, in this order.
        flag_count: How many more numbers follow the gradients.
    """

    def __init__(self, parameters: list[nn.Parameter], flag_count: int) -> None:
        self.parameters = parameters
        sizes = [parameter.numel() for parameter in parameters]
        self.flat = torch.zeros(sum(sizes) + flag_count, dtype=_sum_dtype(parameters[0]), device=parameters[0].device)
        self.gradients, self.flags = self.flat.split([sum(sizes), flag_count])
        # Each view has its parameter's memory layout, which fused optimizers rely on.
        self.views = [
            part.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
            for part, parameter in zip(self.gradients.split(sizes), parameters, strict=True)
        ]

    @torch.no_grad()
    def gather(self, unit: float, flags: ArrayLike) -> torch.Tensor:
        """Fill it with unit x the parameters' gradients."""
        grads = [parameter.grad for parameter in self.parameters]
        views = [view for view, grad in zip(self.views, grads, strict=True) if grad is not None]
        if len(views) < len(grads):
            self.gradients.zero_()
        if views:
            torch._foreach_copy_(views, [grad.to_dense() for grad in grads if grad is not None])
            self.gradients.mul_(unit)
        if len(self.flags):
            self.flags.copy_(torch.as_tensor(flags))
        return self.flat


def _sum_dtype(parameter: torch.Tensor) -> torch.dtype:
    return torch.float32 if parameter.dtype in _HALF else parameter.dtype


def multiply(tensors: list[torch.Tensor], factor: float) -> None:
    """Multiply `tensors` in place, unless `factor` is 1 but for rounding."""
    if tensors and not math.isclose(factor, 1, rel_tol=1e-15):
        torch._foreach_mul_(tensors, factor)


def norm(tensors: list[torch.Tensor]) -> float:
    """Return the 2-norm of all `tensors` together, computed in at least fp32."""
    if not tensors:
        return 0.0
    norms = torch._foreach_norm([tensor.float() if tensor.dtype in _HALF else tensor for tensor in tensors])
    return torch.linalg.vector_norm(torch.stack(norms)).item()
