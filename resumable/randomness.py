"""Keyed randomness: the global generators are set from where the run is, so they have no state to save."""

import contextlib
import random
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from resumable.errors import ResumableError
from samplers.base import whole_number
from samplers.keys import derive_key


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
            raise ResumableError(f"seeds is a dict with any of {', '.join(cls._fields)}; not {given!r}.")
        named = {name: whole_number(f"seeds.{name}", own, 0) for name, own in given.items() if own is not None}
        return cls(*(named.get(name, seed) for name in cls._fields))

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "Seeds":
        return cls(*(settings.get(f"seeds.{name}", settings["seed"]) for name in cls._fields))

    def settings(self, seed: int) -> dict[str, int]:
        return {"seed": seed} | {f"seeds.{name}": own for name, own in self._asdict().items() if own != seed}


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
