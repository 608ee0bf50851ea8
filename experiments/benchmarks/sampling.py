"""Seeking into an epoch, the rate of sampling, and planning dynamic batches."""

import functools
import gc
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from torch.utils.data import DataLoader

from experiments.benchmarks.timing import SLOW_PEER, apart, in_turns, medians, peak_mb, show, timed
from samplers import DistributedDynamicBatchSampler, StatefulDistributedSampler

BATCH, BUDGET = 32, 20_000
# Each of these sets up untimed, and returns the work that gives the batches from step `done` on.
Resume = Callable[[], Iterable[Any]]


def ours(size: int, done: int) -> Resume:
    def resume() -> Iterable[Any]:
        sampler = StatefulDistributedSampler(range(size), BATCH)
        sampler.load_state_dict(sampler.state_dict() | {"cur_step": done})
        return DataLoader(range(size), batch_sampler=sampler, collate_fn=list)  # type: ignore[arg-type]

    return resume


def torchdata(size: int, done: int) -> Resume:
    from torchdata.stateful_dataloader import StatefulDataLoader, sampler

    def loader(size: int) -> Any:
        order = sampler.StatefulDistributedSampler(range(size), num_replicas=1, rank=0)
        return StatefulDataLoader(range(size), BATCH, sampler=order, collate_fn=list)

    def moved(state: Any) -> Any:
        """Its counters of batches and of samples, as they would be at `done`."""
        if isinstance(state, dict):
            return {key: item * done if "yielded" in key else moved(item) for key, item in state.items()}
        return state

    small = loader(1000)
    next(iter(small))
    state = moved(small.state_dict())

    def resume() -> Iterable[Any]:
        resumed = loader(size)
        resumed.load_state_dict(state)
        return resumed

    return resume


def accelerate(size: int, done: int) -> Resume:
    from accelerate import Accelerator

    accelerator, data = Accelerator(cpu=True), range(size)
    loader: Any = functools.partial(DataLoader, data, BATCH, shuffle=True, collate_fn=list)  # type: ignore[arg-type]
    return lambda: accelerator.skip_first_batches(accelerator.prepare(loader()), done)


def grain(size: int, done: int) -> Resume:
    import grain

    def resume() -> Iterable[Any]:
        batches = grain.MapDataset.range(size).shuffle(seed=0).batch(BATCH, batch_fn=list)
        # Its advice for data in memory.
        iterator = iter(batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)))
        iterator.set_state({"next_index": done})
        return iterator

    return resume


SEEKERS = {"resumable": ours, "Grain": grain, "torchdata": torchdata, "Accelerate": accelerate}


def first_batch(name: str, size: int) -> tuple[float, float]:
    """Seconds, and megabytes."""
    next(iter(SEEKERS[name](1000, 1)()))  # Imports are no part of it.
    resume = SEEKERS[name](size, size * 9 // 10 // BATCH)
    peak_mb()
    before = peak_mb()
    return timed(lambda: next(iter(resume()))), peak_mb() - before


def seek(scratch: Path) -> None:
    for size, names in (10**8, list(SEEKERS)), (10**10, ["resumable"]):
        results = in_turns({name: functools.partial(apart, first_batch, name, size) for name in names}, 3, SLOW_PEER)
        for column, (what, unit) in enumerate([("The first batch", "ms"), ("Memory for it", "MB")]):
            figures = {name: statistics.median(ranks[0][column] for ranks in each) for name, each in results.items()}
            show(f"{what}, 90% into {size:,} samples", figures, unit)

    def sample(name: str) -> float:
        return timed(list, itertools.islice(SEEKERS[name](10**8, 0)(), 10**6 // BATCH))

    show(
        "Sampling a million of 100 million",
        medians({n: functools.partial(sample, n) for n in ("resumable", "Grain")}, 3),
    )


def dynamic(lengths: Any) -> Callable[[], list[Any]]:
    return lambda: list(DistributedDynamicBatchSampler(lengths, BUDGET))


def speechbrain(lengths: Any) -> Callable[[], list[Any]]:
    # It imports torchaudio, which its sampler does not use and which does not load beside a CPU build of torch.
    sys.modules["torchaudio"] = mock.MagicMock(__version__="2.11", __spec__=mock.Mock())
    from speechbrain.dataio.sampler import DynamicBatchSampler

    listed = lengths.tolist()
    return lambda: list(DynamicBatchSampler(listed, BUDGET, num_buckets=100, lengths_list=listed, shuffle=True))


def lhotse(lengths: Any) -> Callable[[], list[Any]]:
    from lhotse import CutSet, MonoCut
    from lhotse.dataset import DynamicBucketingSampler

    cuts = CutSet.from_cuts([MonoCut(str(i), 0, length / 100, 0) for i, length in enumerate(lengths.tolist())])
    sampler = functools.partial(DynamicBucketingSampler, cuts, max_duration=BUDGET / 100, num_buckets=30, shuffle=True)
    return lambda: [[int(cut.id) for cut in batch] for batch in sampler()]


PLANNERS = {"resumable": dynamic, "SpeechBrain, 100 buckets": speechbrain, "Lhotse, 30 buckets": lhotse}


def plan(name: str, count: int) -> tuple[float, float, int]:
    """Seconds, percent of padding, and batches over the budget."""
    lengths = np.random.default_rng(0).lognormal(6, 0.7, count).clip(50, 3000).astype(int)
    list(DistributedDynamicBatchSampler([1], 1))  # Imports are no part of it.
    work = PLANNERS[name](lengths)
    gc.collect()  # Or the first contender to make many objects would pay for scanning torch's.
    began, batches = time.perf_counter(), work()
    seconds, padded = time.perf_counter() - began, np.array([len(batch) * lengths[batch].max() for batch in batches])
    assert sum(map(len, batches)) == count
    return seconds, 100 * (1 - lengths.sum() / padded.sum()), int((padded > BUDGET).sum())


def batches(scratch: Path) -> None:
    for count, names in (10**6, list(PLANNERS)), (10**7, ["resumable"]):
        results = in_turns({name: functools.partial(apart, plan, name, count) for name in names}, 3, SLOW_PEER)
        for column, (what, unit) in enumerate([("An epoch", "ms"), ("Padding", "%"), ("Over the budget", "")]):
            figures = {name: statistics.median(ranks[0][column] for ranks in each) for name, each in results.items()}
            show(f"{what}: dynamic batches for {count:,} lengths", figures, unit)
