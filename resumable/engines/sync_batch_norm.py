"""BatchNorm over the batches of all ranks. torch's own runs only on accelerators."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn


def convert(model: nn.Module) -> None:
    """Turn each of the model's BatchNorm layers into a `SyncedBatchNorm`, in place."""
    for module in model.modules():
        if type(module) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
            module.__class__ = SyncedBatchNorm  # In place, so that the model keeps its identity and its names.


class SyncedBatchNorm(nn.SyncBatchNorm):
    """A SyncBatchNorm that also runs on the CPU."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Normalise `input`. In training, the statistics are those of all ranks' batches."""
        if not self.training:
            return super().forward(input)
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        axes = [0, *range(2, input.ndim)]
        channels = (-1, *[1] * (input.ndim - 2))
        sums = _SumOverRanks.apply(torch.cat([values.sum(axes), values.new_full((1,), values[:, 0].numel())]))
        count = sums[-1].detach()
        mean = sums[:-1] / sums[-1].detach()
        centred = values - mean.view(channels)
        # A second collective, as E[x²] - E[x]² loses the variance of values far from 0.
        variance = _SumOverRanks.apply(centred.square().sum(axes)) / count
        if self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None:
            self.num_batches_tracked += 1
            momentum = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
            self.running_mean.lerp_(mean.detach().to(self.running_mean), momentum)
            self.running_var.lerp_((variance.detach() * count / (count - 1)).to(self.running_var), momentum)
        output = centred * (variance + self.eps).rsqrt().view(channels)
        if self.weight is not None:
            output = output * self.weight.view(channels)
        if self.bias is not None:
            output = output + self.bias.view(channels)
        return output.to(input.dtype)


class _SumOverRanks(torch.autograd.Function):
    """A sum over the ranks that autograd can differentiate."""

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor) -> torch.Tensor:
        """Return the sum of every rank's `tensor`."""
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> torch.Tensor:
        """Return the sum of every rank's gradient."""
        return _SumOverRanks.apply(gradients[0])
