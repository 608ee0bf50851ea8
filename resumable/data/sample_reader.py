"""Reading the samples of one micro-batch, each under the random numbers that its position gives it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from resumable.data import pulse
from resumable.data.own_generators import Lent, OwnGenerators, SampleGenerators
from resumable.data.rereading import ReadFailed, Rereading, is_beyond_samples
from resumable.data.shards.sharded_data import ShardedData
from resumable.data.workers import BatchRequest, Failure, Keying
from resumable.devices.traits import module_of
from resumable.distributed.seeding import device_for_loading, seed_all
from resumable.objects import generators

# Seeding costs more than reading a sample from one of these, which cannot draw a random number.
_NEVER_RANDOM = (list, tuple, range, np.ndarray, torch.Tensor, TensorDataset)


class SampleReader:
    """Reads samples. One that fails and is then read gets the same random numbers as if it had not failed.

    Args:
        dataset: The user's data set.
        innermost: The same without any `Subset` around it. That offers `__getitems__` even where it only loops, and
            looping here gives each sample its own seed.
        patterns: The paths of the generators that the user has left out.
        lent: Gets each of the data set's own generators that is seeded.
    """

    def __init__(self, dataset: Any, innermost: Any, patterns: Sequence[str], lent: Lent) -> None:
        self._dataset = dataset
        self._generators = SampleGenerators(dataset, patterns, lent)
        self._has_getitems = getattr(innermost, "__getitems__", None) is not None
        self._needs_getitems = self._has_getitems and not isinstance(innermost, ShardedData)
        self._may_be_random = type(innermost) not in _NEVER_RANDOM

    def read(self, request: BatchRequest, rereading: Rereading) -> Any:
        """Return the samples of a `request`, without those that its `rereading` leaves out.

        Raises:
            ReadFailed: If a sample can neither be read nor left out.
        """
        is_keyed_together = self._may_be_random and (request.keying is Keying.BATCH or self._needs_getitems)
        read = self._read_together if is_keyed_together else self._read_each
        samples = read(request, rereading)
        pulse.reading_no_single_sample()
        return samples

    # Under a key for each sample.

    def _read_each(self, request: BatchRequest, rereading: Rereading) -> list[Any]:
        samples = []
        device = device_for_loading()
        has_own_generators = self._may_be_random and self._generators.may_exist
        read = self._read_with_own_generators if has_own_generators else self._read_one
        for place in rereading.kept_places():
            try:
                samples.append(read(request, place, device))
            except Exception as error:
                samples += rereading.sample(place, error, functools.partial(read, request, place, device))
        return samples

    def _read_one(self, request: BatchRequest, place: int, device: torch.device) -> Any:
        if not self._may_be_random:
            return self._dataset[request.samples[place]]
        seed_all(device, *request.sample_key(place))
        return self._item(request, place)

    def _read_with_own_generators(self, request: BatchRequest, place: int, device: torch.device) -> Any:
        position = request.sample_key(place)
        own = self._generators.of(request.samples[place])
        seed_all(device, *position)
        own.seed(*position)
        sample = self._item(request, place)
        return self._read_with_own_generators(request, place, device) if own.must_repeat() else sample

    def _item(self, request: BatchRequest, place: int) -> Any:
        pulse.reading(place)
        index = request.samples[place]
        return self._dataset.__getitems__([index]) if self._needs_getitems else self._dataset[index]

    # Under one key for the whole batch.

    def _read_together(self, request: BatchRequest, rereading: Rereading) -> Any:
        if request.is_suspect and self._has_getitems:
            self._read_each(request, rereading)  # If the worker is lost again, its pulse then shows at which sample.
            pulse.beat()
        read_all = functools.partial(self._read_all, request, rereading)
        try:
            return read_all()
        except Exception as error:
            if is_beyond_samples(error):
                raise ReadFailed(Failure.of("Reading", error)) from None
            first_error = error
        pulse.beat()
        samples = self._find_fault(request, rereading) if self._has_getitems else self._read_in_turn(request, rereading)
        if not (rereading.failures or rereading.mended):
            rereading.note_mended(f"Reading {request.describe()}", first_error)
        return samples

    def _read_all(self, request: BatchRequest, rereading: Rereading) -> Any:
        own = self._seed_together(request)
        places = rereading.kept_places()
        if self._has_getitems:
            pulse.reading_no_single_sample()
            indices = [request.samples[place] for place in places] if rereading.left_out else request.samples
            samples = self._dataset.__getitems__(indices) if places else []
        else:
            samples = [self._item(request, place) for place in places]
        return self._read_all(request, rereading) if places and own.must_repeat() else samples

    def _find_fault(self, request: BatchRequest, rereading: Rereading) -> Any:
        """After `__getitems__` has failed, read each sample alone to find the bad ones, and then the rest together."""
        self._read_each(request, rereading)
        pulse.beat()
        read_all = functools.partial(self._read_all, request, rereading)
        try:
            return read_all()
        except Exception as error:
            return rereading.batch(error, read_all)

    def _read_in_turn(self, request: BatchRequest, rereading: Rereading) -> list[Any]:
        """Like `_read_all`, but slower, as it can take back the random numbers that a failed read has drawn."""
        own = self._seed_together(request)
        samples = []
        for place in rereading.kept_places():
            rewind = _mark_generators(own)
            read = functools.partial(self._item_after, rewind, request, place)
            try:
                samples.append(read())
            except Exception as error:
                samples += rereading.sample(place, error, read)
            if place in rereading.left_out:
                rewind()  # A later start never tries it, and must give the next sample the same numbers.
        return self._read_in_turn(request, rereading) if samples and own.must_repeat() else samples

    def _item_after(self, rewind: Callable[[], None], request: BatchRequest, place: int) -> Any:
        rewind()
        return self._item(request, place)

    def _seed_together(self, request: BatchRequest) -> OwnGenerators:
        position = (request.seed, *request.position("samples"))
        seed_all(device_for_loading(), *position)
        own = self._generators.of(None)
        own.seed(*position)
        return own


def _mark_generators(own: OwnGenerators) -> Callable[[], None]:
    """Return a function that gives the global generators and the data set's own the states that they have now."""
    every = [generators.PYTHON_GLOBAL, generators.NUMPY_GLOBAL, torch.default_generator, *own]
    states = list(map(generators.state_of, every))
    device = device_for_loading()
    device_state = None if device.type == "cpu" else module_of(device).get_rng_state(device)

    def rewind() -> None:
        for generator, state in zip(every, states, strict=True):
            generators.set_state(generator, state)
        if device_state is not None:
            module_of(device).set_rng_state(device_state, device)

    return rewind
