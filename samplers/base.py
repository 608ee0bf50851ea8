"""What the samplers share: an epoch is a list of steps, and a step is cut into batches."""

import operator
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from .prefetch import delivered_counter

Batch = list[int]


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return operator.index(value)


def split(samples: Batch, count: int) -> list[Batch]:
    """`count` consecutive parts whose sizes differ by one at most, the larger ones first."""
    size, extra = divmod(len(samples), count)
    return [samples[i * size + min(i, extra) : (i + 1) * size + min(i + 1, extra)] for i in range(count)]


class BatchSampler(ABC):
    """Alone, a `batch_sampler=` for a DataLoader. Inside a run, the source of each step's samples.

    A step of `width` w holds the samples of w batches. Steps are global: they do not depend on who runs them.
    """

    def __init__(
        self, num_samples: int, shuffle: bool, seed: int | None, num_replicas: int | None, rank: int | None
    ) -> None:
        if num_samples < 1:
            raise ValueError("The data set is empty.")
        self.num_samples = num_samples
        self.shuffle = bool(shuffle)
        self.seed = None if seed is None else whole_number("seed", seed, 0)
        self._num_replicas = None if num_replicas is None else whole_number("num_replicas", num_replicas, 1)
        self._rank = None if rank is None else whole_number("rank", rank, 0)
        if num_replicas is not None and rank is not None:
            self._place()
        self.epoch = 0
        self._first_step = 0
        self._unused_position = False
        self._consumed: Callable[[], int] = lambda: 0

    @property
    @abstractmethod
    def limits(self) -> dict[str, Any]:
        """The constructor's arguments that decide how samples are grouped."""

    @property
    @abstractmethod
    def capacity(self) -> int:
        """What one batch may hold, in samples or in tokens."""

    @abstractmethod
    def with_limits(self, limits: Mapping[str, Any]) -> Self:
        """A sampler over the same data that groups it under other limits."""

    @abstractmethod
    def largest_batch(self, samples: Batch) -> int:
        """How many of these samples are sure to fit in one batch."""

    @abstractmethod
    def step_count(self, width: int, *, fill: bool = False) -> int:
        """Steps in an epoch, the same for every epoch."""

    @abstractmethod
    def steps(
        self, seed: int, epoch: int, width: int, start: int = 0, *, fill: bool = False
    ) -> Iterator[tuple[Batch, int]]:
        """Each step from `start` on, as its samples and the batch size planned for them.

        With `fill`, every step has at least `width` samples: a last step with fewer borrows from the one before,
        or is left out if that has none to spare.
        """

    @abstractmethod
    def in_order(self) -> Self:
        """A sampler that gives every sample, unshuffled, as validation needs."""

    def settings(self) -> dict[str, Any]:
        """All that the order depends on, apart from the seed and the width."""
        return {"sampler": type(self).__name__, "samples": self.num_samples, "shuffle": self.shuffle, **self.limits}

    # Use alone, in a plain DataLoader.

    @property
    def cur_step(self) -> int:
        """Batches of this epoch that the training loop has received. Those only prefetched do not count."""
        return self._first_step + self._consumed()

    def set_epoch(self, epoch: int, cur_step: int | None = None) -> None:
        """Start the next iteration at `cur_step` (by default 0) of `epoch`.

        The usual `set_epoch(epoch)` at the top of a loop keeps a position that was just loaded for that epoch.
        """
        if cur_step is None:
            cur_step = self._first_step if self._unused_position and epoch == self.epoch else 0
        if whole_number("cur_step", cur_step, 0) > len(self):
            raise ValueError(f"cur_step is {cur_step}, but an epoch has only {len(self)} steps.")
        self.epoch = whole_number("epoch", epoch, 0)
        self._first_step, self._consumed, self._unused_position = int(cur_step), lambda: 0, False

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "cur_step": self.cur_step, **self._order()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        changes = [
            f"{name} was {state.get(name)!r} and is now {value!r}"
            for name, value in self._order().items()
            if state.get(name) != value
        ]
        if changes:
            raise ValueError(f"The saved position belongs to another order: {'; '.join(changes)}.")
        self.set_epoch(state["epoch"], state["cur_step"])
        self._unused_position = True

    def __len__(self) -> int:
        """Batches that each rank gets in a whole epoch."""
        return self.step_count(self._place()[0], fill=True)

    def __iter__(self) -> Iterator[Batch]:
        # A generator, so nothing happens before the first batch: DataLoader makes iterators that it never uses.
        replicas, rank = self._place()
        if self._consumed():
            self._first_step = 0  # A position serves one iteration: only the resumed epoch is short.
        handed_out = 0
        self._consumed, self._unused_position = delivered_counter() or (lambda: handed_out), False
        if len(self) < self.step_count(replicas):
            warnings.warn(
                f"{self.num_samples % replicas} of {self.num_samples} samples are left out of each epoch: "
                f"the batches are too small to split so that all {replicas} ranks get equally many.",
                stacklevel=2,
            )
        for samples, _ in self.steps(self.seed or 0, self.epoch, replicas, self._first_step, fill=True):
            handed_out += 1
            yield split(samples, replicas)[rank] if replicas > 1 else samples

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_consumed": self._consumed()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _consumed=lambda: state["_consumed"])

    def _order(self) -> dict[str, Any]:
        return {**self.settings(), "seed": self.seed or 0, "num_replicas": self._place()[0]}

    def _place(self) -> tuple[int, int]:
        """(ranks, this rank), looked up on use: the process group may be made after the sampler."""
        replicas, rank = self._num_replicas, self._rank
        if replicas is None or rank is None:
            import torch.distributed as dist

            grouped = dist.is_available() and dist.is_initialized()
            if rank is None and replicas not in (None, 1) and not grouped:
                raise ValueError(f"num_replicas is {replicas} but there is no process group: pass rank= as well.")
            if replicas is None:
                replicas = dist.get_world_size() if grouped else 1
            if rank is None:
                rank = dist.get_rank() if grouped and replicas > 1 else 0
        if rank >= replicas:
            raise ValueError(f"rank must be below num_replicas ({replicas}), not {rank}.")
        return replicas, rank
