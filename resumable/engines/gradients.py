"""One optimizer's gradients: accumulated by weight on each rank, then summed over the ranks.

torch's DistributedDataParallel regroups its buckets after a process's first backward, which changes the order of
the sums and so the bits of a resumed run. It also needs every rank to run a backward. Buckets here depend on the
parameters alone.
"""

import math
from collections import defaultdict

import torch
from numpy.typing import ArrayLike
from torch import nn
from torch.optim import Optimizer

from resumable.devices.numbers import Number, choose, or_one
from resumable.devices.readout import Reading
from resumable.devices.upload import upload_small
from resumable.distributed.process_group import World
from resumable.errors import ResumableError

_BUCKET_BYTES = 25 << 20
_HALF = (torch.float16, torch.bfloat16)


class Gradients:
    """One optimizer's gradients on a single rank.

    At all times, `unit` x `.grad` is the sum of weight x gradient. While a weight is on the accelerator, so is `unit`.
    If it is 0 there, no micro-batch has had any weight yet, and `.grad` means nothing.

    Args:
        optimizer: Whose gradients they are.
        world: The ranks.

    Attributes:
        has_begun: Whether this update has had a backward pass.
    """

    def __init__(self, optimizer: Optimizer, world: World) -> None:
        self._optimizer = optimizer
        self._world = world
        self.parameters: list[nn.Parameter] = []
        self.has_begun = False
        self.unit: Number = 0.0
        self._weight: Number = 0.0
        self._in_own_memory: set[nn.Parameter] = set()
        self._unit_reading: float | Reading = 0.0
        self._norm_reading: float | Reading = 0.0

    def refresh(self) -> None:
        """List the trainable parameters again, as some may have been frozen, unfrozen or added."""
        self.parameters = [p for group in self._optimizer.param_groups for p in group["params"] if p.requires_grad]

    def admit(self, weight: Number, heaviest: Number, scale: float) -> Number:
        """Make room for one more micro-batch, and return what to multiply its mean loss by.

        The result is never above 2 x scale, so fp16 has room whatever the weights are.

        Args:
            weight: The micro-batch's weight.
            heaviest: The largest weight among the ranks that must count in the same unit.
            scale: The loss scale.
        """
        if not self.has_begun:
            self.has_begun = True
            self.unit = (heaviest if isinstance(heaviest, torch.Tensor) else heaviest or 1) / scale
            self._weight = weight
        else:
            self._grow_unit(heaviest, scale)
            self._weight = self._weight + weight
        return weight / or_one(self.unit)

    def _grow_unit(self, heaviest: Number, scale: float) -> None:
        is_too_heavy = heaviest > 2 * scale * self.unit
        if is_too_heavy is not False:  # On the accelerator there is no telling, so it may be a multiplication by 1.
            multiply(self._existing_grads(), choose(is_too_heavy, self.unit * scale / heaviest, 1.0))
            self.unit = choose(is_too_heavy, heaviest / scale, self.unit)

    def keeps_apart(self, is_last: bool) -> bool:
        """Whether the next backward's gradient is mixed with no other, so that a `unit` of 0 can still discard it.

        Args:
            is_last: Whether no other backward will follow it in this update.
        """
        return is_last and not self.has_begun

    def after_backward(self) -> None:
        """The gradients stay where autograd has put them."""

    def move_to_own_memory(self) -> None:
        """Copy each gradient that has not been copied in this update.

        Autograd takes a first gradient as it is given. Under CUDA graphs, that is memory which the next pass writes to.
        """
        for parameter in self.parameters:
            if parameter.grad is not None and parameter not in self._in_own_memory:
                parameter.grad = parameter.grad.clone()
                self._in_own_memory.add(parameter)

    def reduce(self) -> None:
        """Queue all that `norm` needs, without waiting for the device. Subclasses first sum over the ranks."""
        self._refuse_direct_backward()
        grads = [grad.coalesce().values() if grad.is_sparse else grad for grad in self._existing_grads()]
        self._unit_reading = self._world.readout.number(self.unit)
        self._norm_reading = self._world.readout.number(norm(grads))

    def norm(self) -> float:
        """After `reduce`, wait for the 2-norm of the weighted sum."""
        self.unit = float(self._unit_reading)
        return self.unit * float(self._norm_reading) if self.unit else 0.0

    def rescale(self, factor: float) -> None:
        """Set each `.grad` to `factor` x the weighted sum, ready for the optimizer."""
        multiply(self._existing_grads(), factor * self.unit)

    def clear(self) -> None:
        """Forget the gradients."""
        self.has_begun = False
        self.unit = 0.0
        self._weight = 0.0
        self._in_own_memory.clear()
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
        if not self.has_begun and self._existing_grads():
            raise ResumableError(
                "These gradients came from loss.backward(). Call step.backward(loss) instead.", kind="direct_backward"
            )


class BucketedGradients(Gradients):
    """Summed in flat buckets, of which the parameters then get views."""

    def __init__(self, optimizer: Optimizer, sparse: set[torch.Tensor], world: World) -> None:
        super().__init__(optimizer, world)
        self._sparse = sparse
        self._flags_reading: Reading | None = None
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

    def _read_sums(self) -> None:
        """Queue the reading of the summed buckets' norm and flags."""
        readout = self._world.readout
        self._flags_reading = readout.start(self._buckets[-1].flags[: len(self.parameters) + 1])
        self._norm_reading = readout.number(norm([bucket.gradients for bucket in self._buckets]))

    def norm(self) -> float:
        """After `reduce`, wait for the 2-norm of the sum over all ranks, and note which parameters any has used."""
        if not self._buckets:
            return 0.0
        assert self._flags_reading
        *used, send_again = self._flags_reading.tensor().numpy().real.tolist()
        if send_again:
            self._reduce_again()
            return self.norm()
        self._used = {parameter for parameter, count in zip(self.parameters, used, strict=True) if count}
        return float(self._norm_reading)

    def _reduce_again(self) -> None:
        self.reduce()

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
    def gather(self, unit: Number, flags: ArrayLike) -> torch.Tensor:
        """Fill it with `unit` x the parameters' gradients, and the `flags`."""
        grads = [parameter.grad for parameter in self.parameters]
        views = [view for view, grad in zip(self.views, grads, strict=True) if grad is not None]
        if len(views) < len(grads):
            self.gradients.zero_()
        if views:
            torch._foreach_copy_(views, [grad.to_dense() for grad in grads if grad is not None])
            self.gradients.mul_(unit)
        if len(self.flags):
            self.flags.copy_(upload_small(torch.as_tensor(flags, device="cpu"), self.flat.device))
        if isinstance(unit, torch.Tensor):  # With no weight behind them, the gradients may be NaN.
            self.flat.masked_fill_(unit == 0, 0)
        return self.flat


def _sum_dtype(parameter: torch.Tensor) -> torch.dtype:
    return torch.float32 if parameter.dtype in _HALF else parameter.dtype


def multiply(tensors: list[torch.Tensor], factor: Number) -> None:
    """Multiply `tensors` in place, unless `factor` is known to be 1 but for rounding."""
    if not isinstance(factor, torch.Tensor):
        if tensors and not math.isclose(factor, 1, rel_tol=1e-15):
            torch._foreach_mul_(tensors, factor)
        return
    # torch multiplies a list in one kernel only if all have the factor's type.
    alike = defaultdict(list)
    for tensor in tensors:
        alike[tensor.device, tensor.dtype].append(tensor)
    for (device, dtype), group in alike.items():
        torch._foreach_mul_(group, factor.to(device, dtype))


def norm(tensors: list[torch.Tensor]) -> Number:
    """Return the 2-norm of all `tensors` together, computed in at least fp32, on their device."""
    if not tensors:
        return 0.0
    if not tensors[0].is_cpu and all(tensor.dtype in _HALF for tensor in tensors):
        norms = torch._foreach_norm(tensors, dtype=torch.float32)  # Needs no fp32 copy of all the gradients.
    else:
        norms = torch._foreach_norm([tensor.float() if tensor.dtype in _HALF else tensor for tensor in tensors])
    return torch.linalg.vector_norm(torch.stack(norms))
