"""A forked worker must not free what belongs to its parent. Freeing a gloo group there can crash it."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from resumable.distributed.process_group import World
from tests.support import toy
from tests.support.ranks import on_ranks


class NeedsAlive(toy.Sequences):
    """Fails if the worker that reads it has freed an object."""

    def __init__(self, reference, collects=False):
        super().__init__()
        self.is_alive = lambda: reference() is not None
        self.collects = collects

    def __getitem__(self, index):
        if self.collects:
            gc.collect()
        assert self.is_alive()
        return super().__getitem__(index)


def train_on(path, data):
    toy.train(path, train=toy.loader(data, num_workers=1, multiprocessing_context="fork"), epochs=1)
    return toy.outcome(path)["status"]


def train_in_a_thread_after_a_group_has_ended(path, whose):
    if whose == "the script's":
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    World().ensure_group()
    cache = threading.local()  # As DTensor's is. Python empties those of all other threads in a fork.
    cache.group = dist.group.WORLD
    dist.destroy_process_group()
    gc.collect()
    data = NeedsAlive(weakref.ref(cache.group))

    with ThreadPoolExecutor(1) as pool:
        status = pool.submit(train_on, path, data).result()

    del cache.group
    gc.collect()
    return status, data.is_alive()


@pytest.mark.slow
@pytest.mark.parametrize("whose", ["ours", "the script's"])
def test_an_ended_group_is_freed_by_the_parent_alone(tmp_path, whose):
    assert on_ranks(1, train_in_a_thread_after_a_group_has_ended, tmp_path, whose) == [("completed", False)]


class Cycle:
    def __init__(self):
        self.itself = self


def train_beside_garbage(path):
    toy.train(path / "first", epochs=1)  # A process's first run may collect.
    gc.disable()
    return train_on(path / "second", NeedsAlive(weakref.ref(Cycle()), collects=True))


@pytest.mark.slow
def test_a_worker_does_not_collect_its_parents_garbage(tmp_path):
    assert on_ranks(1, train_beside_garbage, tmp_path) == ["completed"]
