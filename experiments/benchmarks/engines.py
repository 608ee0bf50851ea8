"""The engines' step time on the language model, and each rank's peak memory around sharded bundles."""

import functools
import itertools
import os
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

import resumable as rs
from experiments import language_model
from experiments.benchmarks.timing import apart, peak_mb, show
from experiments.benchmarks.trainers import adamw
from samplers import DistributedDynamicBatchSampler

ENGINES: dict[str, Any] = {"ddp": "ddp", "elastic": "elastic", "fsdp": "fsdp"}
ENGINES |= {f"zero{stage}": rs.DeepSpeed(stage=stage) for stage in (2, 3)}
WARM_UP, STEPS, ROUNDS = 2, 6, 9


def time_on_rank(scratch: str, width: int, layers: int) -> dict[str, float]:
    passages = language_model.read_passages(None, 128)
    sampler = DistributedDynamicBatchSampler([len(passage) for passage in passages], 1024)
    seconds: dict[str, list[float]] = {name: [] for name in ENGINES}
    for number, (name, engine) in itertools.product(range(ROUNDS), ENGINES.items()):
        with rs.Run(f"{scratch}/{name}-{number}", engine=engine, verbose=False) as run:
            model, _ = run.prepare(language_model.LanguageModel(width, layers, 128, 0.1), adamw)
            train, marks = rs.Loader(passages, sampler, collate_fn=language_model.collate), []
            for step in run.steps(train, uniform=True, max_steps=WARM_UP + STEPS, micro_batches=4):
                for batch in step:
                    step.backward(language_model.loss(model, batch))
                step.update(clip_norm=1.0)
                marks.append(time.perf_counter())
            seconds[name].append((marks[-1] - marks[WARM_UP - 1]) / STEPS)
    return {name: statistics.median(each) for name, each in seconds.items()}


class Stack(nn.Module):
    """100 million parameters: 1.2 GB with Adam's moments."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(1024, 1024, device="meta") for _ in range(96))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            hidden = hidden + layer(hidden) / 10
        return hidden


def memory_on_rank(folder: str, engine: str) -> float:
    """The first launch takes a step and saves. The second loads."""
    small_buckets = {"zero_optimization": {"reduce_bucket_size": 4_000_000, "stage3_prefetch_bucket_size": 4_000_000}}
    chosen = rs.DeepSpeed(stage=3, config=small_buckets) if engine == "zero3" else engine
    with rs.Run(folder, engine=chosen, resume=True, verbose=False) as run:
        empty = peak_mb()
        model, _ = run.prepare(Stack, adamw)
        for step in run.steps(rs.Loader(torch.ones(4, 1024), batch_size=1), max_steps=1):
            for batch in step:
                step.backward(model(batch).mean())
            step.update()
            peak_mb()
        return peak_mb() - empty


def engines(scratch: Path) -> None:
    for width, layers in (64, 2), (192, 3):
        figures = apart(time_on_rank, scratch / str(width), width, layers, ranks=2)[0]
        show(f"A step of the language model on 2 ranks: width {width}, {layers} layers", figures)


def memory(scratch: Path) -> None:
    # glibc would otherwise keep freed blocks, and the figures would show the past.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": "65536"}
    for engine, ranks in itertools.product(["fsdp", "zero3"], [1, 2, 4]):
        launch = functools.partial(
            apart, memory_on_rank, scratch / f"{engine}-{ranks}", engine, ranks=ranks, env=environment
        )
        show(
            f"The largest peak of {ranks} rank(s), {engine}",
            {"saving": max(launch()), "building and loading": max(launch())},
            "MB",
        )
