"""Stored runs depend on these orders and keys. A change to any of them needs a new format version."""

import random

import numpy as np
import torch

import resumable as rs
from samplers import DistributedDynamicBatchSampler, StatefulDistributedSampler
from tests.support import sources, toy


def batches(sampler, count):
    sampler.set_epoch(2, 1)
    return [batch for batch, _ in zip(sampler, range(count), strict=False)]


def test_orders():
    assert batches(StatefulDistributedSampler(range(10), 4, seed=1), 2) == [[9, 6, 3, 1], [8, 5]]
    assert batches(StatefulDistributedSampler(range(10**10), 2, seed=1), 1) == [[3951991379, 237346328]]
    assert batches(DistributedDynamicBatchSampler([1 + i * 7 % 13 for i in range(16)], 26, seed=1), 4) == [
        [11, 9],
        [3, 1],
        [14, 12, 8],
        [7, 5],
    ]


def draw():
    return [random.randrange(1000), int(np.random.randint(1000)), int(torch.randint(1000, ()))]


class Draws:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return draw()


def draws_of(path):
    with toy.open_run(path) as run:
        drawn = {"init": draw()}
        loader = rs.Loader(Draws(), batch_size=1, collate_fn=lambda rows: {"sample": rows[0], "collate": draw()})
        for step in run.steps(loader, epochs=2):
            drawn["before"] = draw()
            for batch in step:
                drawn |= {**batch, "forward": draw()}
            drawn["between"] = draw()
        return drawn | {"after": draw()}


def test_keys(tmp_path):
    assert draws_of(tmp_path) == {
        "init": [403, 27, 379],
        "before": [979, 585, 552],
        "sample": [713, 598, 773],
        "collate": [635, 753, 594],
        "forward": [167, 523, 345],
        "between": [718, 333, 215],
        "after": [774, 582, 21],
    }


def test_packed_rows():
    documents = [[number] * (1 + number * 5 % 7) for number in range(1, 7)]
    rows = {method: rs.pack(documents, 5, method=method) for method in ("best_fit", "concatenate")}
    assert {
        method: ["".join(map(str, row["input_ids"].tolist())) for row in each] for method, each in rows.items()
    } == {
        "best_fit": ["11111", "44444", "55555", "22221", "66633", "44000"],
        "concatenate": ["11111", "12222", "33444", "44445", "55556", "66000"],
    }


def test_the_orders_and_keys_of_other_data(tmp_path):
    files = sources.write_files(tmp_path)
    found = {}
    for name in "weighted", "tar", "mixture", "sharing", "webdataset":
        with toy.open_run(tmp_path / "runs" / name) as run:
            for step in run.steps(sources.SOURCES[name](files, 0), micro_batches={0: 2, 2: 1}, max_steps=3):
                (*_, batch) = step
        found[name] = [*batch["id"].tolist(), int(batch["x"][0] * 1000)]
    assert found == {
        "weighted": [20, 23, 2717],
        "tar": [12, 22, 3053],
        "mixture": [3, 0, 2153],
        "sharing": [21, 5, 4669],
        "webdataset": [2, 9, 2769],
    }
