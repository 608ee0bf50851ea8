"""Data parallelism whose every bit is independent of the number of ranks.

Each micro-batch's gradient is computed alone, from the same buffers, and the gradients are added along one binary tree
over the step's list. A rank folds the subtrees that lie whole within its range; each rank then finishes the tree for
one slice of the parameters, and the slices are gathered.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from resumable.devices.numbers import Number
from resumable.distributed.process_group import World, agreed, slots_of
from resumable.engines.ddp import DDPEngine
from resumable.engines.gradients import Bucket, BucketedGradients, Gradients
from resumable.engines.options import DDP, Elastic
from resumable.engines.precision import Precision
from resumable.engines.requests import Batching
from resumable.errors import ResumableError
from resumable.lifecycle.state.buffers import BufferCopy

T = TypeVar("T")


class ElasticEngine(DDPEngine):
    """DDP with an order of sums that depends only on the number of micro-batches.

    Attributes:
        slot: The current micro-batch's place in the step, or None outside `for batch in step`.
        slots: How many micro-batches the step has.
        passes: How many passes over the step's micro-batches have ended.
    """

    name = "elastic"
    is_rank_independent = True
    shows_gradients = False

    def __init__(self, world: World, precision: Precision, options: Elastic) -> None:
        super().__init__(world, precision, DDP())
        self.threads = options.threads
        self.slot: int | None = None
        self.slots = 0
        self.passes = 0

    def default_micro_batches(self) -> int:
        """Refuse, as this engine needs the user's number."""
        raise agreed(
            ResumableError(
                "The elastic engine needs micro_batches=, because the default is the number of ranks. "
                "Pass the number of micro-batches in a step, such as micro_batches=8.",
                kind="elastic_needs_micro_batches",
            )
        )

    @contextlib.contextmanager
    def training(self, batching: Batching) -> Iterator[None]:
        """Refuse whatever would depend on the number of ranks, then surround the loop."""
        models = self.models.modules
        for name, module in (pair for model in models for pair in model.named_modules()):
            if isinstance(module, nn.SyncBatchNorm):
                raise _refusal(f"{name} is a SyncBatchNorm, which mixes the ranks' batches. Use BatchNorm")
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                raise _refusal(
                    f"{name or 'The model'} has extra state, which each rank changes alone. Make it a buffer"
                )
        if batching.equal_shares:
            raise _refusal('equal_shares cuts a step by its ranks. Leave it out, or use engine="ddp"')
        self._buffers_before_pass = BufferCopy(models)
        self._buffers_after_first = BufferCopy(models)
        with super().training(batching):
            yield

    def _make_gradients(self, optimizer: Optimizer, sparse: set[torch.Tensor]) -> Gradients:
        return _TreeGradients(optimizer, sparse, self)

    def begin_step(self, micro_batches: int) -> None:
        """Start a step that has so many `micro_batches` over all ranks."""
        super().begin_step(micro_batches)
        self.slot = None
        self.slots = micro_batches
        self.passes = 0

    def enter_batch(self, slot: int | None) -> None:
        """Start each micro-batch from the same buffers, and end with those that the first has written.

        That is what would happen with one rank for each micro-batch.
        """
        if self.slot == 0 and slot is not None:
            self._buffers_after_first.take()
        if slot is None:
            if self.slot and self.world.rank == 0:
                self._buffers_after_first.put_back()
            self._buffers_before_pass.take_from_first(self.world)
            self.passes += 1
        elif self.slot is None:
            self._buffers_before_pass.take()
        else:
            self._buffers_before_pass.put_back()
        self.slot = slot

    def backward(self, loss: torch.Tensor, weight: Number, optimizers: Sequence[Optimizer], last: bool) -> None:
        """Add weight x gradient to the current micro-batch's leaf. See `Engine.backward`."""
        if self.slot is None:
            raise _refusal(
                "step.backward() outside `for batch in step` would count once for each rank. Move it into that loop",
                agree=False,
            )
        super().backward(loss, weight, optimizers, last)

    def settle(self) -> None:
        """Do nothing, as `enter_batch` has made the ranks agree at the end of each pass."""


def _refusal(what: str, agree: bool = True) -> BaseException:
    error = ResumableError(
        f"The elastic engine cannot make this independent of the ranks: {what}.", kind="depends_on_ranks"
    )
    return agreed(error) if agree else error


class _Tree(Generic[T]):
    """Takes subtrees from left to right, and adds two as soon as they are siblings. It holds about log2(n) of them."""

    def __init__(self, add: Callable[[T, T], T]) -> None:
        self._add = add
        self.nodes: list[tuple[int, int, T]] = []  # (first leaf, leaves, their sum)

    def push(self, first: int, size: int, value: T) -> None:
        """Add `value`, the sum of `size` leaves from the leaf `first` on."""
        # A subtree at an odd position is a right child, and the one of equal size before it is its sibling.
        while self.nodes and self.nodes[-1][1] == size and first // size % 2:
            first, _, left = self.nodes.pop()
            size = 2 * size
            value = self._add(left, value)
        self.nodes.append((first, size, value))

    def total(self) -> T:
        """Empty the tree and return its sum, added from right to left."""
        value = self.nodes.pop()[2]
        while self.nodes:
            value = self._add(self.nodes.pop()[2], value)
        return value


def _subtrees(slots: range) -> list[tuple[int, int]]:
    """Return the largest whole subtrees that cover `slots`, as (first leaf, number of leaves)."""
    tree = _Tree[None](lambda left, right: None)
    for slot in slots:
        tree.push(slot, 1, None)
    return [(first, size) for first, size, _ in tree.nodes]


def _add_all(left: list[torch.Tensor], right: list[torch.Tensor]) -> list[torch.Tensor]:
    torch._foreach_add_(left, right)
    return left


class _TreeGradients(BucketedGradients):
    """One optimizer's gradients, with one leaf of the tree for each micro-batch."""

    def __init__(self, optimizer: Optimizer, sparse: set[torch.Tensor], engine: ElasticEngine) -> None:
        super().__init__(optimizer, sparse, engine.world)
        self._engine = engine
        self._tree = _Tree(_add_all)
        self._leaf: list[torch.Tensor] | None = None  # The sum so far for the slot `_next_slot`.
        self._next_slot = 0
        self._pass = 0

    def admit(self, weight: Number, heaviest: Number, scale: float) -> Number:
        """Return the loss scale alone. The weight is applied in `after_backward`."""
        if not self.has_begun:
            self.has_begun = True
            self._next_slot = self._own_slots().start
            self._pass = self._engine.passes
        elif self._pass != self._engine.passes:
            raise _refusal("two passes of step.backward() for one update. Add the losses in one pass", agree=False)
        self.unit = weight / scale
        return scale

    def keeps_apart(self, is_last: bool) -> bool:
        """Every micro-batch's gradient is weighted alone, whether it `is_last` or not."""
        return True

    def after_backward(self) -> None:
        """Move the weighted gradients off the parameters, into the current leaf."""
        assert self._engine.slot is not None
        self._close_leaves(self._engine.slot)
        flags = [parameter.grad is not None for parameter in self.parameters] + [False]
        term = [bucket.gather(self.unit, flags).clone() for bucket in self._buckets]
        self._leaf = term if self._leaf is None else _add_all(self._leaf, term)
        for parameter in self.parameters:
            parameter.grad = None

    def _close_leaves(self, stop: int) -> None:
        """A micro-batch without a backward is a leaf of zeros, so every rank knows the others' subtrees."""
        for slot in range(self._next_slot, stop):
            leaf = self._leaf or [torch.zeros_like(bucket.flat) for bucket in self._buckets]
            self._tree.push(slot, 1, leaf)
            self._leaf = None
            self._next_slot = slot + 1

    def reduce(self) -> None:
        """Finish the tree over all ranks, and queue the reading of its sum."""
        if not self._buckets:
            return
        self._refuse_direct_backward()
        if not self.has_begun:  # This rank has run no backward.
            self._next_slot = self._own_slots().start
        self._close_leaves(self._own_slots().stop)
        if self._world.size == 1:
            torch._foreach_copy_([bucket.flat for bucket in self._buckets], self._tree.total())
        else:
            self._reduce_across_ranks()
        self._read_sums()

    def _reduce_across_ranks(self) -> None:
        ranks = self._world.size
        subtrees = [_subtrees(slots_of(rank, ranks, self._engine.slots)) for rank in range(ranks)]
        # One bucket travels while the one before is summed, so at most two are in memory beside the tree.
        arriving = self._send_slices(0, subtrees)
        gathers = []
        for number, bucket in enumerate(self._buckets):
            work, received = arriving
            if number + 1 < len(self._buckets):
                arriving = self._send_slices(number + 1, subtrees)
            work.wait()
            tree = _Tree(torch.Tensor.add_)
            all_subtrees = [node for nodes in subtrees for node in nodes]
            for (first, size), row in zip(all_subtrees, received, strict=True):
                tree.push(first, size, row)
            gathers.append(self._gather_slices(bucket, tree.total().clone()))
        for work, bucket, slices in gathers:
            work.wait()
            bucket.flat.copy_(slices.view(-1)[: len(bucket.flat)])

    def _send_slices(self, number: int, subtrees: list[list[tuple[int, int]]]) -> tuple[dist.Work, torch.Tensor]:
        """Sends each rank its slice of this rank's subtrees."""
        flat = self._buckets[number].flat
        ranks = self._world.size
        own = len(self._tree.nodes)
        width = (len(flat) + ranks - 1) // ranks  # Rounded up.
        padded = flat.new_zeros(own, ranks * width)
        for row, (_, _, sums) in zip(padded, self._tree.nodes, strict=True):
            row[: len(flat)] = sums[number]
            sums[number] = flat[:0]  # Frees the subtree's share as it goes.
        sent = padded.view(own, ranks, width).transpose(0, 1).reshape(ranks * own, width)
        received = flat.new_empty(sum(map(len, subtrees)), width)
        rows_from_each_rank = [len(nodes) for nodes in subtrees]
        work = dist.all_to_all_single(received, sent, rows_from_each_rank, [own] * ranks, async_op=True)
        return work, received

    def _gather_slices(self, bucket: Bucket, own: torch.Tensor) -> tuple[dist.Work, Bucket, torch.Tensor]:
        slices = own.new_empty(self._world.size, len(own))
        return dist.all_gather(list(slices), own, async_op=True), bucket, slices

    def _own_slots(self) -> range:
        return slots_of(self._world.rank, self._world.size, self._engine.slots)

    def clear(self) -> None:
        """Forget the gradients and the tree."""
        super().clear()
        self._leaf = None
        self._tree.nodes.clear()
