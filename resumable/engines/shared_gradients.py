"""Summing gradients over the ranks with one all-reduce for each bucket, while the backward pass still runs."""

import contextlib
import functools
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike
from torch import nn
from torch.optim import Optimizer

from resumable.devices.numbers import Number, or_one
from resumable.distributed.process_group import World
from resumable.engines.gradients import BucketedGradients

# Zeros behind the gradients, for each rank. They carry nothing, but a bucket's length orders its sums, so stored runs
# would go on to other bits without them.
_PADDING_PER_RANK = 384
_MOST_PADDED_RANKS = 64


class SharedGradients(BucketedGradients):
    """On several ranks. A bucket leaves as soon as the step's last backward has filled it, or else at the update."""

    def __init__(self, optimizer: Optimizer, sparse: set[torch.Tensor], world: World, wire: torch.dtype | None) -> None:
        super().__init__(optimizer, sparse, world)
        self._wire_dtype = wire
        self._hooks = contextlib.ExitStack()
        self._sent: list[tuple[Any, torch.Tensor]] = []
        self._unfilled: list[set[nn.Parameter]] | None = None
        self._sent_too_soon = False
        # fp16 has room only for the mean, which needs the step's total weight first.
        self._may_send_early = wire != torch.float16
        if not wire and world.size <= _MOST_PADDED_RANKS:
            self._padding = world.size * _PADDING_PER_RANK

    def _make_buckets(self) -> None:
        super()._make_buckets()
        self._hooks.close()
        for number, bucket in enumerate(self._buckets):
            for parameter in bucket.parameters:
                hook = parameter.register_post_accumulate_grad_hook(functools.partial(self._on_gradient, number))
                self._hooks.enter_context(hook)

    def expect_last_backward(self) -> None:
        """Send each bucket during the next backward, as soon as it is full."""
        if self._may_send_early:
            self._unfilled = [set(bucket.parameters) for bucket in self._buckets]

    def start_reducing(self) -> None:
        """Send the buckets that have not left yet, without waiting for their sums."""
        if not self._may_send_early:
            return
        if not self.has_begun:
            self.refresh()
        self._send_remaining(total_weight=1)

    def _on_gradient(self, bucket: int, parameter: nn.Parameter) -> None:
        if self._unfilled is None:
            return
        # Reentrant checkpointing can add to a shared parameter's gradient twice in one backward.
        if bucket < len(self._sent):
            self._sent_too_soon = True
        self._unfilled[bucket].discard(parameter)
        # Buckets leave in order. The last one carries the flags, and so waits for the backward pass to end.
        while len(self._sent) < len(self._buckets) - 1 and not self._unfilled[len(self._sent)]:
            self._send(self.unit, [])

    def _send(self, unit: Number, flags: ArrayLike) -> None:
        flat = self._buckets[len(self._sent)].gather(unit, flags)
        sent = flat.to(self._wire_dtype) if self._wire_dtype and flat.is_floating_point() else flat
        self._sent.append((dist.all_reduce(sent, async_op=True), sent))

    def _send_remaining(self, total_weight: Number) -> None:
        if len(self._sent) == len(self._buckets):
            return
        self._refuse_direct_backward()
        used = [parameter.grad is not None for parameter in self.parameters]
        flags = np.concatenate([used, [self._sent_too_soon], np.zeros(self._padding)], dtype=np.float32)
        while len(self._sent) < len(self._buckets):
            self._send(self.unit / total_weight, flags)

    def reduce(self) -> None:
        """Send the remaining buckets, and queue the reading of their sums."""
        if not self._buckets:
            return
        total_weight: Number = 1
        if self._wire_dtype == torch.float16:
            total_weight = or_one(self._world.total(self._weight))
        self._send_remaining(total_weight)
        for bucket, (work, sent) in zip(self._buckets, self._sent, strict=True):
            work.wait()
            if sent is not bucket.flat:
                bucket.flat.copy_(sent).mul_(total_weight)
        self._sent = []
        self._unfilled = None
        self._sent_too_soon = False
        self._read_sums()

    def _reduce_again(self) -> None:
        self._may_send_early = False
        self.reduce()

    def close(self) -> None:
        """Free the buckets, and remove the hooks from the parameters."""
        super().close()
        self._hooks.close()
