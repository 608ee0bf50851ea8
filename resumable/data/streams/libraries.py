"""What Hugging Face's streams, WebDataset's pipelines and wrapped `DataLoader`s need to be repeatable and shared out.

Neither package is imported unless the user's stream comes from it.
"""

import concurrent.futures
import contextlib
import itertools
import random
import re
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from resumable.data.own_attributes import parts_of
from resumable.errors import ResumableError
from resumable.samplers import derive_key

# NumPy gives a generator without a seed 128 random bits, while people choose small seeds.
_LARGEST_SEED = 2**64


def require_seeds(dataset: Any) -> None:
    """Refuse a Hugging Face stream in `dataset` that was shuffled or interleaved without a seed."""
    for _, part in parts_of(dataset):
        for stage in _hugging_face_stages(part):
            generator = getattr(stage, "generator", None)
            if isinstance(generator, np.random.Generator) and _is_unseeded(generator):
                raise ResumableError(
                    "The Hugging Face stream was shuffled or interleaved without a seed, so it has another order in "
                    "every process, and no resume could repeat it. Pass one, as in .shuffle(seed=run.seed).",
                    kind="unrepeatable_stream",
                )


def has_begun_reading(holder: Any) -> bool:
    """Whether `holder` keeps the iterator of a `DataLoader` as a public attribute, so that no seed reaches it now."""
    attributes = getattr(holder, "__dict__", {})
    return any(isinstance(value, _BaseDataLoaderIter) for name, value in attributes.items() if name != "_iterator")


def inner_loaders(dataset: Any) -> list[DataLoader[Any]]:
    """The `DataLoader`s inside a `dataset`, such as a prefetcher."""
    return [part for _, part in parts_of(dataset) if isinstance(part, DataLoader)]


def steady_inner_loaders(dataset: Any, workers: Sequence[int]) -> None:
    """Make the random numbers of the loaders in a `dataset` repeatable. Each gets its count from `workers`."""
    for loader, count in zip(inner_loaders(dataset), workers, strict=False):
        # Persistent workers would carry their numbers from one epoch to the next.
        vars(loader).update(num_workers=count, persistent_workers=False, _iterator=None)
        vars(loader).update({"prefetch_factor": loader.prefetch_factor or 2} if count else {"timeout": 0})


def require_idle_workers(dataset: Any) -> None:
    """Refuse a `dataset` with a `DataLoader` inside whose workers have been started for good."""
    for part in inner_loaders(dataset):
        if has_begun_reading(part):
            raise ResumableError(
                f"The {type(part).__name__} inside the stream has begun to read before the run could seed it. "
                "Give that loader to the run itself, or use a plain DataLoader.",
                kind="unrepeatable_stream",
            )


def is_known(dataset: Any) -> bool:
    """Whether `dataset` is a library's stream, whose order never depends on the global generators."""
    return _is_hugging_face(dataset) or isinstance(dataset, getattr(sys.modules.get("webdataset"), "DataPipeline", ()))


def has_useful_state(dataset: Any) -> bool:
    """Whether `dataset` has a state of its own that is not known to be incomplete."""
    if not (hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")):
        return False
    # Its state leaves out what the buffer holds.
    return not any(type(stage).__name__.startswith("BufferShuffled") for stage in _hugging_face_stages(dataset))


def can_split(dataset: Any, ranks: int, workers: int) -> bool:
    """Whether `prepare` can give each of so many `ranks`, with so many `workers`, its own files of a `dataset`."""
    if _is_hugging_face(dataset):
        # Split by files, these would take and skip other samples, and a validation set might leak into training.
        is_cut = any(type(stage).__name__.startswith(("Take", "Skip")) for stage in _hugging_face_stages(dataset))
        return not is_cut and dataset.num_shards % ranks == 0
    pipelines = _pipelines(dataset)
    return bool(pipelines) and all(
        any(map(_is_stand_in, pipeline)) and len(getattr(pipeline[0], "urls", ())) >= ranks * max(workers, 1)
        for pipeline in pipelines
    )


def prepare(dataset: Any, key: int, split: tuple[int, int] | None, ignores_ranks: bool) -> Any:
    """Return the stream to read for one epoch. WebDataset's pipelines are changed in place.

    Args:
        dataset: The user's.
        key: For the epoch's order. It is the same on all ranks and workers.
        split: The rank and the number of ranks, if the files are to be shared out.
        ignores_ranks: Whether to switch off a pipeline's own `split_by_node`.
    """
    for number, pipeline in enumerate(_pipelines(dataset)):
        for place, stage in enumerate(pipeline):
            pipeline[place] = _keyed_stage(stage, derive_key(key, number, place) >> 33, split, ignores_ranks)
    if not (split and _is_hugging_face(dataset)):
        return dataset
    from datasets.distributed import split_dataset_by_node

    share = split_dataset_by_node(dataset, *split)
    share.set_epoch(dataset.epoch)
    return share


def maps_in_threads(dataset: Any) -> bool:
    """Whether a Hugging Face stream in `dataset` calls the user's functions from threads, to shuffle or interleave."""
    stages = [stage for _, part in parts_of(dataset) for stage in _hugging_face_stages(part)]
    threaded = [stage for stage in stages if re.search("Cycling|InterleavedShards", type(stage).__name__)]
    return any(hasattr(inner, "function") for stage in threaded for inner in _stages_from(stage))


@contextlib.contextmanager
def without_threads() -> Iterator[None]:
    """Make Hugging Face's streams do that work in this thread. Others would draw random numbers in no fixed order."""
    module: Any = sys.modules["datasets.iterable_dataset"]
    futures = types.SimpleNamespace(**{**vars(concurrent.futures), "ThreadPoolExecutor": _InThisThread})
    module.concurrent = types.SimpleNamespace(futures=futures)
    try:
        yield
    finally:
        module.concurrent = concurrent


class _InThisThread(concurrent.futures.Executor):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        future.set_result(function(*arguments, **options))
        return future


def _is_hugging_face(dataset: Any) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def _hugging_face_stages(dataset: Any) -> Iterator[Any]:
    return _stages_from(dataset._ex_iterable) if _is_hugging_face(dataset) else iter(())


def _stages_from(last: Any) -> Iterator[Any]:
    pending = [last]
    while pending:
        stage = pending.pop()
        yield stage
        pending += getattr(stage, "ex_iterables", [])
        pending += [stage.ex_iterable] if hasattr(stage, "ex_iterable") else []


def _is_unseeded(generator: np.random.Generator) -> bool:
    entropy = getattr(generator.bit_generator.seed_seq, "entropy", 0)
    return isinstance(entropy, int) and entropy >= _LARGEST_SEED


def _pipelines(dataset: Any) -> list[list[Any]]:
    """The stages of each of WebDataset's pipelines in a stream."""
    pipeline_class = getattr(sys.modules.get("webdataset"), "DataPipeline", ())
    return [part.pipeline for _, part in parts_of(dataset) if isinstance(part, pipeline_class)]


def _keyed_stage(stage: Any, seed: int, split: tuple[int, int] | None, ignores_ranks: bool) -> Any:
    """By default WebDataset seeds its stages from the clock, and refuses to run on several ranks."""
    from webdataset import filters, shardlists

    if _is_stand_in(stage) or (ignores_ranks and stage is shardlists.split_by_node):
        return _RanksShare(*split or (0, 1))
    if isinstance(stage, filters.FilterFunction) and stage.f is filters._shuffle:
        return filters.shuffle(*stage.args[:2], **{**stage.kw, "seed": None, "rng": random.Random(seed)})
    if isinstance(stage, filters.detshuffle | shardlists.ResampledShards):
        vars(stage).update(seed=seed, epoch=-1, deterministic=True)
    elif isinstance(stage, shardlists.SimpleShardList) and stage.seed is not None:
        stage.seed = seed
    return stage


def _is_stand_in(stage: Any) -> bool:
    """Whether it marks the place at which a pipeline would be split among the ranks."""
    return isinstance(stage, _RanksShare) or stage is sys.modules["webdataset"].single_node_only


class _RanksShare:
    def __init__(self, rank: int, ranks: int) -> None:
        self._rank = rank
        self._ranks = ranks

    def __call__(self, shards: Iterator[Any]) -> Iterator[Any]:
        return itertools.islice(shards, self._rank, None, self._ranks)
