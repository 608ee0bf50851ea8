"""The device's random generator, which is apart from the host's."""

import contextlib

import torch

from tests.support.simulated_device import memory

_generator = torch.Generator()


def manual_seed(seed):
    _generator.manual_seed(seed)


def initial_seed():
    return _generator.initial_seed()


def get_rng_state(device=None):
    memory.initialize()
    return _generator.get_state()


def set_rng_state(state, device=None):
    _generator.set_state(state)


@contextlib.contextmanager
def in_place_of_the_hosts():
    """Let a CPU kernel draw from the device's generator. Not every kernel takes one as an argument."""
    hosts_state = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        yield
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts_state)
