"""The engines' step time beside plain loops, and each rank's peak memory around sharded bundles."""

import functools
import itertools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import resumable as rs
from experiments import language_model
from experiments.benchmarks.timing import apart, medians, peak_mb, show
from experiments.benchmarks.trainers import adamw
from samplers import DistributedDynamicBatchSampler

ENGINES: dict[str, Any] = {"ddp": "ddp", "elastic": "elastic", "fsdp": "fsdp"}
ENGINES |= {f"zero{stage}": rs.DeepSpeed(stage=stage) for stage in (2, 3)}
WARM_UP, STEPS, ROUNDS = 2, 6, 7
MICRO_BATCHES = 4
CLIP_NORM = 1.0
_RUN_NUMBERS = itertools.count()

Build = Callable[[], nn.Module]
Steps = list[list[list[bytes]]]  # For each step, the passages in each of this rank's micro-batches.


def loader(passages: list[bytes], collate: Callable[[list[bytes]], Any]) -> rs.Loader:
    sampler = DistributedDynamicBatchSampler([len(passage) for passage in passages], 1024)
    return rs.Loader(passages, sampler, collate_fn=collate)


def steps_of_a_run(folder: str, passages: list[bytes]) -> Steps:
    """The batches that a run gives this rank, for the plain loops to train on."""
    steps: Steps = []
    with rs.Run(folder, verbose=False) as run:
        model, _ = run.prepare(nn.Linear(1, 1), adamw)
        train = loader(passages, list)
        for step in run.steps(train, max_steps=WARM_UP + STEPS, micro_batches=MICRO_BATCHES):
            steps.append([])
            for batch in step:
                steps[-1].append(batch)
                step.backward(model(torch.ones(1)).sum())
            step.update()
    return steps


def seconds_per_step(marks: list[float]) -> float:
    return (marks[-1] - marks[WARM_UP - 1]) / STEPS


def ours(scratch: str, engine: Any, build: Build, passages: list[bytes]) -> float:
    marks = []
    with rs.Run(f"{scratch}/{next(_RUN_NUMBERS)}", engine=engine, verbose=False) as run:
        model, _ = run.prepare(build(), adamw)
        train = loader(passages, language_model.collate)
        for step in run.steps(train, uniform=True, max_steps=WARM_UP + STEPS, micro_batches=MICRO_BATCHES):
            for batch in step:
                step.backward(language_model.loss(model, batch))
            step.update(clip_norm=CLIP_NORM)
            marks.append(time.perf_counter())
    return seconds_per_step(marks)


def plain_fsdp(build: Build, steps: Steps) -> float:
    model: Any = build()
    for block in model.blocks:
        fully_shard(block)
    fully_shard(model)
    optimizer = adamw(model)
    marks = []
    for micro_batches in steps:
        for passages in micro_batches:
            loss: Any = language_model.loss(model, language_model.collate(passages)).loss
            (loss / len(micro_batches)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM)
        optimizer.step()
        optimizer.zero_grad()
        marks.append(time.perf_counter())
    return seconds_per_step(marks)


def plain_zero(stage: int, build: Build, steps: Steps) -> float:
    import deepspeed

    model = build()
    bucket = sum(parameter.numel() for parameter in model.parameters())  # As ours. The default is allocated in full.
    config = {
        "zero_optimization": {"stage": stage, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket},
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": len(steps[0]),
        "gradient_clipping": CLIP_NORM,
    }
    linear = nn.functional.linear
    engine = deepspeed.initialize(model=model, optimizer=adamw(model), config=config)[0]
    marks = []
    for micro_batches in steps:
        for passages in micro_batches:
            engine.backward(language_model.loss(engine, language_model.collate(passages)).loss)
            engine.step()
        marks.append(time.perf_counter())
    nn.functional.linear = linear  # Stage 3 puts in its own for good.
    return seconds_per_step(marks)


def time_on_rank(scratch: str, width: int, layers: int) -> dict[str, float]:
    torch.distributed.init_process_group("gloo")
    torch.use_deterministic_algorithms(True)  # As in a run.
    passages = language_model.read_passages(None, 128)
    build = functools.partial(language_model.LanguageModel, width, layers, 128, 0.1)
    steps = steps_of_a_run(f"{scratch}/batches", passages)
    contenders = {name: functools.partial(ours, scratch, engine, build, passages) for name, engine in ENGINES.items()}
    contenders["plain fsdp"] = functools.partial(plain_fsdp, build, steps)
    # They come after ours, which has set DeepSpeed up: so both sum over gloo.
    contenders |= {f"plain zero{stage}": functools.partial(plain_zero, stage, build, steps) for stage in (2, 3)}
    return medians(contenders, ROUNDS)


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
        title = f"A step of the language model on 2 ranks: width {width}, {layers} layers"
        show(title, {name: figures[name] for name in ENGINES})
        for name in "fsdp", "zero2", "zero3":
            show(f"{title}, against a plain loop", {each: figures[each] for each in (name, f"plain {name}")})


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
