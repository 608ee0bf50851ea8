"""Every kind of training data, each with the samples 0 to 25, and a run that records those of each step."""

import functools
import glob
import itertools
import random
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils import data

import resumable as rs
from samplers import DistributedDynamicBatchSampler, StatefulDistributedSampler
from tests.support import toy
from tests.support.corpora import number_of, write_corpus
from tests.support.ranks import rank

SIZE = 26
EVERY_SAMPLE = list(range(SIZE))
SHARD_SIZES = [5, 3, 6, 4, 2, 6]


def ranks():
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


def sample(number):
    """It is augmented from all three global generators."""
    return {"id": int(number), "x": number / 10 + random.random() + np.random.rand() + torch.rand(()).item()}


def decode(record):
    return sample(number_of(record))


class Numbers(data.Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return sample(index)


def write_files(folder):
    for extension in "tar", "jsonl.zst", "parquet":
        write_corpus(folder / extension, extension, SHARD_SIZES)
    write_corpus(folder / "first", "tar", [4, 5, 4])
    write_corpus(folder / "second", "parquet", [7, 6], first=13)
    return folder


# Samplers.


class InPlace(data.Sampler):
    """Each epoch's order depends on all before it."""

    def __init__(self):
        self.indices = list(range(SIZE))
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        random.shuffle(self.indices)
        return iter(self.indices[self.passes :] + self.indices[: self.passes])


class Buckets:
    """Batches of 1 to 4, from a generator that is seeded by the clock."""

    def __init__(self):
        self.rng = np.random.default_rng()

    def __iter__(self):
        order = iter(self.rng.permutation(SIZE))
        while batch := list(itertools.islice(order, self.rng.integers(1, 5))):
            yield batch


class Uneven(data.Sampler):
    """It shares the samples out itself: each rank but the first gets 3."""

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = torch.randperm(SIZE, generator=torch.Generator().manual_seed(self.epoch))
        return iter(order[3 * rank() - 3 : 3 * rank()] if rank() else order[3 * ranks() - 3 :])


class Reversed(StatefulDistributedSampler):
    def __iter__(self):
        return iter([[index, index - 1] for index in range(SIZE - 1, 0, -2)])


class Remembering(data.Sampler):
    """Its iterator is itself, and its order depends on something that no checkpoint can hold."""

    def __init__(self):
        self.seeds = (seed for seed in itertools.count())

    def __iter__(self):
        self.order = iter(random.Random(next(self.seeds)).sample(range(SIZE), SIZE))
        return self

    def __next__(self):
        return next(self.order)


def own_part():
    """For a `DataLoader`, each rank takes its part of the data set beforehand."""
    return data.Subset(Numbers(), range(rank(), SIZE, ranks()))


# Streams.


class Plain(data.IterableDataset):
    """It knows nothing of ranks and workers, and shuffles with a generator that is seeded by the clock."""

    def __init__(self):
        self.rng = random.Random()

    def __iter__(self):
        return map(sample, self.rng.sample(range(SIZE), SIZE))


class Sharing(data.IterableDataset):
    """It shuffles from the global generator, and then takes its part."""

    def __iter__(self):
        order = random.sample(range(SIZE), SIZE)[rank() :: ranks()]
        worker = data.get_worker_info()
        yield from map(sample, order[worker.id :: worker.num_workers] if worker else order)


class Stateful(data.IterableDataset):
    """It shares the samples out unevenly, and knows its place."""

    def __init__(self):
        self.done, self.epoch = 0, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]

    def __iter__(self):
        worker = data.get_worker_info()
        own = list(range(3 * rank() - 3, 3 * rank()) if rank() else range(3 * ranks() - 3, SIZE))
        random.Random(self.epoch).shuffle(own)
        for index in (own[worker.id :: worker.num_workers] if worker else own)[self.done :]:
            self.done += 1
            yield sample(index)
        self.done = 0


class Forgetful(Stateful):
    """Its state leaves out its shuffle buffer."""

    def __iter__(self):
        buffer = []
        for item in super().__iter__():
            buffer.append(item)
            if len(buffer) > 3:
                yield buffer.pop(random.randrange(4))
        yield from buffer


class Counting:
    """No `IterableDataset`. It counts its epochs itself."""

    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return map(sample, random.Random(self.passes).sample(range(SIZE), SIZE))


class RememberingStream(Remembering, data.IterableDataset):
    def __next__(self):
        return sample(super().__next__())


class Buffered(data.IterableDataset):
    """It shuffles its files in place, and their samples through a buffer. Only then does it take its rank's part."""

    def __init__(self):
        self.files = [Path(str(number)) for number in range(SIZE)]

    def shuffled(self):
        random.shuffle(self.files)
        buffer = []
        for file in self.files:
            buffer.append(int(file.name))
            if len(buffer) > 3:
                yield buffer.pop(random.randrange(4))
        yield from buffer

    def __iter__(self):
        for number in itertools.islice(self.shuffled(), rank(), None, ranks()):
            yield {"id": number, "x": torch.rand(()).item()}


def generate():
    yield from map(sample, range(SIZE))


class Prefetcher:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


def hugging_face(folder, change=lambda stream: stream, name="parquet"):
    import datasets

    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0
    files = sorted(glob.glob(f"{folder}/{name}/*.parquet"))
    stream = datasets.IterableDataset.from_parquet(files, cache_dir=str(folder / "cache"))
    return change(stream.map(decode, remove_columns=["text"]))


def interleaved(stream):
    import datasets

    halves = [stream.filter(lambda record, rest=rest: record["id"] % 2 == rest) for rest in (0, 1)]
    return datasets.interleave_datasets(
        halves, [0.7, 0.3], seed=1, stopping_strategy="all_exhausted_without_replacement"
    )


def web_dataset(folder, **options):
    import webdataset

    urls = sorted(glob.glob(f"{folder}/tar/*.tar"))
    return webdataset.WebDataset(urls, shardshuffle=4, empty_check=False, **options).shuffle(5).map(decode)


def shards(folder, extension, **options):
    return rs.Shards(f"{folder}/{extension}/*", decode, cache=folder / "cache", **options)


def documents(record):
    return [number_of(record)] * 3


def unpack_rows(rows):
    numbers = torch.cat([row["input_ids"][row["labels"] >= 0][::2] for row in rows])
    return data.default_collate([sample(number) for number in numbers.tolist()])


def packed_shards(folder, workers):
    corpus = rs.Shards(f"{folder}/parquet/*", documents, cache=folder / "cache")
    return rs.Loader(rs.pack(corpus, 7), batch_size=1, collate_fn=unpack_rows, num_workers=workers)


def dynamic_shards(folder, workers):
    corpus = shards(folder, "jsonl.zst", length=lambda record: len(record["text"]))
    return rs.Loader(corpus, corpus.sampler(max_tokens=12, window=2), num_workers=workers)


def torchs(dataset, **options):
    return lambda folder, workers: data.DataLoader(dataset(folder), num_workers=workers, **{"batch_size": 2} | options)


def with_sampler(make):
    return lambda folder, workers: data.DataLoader(Numbers(), 2, sampler=make(), num_workers=workers)


def with_batches(make):
    return lambda folder, workers: data.DataLoader(Numbers(), batch_sampler=make(), num_workers=workers)


# Each makes a loader from the folder of `write_files` and a number of workers.
INDEXED = {
    "shuffled": torchs(lambda _: Numbers(), shuffle=True),
    "dynamic": with_batches(lambda: DistributedDynamicBatchSampler([1 + n % 5 for n in range(SIZE)], 8)),
    "weighted": with_sampler(lambda: data.WeightedRandomSampler(torch.arange(1.0, SIZE + 1), SIZE, replacement=False)),
    "distributed": with_sampler(lambda: data.DistributedSampler(Numbers(), ranks(), rank())),
    "in place": with_sampler(InPlace),
    "uneven": with_sampler(Uneven),
    "remembering": with_sampler(Remembering),
    "own part": torchs(lambda _: own_part(), shuffle=True),
    "buckets": with_batches(Buckets),
    "subclass": with_batches(lambda: Reversed(Numbers(), 2)),
    "tar": torchs(lambda folder: shards(folder, "tar"), shuffle=True),
    "parquet": torchs(lambda folder: shards(folder, "parquet", slice_bytes=1), shuffle=True),
    "dynamic shards": dynamic_shards,
    "packed shards": packed_shards,
    "mixture": torchs(lambda at: rs.ShardMixture([shards(at, "first"), shards(at, "second")], [1, 1]), shuffle=True),
}
STREAMS = {
    "plain": torchs(lambda _: Plain()),
    "sharing": torchs(lambda _: Sharing()),
    "stateful": torchs(lambda _: Stateful()),
    "forgetful": torchs(lambda _: Forgetful()),
    "remembering stream": torchs(lambda _: RememberingStream()),
    "buffered": torchs(lambda _: Buffered()),
    "counting": lambda folder, workers: rs.Loader(Counting(), batch_size=2, num_workers=workers),
    "generator": lambda folder, workers: rs.Loader(generate, batch_size=2, num_workers=workers),
    "prefetcher": lambda folder, workers: Prefetcher(
        data.DataLoader(Numbers(), 2, True, num_workers=workers and 1, persistent_workers=workers > 0)
    ),
    "hugging face": torchs(hugging_face),
    "shuffled hugging face": torchs(functools.partial(hugging_face, change=lambda s: s.shuffle(1, buffer_size=5))),
    "interleaved hugging face": torchs(functools.partial(hugging_face, change=interleaved)),
    "webdataset": torchs(web_dataset),
}
SOURCES = INDEXED | STREAMS


def loss(model, batch):
    errors = model(batch["x"].float()[:, None]) - 1
    metrics = {"ids": rs.Sum((2 ** batch["id"]).sum()), "count": rs.Sum(len(errors))}
    return rs.Output(errors.square().mean(), metrics=metrics, predictions=batch["id"])


def train(path, make_loader, run=None, stop_at=None, make_valid=None, **options):
    """Two epochs. Each `make_` function is given the number of steps that are done."""
    with toy.open_run(path, **run or {}) as opened:

        def watched(model, batch):
            if model.training and stop_at in ("every step", opened.progress.step + 1):
                opened.preempt()
            return loss(model, batch)

        done = opened.progress.step
        valid = make_valid(done) if make_valid else None
        defaults = {"epochs": 2, "micro_batches": max(2, ranks()), "valid": valid}
        opened.fit(nn.Linear(1, 1), watched, train=make_loader(done), **defaults | options)


def steps_of(path):
    """Each step's samples. No step may have one twice."""
    steps = toy.samples_by_step(path)
    assert list(map(len, steps)) == [count for _, count in rs.read(path).history("train/count")]
    return steps


def epochs_of(path):
    samples = [index for step in steps_of(path) for index in step]
    return [samples[first : first + SIZE] for first in range(0, len(samples), SIZE)]


def assert_each_sample_once(path, epochs=2):
    assert list(map(sorted, epochs_of(path))) == [EVERY_SAMPLE] * epochs
    assert rs.read(path).progress.epoch == epochs
