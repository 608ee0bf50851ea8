"""A user's own IterableDataset resumes exactly."""

import random

import pytest
import torch

import resumable as rs
from tests.support import toy
from tests.support.ranks import on_ranks, rank


class Stream(torch.utils.data.IterableDataset):
    """Shares its samples out unevenly: rank 0 has 17, and each other rank 3."""

    def __init__(self):
        self.done, self.epoch = 0, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        own = list(range(14 + 3 * rank(), 17 + 3 * rank()) if rank() else range(17))
        random.Random(self.epoch).shuffle(own)
        for index in (own[worker.id :: worker.num_workers] if worker else own)[self.done :]:
            self.done += 1
            yield toy.Sequences(45)[index]
        self.done = 0


def on_a_stream(path, workers, engine="ddp", **options):
    train = rs.Loader(Stream(), batch_size=2, collate_fn=toy.collate, num_workers=workers)
    toy.train(path, run={"engine": engine}, train=train, epochs=2, **options)


def both_ways(folder, *args):
    on_a_stream(folder / "unbroken", *args)
    toy.with_stops(on_a_stream, folder / "stopped", *args, stop_at="every step")


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "workers", "engine"), [(1, 0, "ddp"), (1, 2, "ddp"), (2, 1, "ddp"), (2, 0, "fsdp")])
def test_a_users_stream_resumes_exactly(tmp_path, ranks, workers, engine):
    on_ranks(ranks, both_ways, tmp_path, workers, engine)
    assert toy.outcome(tmp_path / "stopped") == toy.outcome(tmp_path / "unbroken")
    seen, size = [index for step in toy.samples_by_step(tmp_path / "stopped") for index in step], 14 + 3 * ranks
    assert sorted(seen[:size]) == sorted(seen[size:]) == list(range(size))
    assert rs.read(tmp_path / "stopped").progress.samples == 2 * size
