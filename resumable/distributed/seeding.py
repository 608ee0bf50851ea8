"""Keyed randomness: the global generators are set from where the run is, so they have no state to save."""

import contextlib
import functools
import os
import random
import threading
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from resumable.devices.traits import has_streams, module_of
from resumable.errors import ResumableError
from resumable.samplers import derive_key, whole_number

_CPU = torch.device("cpu")


class Seeds(NamedTuple):
    """A seed for each source of randomness, so that a study can change one and hold the others.

    Args:
        init: For the script's code before the steps, and after them.
        order: For which samples make each step.
        augment: For reading and collating samples.
        dropout: For the script's code in a step or a validation.
    """

    init: int
    order: int
    augment: int
    dropout: int

    @classmethod
    def choose(cls, seed: int, given: Any) -> "Seeds":
        """Give each source the run's `seed`, unless the dict `given` names another for it."""
        if not isinstance(given, dict) or given.keys() - set(cls._fields):
            raise ResumableError(
                f"seeds must be a dict with any of the keys {', '.join(cls._fields)}, but got {given!r}.",
                kind="bad_seeds",
            )
        named = {name: whole_number(f"seeds.{name}", own, 0) for name, own in given.items() if own is not None}
        return cls(*(named.get(name, seed) for name in cls._fields))

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "Seeds":
        """Read the seeds from a run's stored `settings`."""
        return cls(*(settings.get(f"seeds.{name}", settings["seed"]) for name in cls._fields))

    def settings(self, seed: int) -> dict[str, int]:
        """The run's `seed`, and those of these seeds that differ from it."""
        return {"seed": seed} | {f"seeds.{name}": own for name, own in self._asdict().items() if own != seed}


def seed_host(*position: int | str) -> int:
    """Key `random`, NumPy and torch's CPU generator by `position`, and return the key."""
    key = derive_key(*position)
    random.seed(key)
    # NumPy and torch make the same stream from the same 32 bits, so each gets its own half.
    np.random.seed(key >> 32)
    torch.default_generator.manual_seed(key)
    return key


def seed_all(device: torch.device, *position: int | str) -> None:
    """Key the host's generators and that of `device` by `position`."""
    key = seed_host(*position)
    if accelerator := _accelerator_module(device):
        accelerator.manual_seed(key)


def device_for_loading() -> torch.device:
    """The accelerator if a data set or a collate function can draw from its generator here, and otherwise the CPU."""
    device = torch.accelerator.current_accelerator()
    if device is None:
        return _CPU
    module = module_of(device)
    has_started = module.is_initialized() if has_streams(device) else not _Generators.is_in_fork
    # A forked worker cannot use it. A spawned one may start it in the middle of a sample.
    is_spawned_worker = get_worker_info() is not None and not _Generators.is_in_fork
    return device if has_started or is_spawned_worker else _CPU


@contextlib.contextmanager
def preserved(device: torch.device) -> Iterator[None]:
    """Leave no trace of what is drawn or seeded inside, on the host or on `device`."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    accelerator = _accelerator_module(device)
    device_state = accelerator.get_rng_state(device) if accelerator else None
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
        if accelerator:
            accelerator.set_rng_state(device_state, device)


@functools.cache
def _accelerator_module(device: torch.device) -> Any:
    return None if device.type == "cpu" else module_of(device)


class _Generators:
    """Who is using the global generators, of which a process has only one set."""

    threads: ClassVar[list[int]] = []  # One entry for each run that is open.
    outer_seed: int | None = None
    seed_left_by_run: int | None = None
    is_in_fork = False

    @classmethod
    def after_fork(cls) -> None:
        cls.threads.clear()
        cls.is_in_fork = True


os.register_at_fork(after_in_child=_Generators.after_fork)


@contextlib.contextmanager
def owning_generators() -> Iterator[None]:
    """Surround a run. One in another thread would draw from the same generators, so it is refused."""
    thread = threading.get_ident()
    _Generators.threads.append(thread)
    try:
        if _Generators.threads[0] != thread:
            raise ResumableError(
                "Another thread of this process is inside a Run. The two would share Python's, NumPy's and torch's "
                "random generators, and neither could be repeated. Run them one after the other (in Optuna, "
                "n_jobs=1), or in separate processes.",
                kind="run_in_other_thread",
            )
        yield
    finally:
        _Generators.seed_left_by_run = torch.initial_seed()
        if thread in _Generators.threads:  # It is not, in a forked child.
            _Generators.threads.remove(thread)


def manual_seed() -> int | None:
    """What `torch.manual_seed` was last given, if that was the script's doing.

    torch starts from 64 random bits, and so do our keys, while people choose small seeds.
    """
    seed = torch.initial_seed()
    return seed if seed < 2**32 else None


def outer_seed() -> int | None:
    """What the script has last given to `torch.manual_seed` outside a run."""
    if torch.initial_seed() != _Generators.seed_left_by_run and not _Generators.threads:
        _Generators.outer_seed = manual_seed()
    return _Generators.outer_seed
