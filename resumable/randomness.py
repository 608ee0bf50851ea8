"""Keyed randomness: the global generators are set from where the run is, so they have no state to save."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

from samplers.keys import derive_key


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
