"""One optimizer's gradients: accumulated by weight on each rank, then summed over the ranks.

torch's DistributedDataParallel regroups its buckets after a process's first backward, which changes the order of
the sums and so the bits of a resumed run. It also needs every rank to run a backward. Buckets here depend on the
parameters alone.
"""

import functools
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from resumable.errors import ResumableError

_BUCKET_BYTES = 25 << 20
_HALF = (torch.float16, torch.bfloat16)


class Gradients:
    """On one rank. At all times, unit x .grad is the sum of weight x gradient."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self.parameters: list[nn.Parameter] = []
        self.unit = 0.0

    def refresh(self) -> None:
        """Parameters may have been frozen, thawed or added since the last step."""
        self.parameters = [p for group in self._optimizer.param_groups for p in group["params"] if p.requires_grad]

    def admit(self, weight: float, scale: float) -> float:
        """What to multiply a mean loss by: never above 2 x scale, so fp16 has room whatever the weights are."""
        if not self.unit:
            self.unit = (weight or 1) / scale
        elif weight > 2 * scale * self.unit:
            _multiply(self._present(), self.unit * scale / weight)
            self.unit = weight / scale
        return weight / self.unit

    def reduce(self) -> float:
        self._check_source()
        return self.unit * _norm([grad.coalesce().values() if grad.is_sparse else grad for grad in self._present()])

    def rescale(self, factor: float) -> None:
        _multiply(self._present(), factor * self.unit)

    def clear(self) -> None:
        self.unit = 0.0
        for parameter in self.parameters:
            parameter.grad = None

    def expect_last_backward(self) -> None:
        """There is nothing to start early on one rank."""

    def close(self) -> None:
        self.clear()

    def _present(self) -> list[torch.Tensor]:
        return [grad for parameter in self.parameters if (grad := parameter.grad) is not None]

    def _check_source(self) -> None:
        if not self.unit and self._present():
            raise ResumableError("These gradients came from loss.backward(). Call step.backward(loss) instead.")


class SharedGradients(Gradients):
    """On several ranks. A bucket leaves as soon as the step's last backward has filled it, or else at `reduce`."""

    def __init__(self, optimizer: Optimizer, sparse: set[torch.Tensor]) -> None:
        super().__init__(optimizer)
        self._sparse = sparse
        self._buckets: list[_Bucket] = []
        self._hooks: list[Any] = []
        self._sent: list[Any] = []
        self._unfilled: list[set[nn.Parameter]] | None = None
        self._sent_too_soon, self._may_send_early = False, True
        self._used: set[nn.Parameter] = set()

    def refresh(self) -> None:
        before = self.parameters
        super().refresh()
        if list(map(id, before)) == list(map(id, self.parameters)) and self._buckets:
            return
        self._unhook()
        groups: list[list[nn.Parameter]] = []
        size = 0
        for parameter in reversed(self.parameters):  # Roughly the order in which gradients arrive.
            if not groups or size >= _BUCKET_BYTES or _wire_dtype(parameter) != _wire_dtype(groups[-1][0]):
                groups.append([])
                size = 0
            groups[-1].append(parameter)
            size += parameter.nbytes
            hook = functools.partial(self._arrived, len(groups) - 1)
            self._hooks.append(parameter.register_post_accumulate_grad_hook(hook))
        # The last bucket also carries a flag for each parameter that got a gradient, and one for "send again".
        self._buckets = [_Bucket(group, len(self.parameters) + 1 if group is groups[-1] else 0) for group in groups]

    def expect_last_backward(self) -> None:
        if self._may_send_early:
            self._unfilled = [set(bucket.parameters) for bucket in self._buckets]

    def _arrived(self, bucket: int, parameter: nn.Parameter) -> None:
        if self._unfilled is None:
            return
        # Reentrant checkpointing can add to a shared parameter's gradient twice in one backward.
        self._sent_too_soon |= bucket < len(self._sent)
        self._unfilled[bucket].discard(parameter)
        while len(self._sent) < len(self._buckets) - 1 and not self._unfilled[len(self._sent)]:
            self._sent.append(self._buckets[len(self._sent)].send(self.unit))

    def reduce(self) -> float:
        if not self._buckets:
            return 0.0
        self._check_source()
        flags = [parameter.grad is not None for parameter in self.parameters] + [self._sent_too_soon]
        self._sent += [bucket.send(self.unit, flags) for bucket in self._buckets[len(self._sent) :]]
        for work in self._sent:
            work.wait()
        self._sent, self._unfilled, self._sent_too_soon = [], None, False
        *used, again = self._buckets[-1].flags.tolist()
        if again:
            self._may_send_early = False
            return self.reduce()
        self._used = {parameter for parameter, count in zip(self.parameters, used, strict=True) if count}
        return _norm([bucket.gradients for bucket in self._buckets])

    def rescale(self, factor: float) -> None:
        for bucket in self._buckets:
            bucket.gradients.mul_(factor)
            for parameter, view in zip(bucket.parameters, bucket.views, strict=True):
                # As in one process, an optimizer leaves alone a parameter that no sample has used.
                if parameter in self._used:
                    grad = view if view.dtype == parameter.dtype else view.to(parameter.dtype)
                    parameter.grad = grad.to_sparse(1) if parameter in self._sparse else grad

    def close(self) -> None:
        super().close()
        self._unhook()

    def _unhook(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks, self._buckets = [], []


class _Bucket:
    def __init__(self, parameters: list[nn.Parameter], flag_count: int) -> None:
        self.parameters = parameters
        sizes = [parameter.numel() for parameter in parameters]
        self._flat = torch.zeros(sum(sizes) + flag_count, dtype=_wire_dtype(parameters[0]), device=parameters[0].device)
        self.gradients, self.flags = self._flat.split([sum(sizes), flag_count])
        # Each view has its parameter's memory layout, which fused optimizers rely on.
        self.views = [
            part.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
            for part, parameter in zip(self.gradients.split(sizes), parameters, strict=True)
        ]

    @torch.no_grad()
    def send(self, unit: float, flags: list[bool] | None = None) -> Any:
        grads = [parameter.grad for parameter in self.parameters]
        views = [view for view, grad in zip(self.views, grads, strict=True) if grad is not None]
        if len(views) < len(grads):
            self.gradients.zero_()
        if views:
            torch._foreach_copy_(
                views, [grad.to_dense() if grad.is_sparse else grad for grad in grads if grad is not None]
            )
            self.gradients.mul_(unit)
        if len(self.flags):
            self.flags.copy_(torch.tensor(flags))
        return dist.all_reduce(self._flat, async_op=True)


def _wire_dtype(parameter: torch.Tensor) -> torch.dtype:
    return torch.float32 if parameter.dtype in _HALF else parameter.dtype


def _multiply(tensors: list[torch.Tensor], factor: float) -> None:
    if tensors and not math.isclose(factor, 1, rel_tol=1e-15):
        torch._foreach_mul_(tensors, factor)


def _norm(tensors: list[torch.Tensor]) -> float:
    if not tensors:
        return 0.0
    norms = torch._foreach_norm([tensor.float() if tensor.dtype in _HALF else tensor for tensor in tensors])
    return torch.linalg.vector_norm(torch.stack(norms)).item()
