"""What the samplers share: an epoch is a list of steps, and a step is cut into batches."""

import operator
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from .prefetch import delivered_counter

Batch = list[int]


def whole_number(name: str, value: Any, least: int) -> int:
    """Check that an argument is an integer, and return it as a Python int.

    Args:
        name: The argument's name, for the message.
        value: What was given. NumPy's integers are accepted, and booleans are not.
        least: The smallest value that is allowed.

    Raises:
        ValueError: If it is no integer, or too small.
    """
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, but got {value!r}.")
    return operator.index(value)


def split(samples: Batch, count: int) -> list[Batch]:
    """Cut a list into consecutive parts whose sizes differ by one at most, with the larger ones first.

    Args:
        samples: The list to cut.
        count: The number of parts.
    """
    size, larger_parts = divmod(len(samples), count)
    parts = []
    start = 0
    for number in range(count):
        stop = start + (size + 1 if number < larger_parts else size)
        parts.append(samples[start:stop])
        start = stop
    return parts


class BatchSampler(ABC):
    """The base class of the samplers. Give one to `rs.Loader`, or to a plain `DataLoader` as `batch_sampler=`.

    An epoch is a list of steps. A step of `width` w holds the samples of w batches, whichever ranks run them. A run
    asks for whole steps through `steps`. A plain `DataLoader` iterates, and gets this rank's batch of each step.

    Args:
        num_samples: The size of the data set.
        shuffle: Whether each epoch has a new random order.
        seed: The seed of the order. None means the run's seed, or 0 outside a run.
        num_replicas: The number of ranks, for a plain `DataLoader`. None means that of the process group.
        rank: This process's rank, for a plain `DataLoader`. None means that in the process group.
    """

    def __init__(
        self, num_samples: int, shuffle: bool, seed: int | None, num_replicas: int | None, rank: int | None
    ) -> None:
        if num_samples < 1:
            raise ValueError("The data set is empty, and a sampler needs at least one sample. Check how it is built.")
        self.num_samples = num_samples
        self.shuffle = bool(shuffle)
        self.seed = None if seed is None else whole_number("seed", seed, 0)
        self._num_replicas = None if num_replicas is None else whole_number("num_replicas", num_replicas, 1)
        self._rank = None if rank is None else whole_number("rank", rank, 0)
        if num_replicas is not None and rank is not None:
            self._replicas_and_rank()  # Refuses a bad rank now.
        self.epoch = 0
        self._first_step = 0  # Where the present or next iteration starts.
        self._unused_position = False  # Whether that was loaded from a state, and no iteration has begun since.
        self._consumed: Callable[[], int] = lambda: 0  # Counts the batches that the iteration has delivered.

    # What a run uses, and a subclass defines.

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
        """Return a sampler over the same data that groups it under other limits.

        Args:
            limits: The `limits` of a sampler of the same class.
        """

    @abstractmethod
    def largest_batch(self, samples: Batch) -> int:
        """Return how many of these samples are sure to fit in one batch.

        Args:
            samples: Indices into the data set.
        """

    @abstractmethod
    def step_count(self, width: int, *, fill: bool = False) -> int:
        """Return the number of steps in an epoch, which is the same for every epoch.

        Args:
            width: The batches in one step.
            fill: As for `steps`.
        """

    @abstractmethod
    def steps(
        self, seed: int, epoch: int, width: int, start: int = 0, *, fill: bool = False
    ) -> Iterator[tuple[Batch, int]]:
        """Yield each step of an epoch, as its samples and the batch size that is planned for them.

        Args:
            seed: The seed of the order.
            epoch: The epoch, counted from 0.
            width: The batches in one step.
            start: How many steps to skip.
            fill: Whether every step must have at least `width` samples. A last step with fewer then borrows from the
                one before, or is left out if that has none to spare.
        """

    @abstractmethod
    def in_order(self) -> Self:
        """Return a sampler that gives every sample, unshuffled, as validation needs."""

    def settings(self) -> dict[str, Any]:
        """Return all that the order depends on, apart from the seed and the width."""
        return {"sampler": type(self).__name__, "samples": self.num_samples, "shuffle": self.shuffle, **self.limits}

    # What a loop over a plain DataLoader uses.

    @property
    def cur_step(self) -> int:
        """How many batches of this epoch the training loop has received. Those only prefetched do not count."""
        return self._first_step + self._consumed()

    def set_epoch(self, epoch: int, cur_step: int | None = None) -> None:
        """Choose where the next iteration starts.

        Args:
            epoch: The epoch, counted from 0.
            cur_step: How many of its batches to skip. By default none, except that the usual `set_epoch(epoch)` at
                the top of a loop keeps a position that was just loaded for that epoch.
        """
        if cur_step is None:
            keeps_position = self._unused_position and epoch == self.epoch
            cur_step = self._first_step if keeps_position else 0
        if whole_number("cur_step", cur_step, 0) > len(self):
            raise ValueError(
                f"cur_step is {cur_step}, but an epoch has only {len(self)} steps. "
                "Count the steps from the start of the epoch."
            )
        self.epoch = whole_number("epoch", epoch, 0)
        self._first_step = int(cur_step)
        self._consumed = lambda: 0
        self._unused_position = False

    def state_dict(self) -> dict[str, Any]:
        """Return the position, and the settings of the order that it belongs to, as plain values."""
        return {"epoch": self.epoch, "cur_step": self.cur_step, **self._order_settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from a saved position.

        Args:
            state: A result of `state_dict`.

        Raises:
            ValueError: If it was saved with another seed, size, batch size or number of ranks.
        """
        changes = [
            f"{name} was {state.get(name)!r} and is now {value!r}"
            for name, value in self._order_settings().items()
            if state.get(name) != value
        ]
        if changes:
            raise ValueError(
                f"The saved position belongs to another order: {'; '.join(changes)}. "
                "Build the sampler as it was, or start a new epoch with set_epoch instead of loading the state."
            )
        self.set_epoch(state["epoch"], state["cur_step"])
        self._unused_position = True

    def __len__(self) -> int:
        """Return how many batches each rank gets in a whole epoch."""
        replicas, _ = self._replicas_and_rank()
        return self.step_count(replicas, fill=True)

    def __iter__(self) -> Iterator[Batch]:
        """Yield this rank's batches, from the position to the end of the epoch."""
        # A generator, so nothing happens before the first batch: DataLoader makes iterators that it never uses.
        replicas, rank = self._replicas_and_rank()
        if self._consumed():
            self._first_step = 0  # A position serves one iteration: only the resumed epoch is short.
        handed_out = 0
        self._consumed = delivered_counter() or (lambda: handed_out)
        self._unused_position = False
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
        # The counting function cannot be pickled, so its count goes in its place.
        return {**vars(self), "_consumed": self._consumed()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._consumed = lambda: state["_consumed"]

    def _order_settings(self) -> dict[str, Any]:
        replicas, _ = self._replicas_and_rank()
        return {**self.settings(), "seed": self.seed or 0, "num_replicas": replicas}

    def _replicas_and_rank(self) -> tuple[int, int]:
        """They are looked up on each use, as the process group may be made after the sampler."""
        replicas = self._num_replicas
        rank = self._rank
        if replicas is None or rank is None:
            import torch.distributed as dist

            has_group = dist.is_available() and dist.is_initialized()
            if rank is None and replicas not in (None, 1) and not has_group:
                raise ValueError(f"num_replicas is {replicas}, but there is no process group. Pass rank= as well.")
            if replicas is None:
                replicas = dist.get_world_size() if has_group else 1
            if rank is None:
                rank = dist.get_rank() if has_group and replicas > 1 else 0
        if rank >= replicas:
            raise ValueError(f"rank must be below num_replicas ({replicas}), but got {rank}. Ranks count from 0.")
        return replicas, rank
