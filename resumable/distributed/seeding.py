"""Keyed randomness: the global generators are set from where the run is, so they have no state to save."""

import contextlib
import os
import random
import threading
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from resumable.errors import ResumableError
from resumable.samplers import derive_key, whole_number

BY_ARGUMENT = "Run(seed=)"


class Seeds(NamedTuple):
    """One for each source of randomness, so that a study can change one and hold the others."""

    init: int  # The script's code before the steps, and after them.
    order: int
    augment: int  # Reading and collating samples.
    dropout: int  # The script's code in a step or a validation.

    @classmethod
    def choose(cls, seed: int, given: Any) -> "Seeds":
        """`given` names those that differ from the run's."""
        if not isinstance(given, dict) or given.keys() - set(cls._fields):
            raise ResumableError(
                f"seeds is a dict with any of {', '.join(cls._fields)}; not {given!r}.", kind="bad_seeds"
            )
        named = {name: whole_number(f"seeds.{name}", own, 0) for name, own in given.items() if own is not None}
        return cls(*(named.get(name, seed) for name in cls._fields))

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "Seeds":
        return cls(*(settings.get(f"seeds.{name}", settings["seed"]) for name in cls._fields))

    def settings(self, seed: int) -> dict[str, int]:
        return {"seed": seed} | {f"seeds.{name}": own for name, own in self._asdict().items() if own != seed}


class _Generators:
    """Who is using the global generators, of which a process has only one set."""

    threads: ClassVar[list[int]] = []  # One entry for each run that is open.
    outer_seed: int | None = None
    seed_left_by_run: int | None = None


os.register_at_fork(after_in_child=_Generators.threads.clear)


@contextlib.contextmanager
def owning_generators() -> Iterator[None]:
    """Surrounds a run. One in another thread would draw from the same generators, so it is refused."""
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
        if thread in _Generators.threads:  # Not in a forked child.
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


def choose_seed(given: int | None, in_config: Any, outer: int | None) -> tuple[int, str | None]:
    """The run's seed, and where the script has put it. Without any, it is 0.

    Args:
        given: The `seed=` of the run.
        in_config: What the config has under "seed".
        outer: The result of `outer_seed`.
    """
    if given is not None:
        return whole_number("seed", given, 0), BY_ARGUMENT
    if type(in_config) is int and in_config >= 0:
        return in_config, "the config's seed"
    return (0, None) if outer is None else (outer, "torch.manual_seed")


def seed_host(*position: int | str) -> int:
    """Key `random`, NumPy and torch's CPU generator. Returns the key."""
    key = derive_key(*position)
    random.seed(key)
    # NumPy and torch make the same stream from the same 32 bits, so each gets its own half.
    np.random.seed(key >> 32)
    torch.default_generator.manual_seed(key)
    return key


def seed_all(device: torch.device, *position: int | str) -> None:
    key = seed_host(*position)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(key)


@contextlib.contextmanager
def preserved(device: torch.device) -> Iterator[None]:
    """Whatever is drawn or seeded inside leaves no trace."""
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    accelerator = None if device.type == "cpu" else torch.get_device_module(device)
    device_state = accelerator.get_rng_state(device) if accelerator else None
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
        if accelerator:
            accelerator.set_rng_state(device_state, device)
