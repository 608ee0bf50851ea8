"""The engines' step time on the language model, and each rank's peak memory around sharded bundles. Linux only.

python -m experiments.benchmarks.engines [time] [memory]
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

import resumable as rs
from experiments import language_model
from samplers import DistributedDynamicBatchSampler

ENGINES: dict[str, Any] = {"ddp": "ddp", "elastic": "elastic", "fsdp": "fsdp"}
ENGINES |= {f"zero{stage}": rs.DeepSpeed(stage=stage) for stage in (2, 3)}
WARM_UP, STEPS, ROUNDS = 2, 6, 9


def time_on_rank(scratch: Path, width: str, layers: str) -> dict[str, float]:
    passages = language_model.read_passages(None, 128)
    sampler = DistributedDynamicBatchSampler([len(passage) for passage in passages], 1024)
    seconds: dict[str, list[float]] = {name: [] for name in ENGINES}
    for number, (name, engine) in itertools.product(range(ROUNDS), ENGINES.items()):
        with rs.Run(scratch / f"{name}-{number}", engine=engine, verbose=False) as run:
            model, _ = run.prepare(language_model.LanguageModel(int(width), int(layers), 128, 0.1), adamw)
            train, marks = rs.Loader(passages, sampler, collate_fn=language_model.collate), []
            for step in run.steps(train, uniform=True, max_steps=WARM_UP + STEPS, micro_batches=4):
                for batch in step:
                    step.backward(language_model.loss(model, batch))
                step.update(clip_norm=1.0)
                marks.append(time.perf_counter())
            seconds[name].append((marks[-1] - marks[WARM_UP - 1]) / STEPS)
    return {f"{name}, ms": 1000 * statistics.median(each) for name, each in seconds.items()}


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters())


class Stack(nn.Module):
    """100 million parameters: 1.2 GB with Adam's moments."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(1024, 1024, device="meta") for _ in range(96))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            hidden = hidden + layer(hidden) / 10
        return hidden


def peak_since_last_call() -> float:
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    Path("/proc/self/clear_refs").write_text("5")
    return peak * 1024 / 1e6


def memory_on_rank(scratch: Path, engine: str) -> dict[str, float]:
    """The first launch takes a step and saves. The second loads."""
    small_buckets = {"zero_optimization": {"reduce_bucket_size": 4_000_000, "stage3_prefetch_bucket_size": 4_000_000}}
    chosen = rs.DeepSpeed(stage=3, config=small_buckets) if engine == "zero3" else engine
    with rs.Run(scratch / "run", engine=chosen, resume=True, verbose=False) as run:
        is_resumed, empty = run.progress.step > 0, peak_since_last_call()
        model, _ = run.prepare(Stack, adamw)
        for step in run.steps(rs.Loader(torch.ones(4, 1024), batch_size=1), max_steps=1):
            for batch in step:
                step.backward(model(batch).mean())
            step.update()
            peak_since_last_call()
        return {f"{'building and loading' if is_resumed else 'saving'}, MB": peak_since_last_call() - empty}


def launch(ranks: int, *words: Any) -> str:
    """The largest figure of any rank."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, f"--nproc-per-node={ranks}", "-m", __spec__.name, "--on-rank", *map(str, words)]
    # glibc would otherwise keep freed blocks, and the figures would show the past.
    environment = (
        os.environ | {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": "65536"} if words[0] == "memory" else None
    )
    text = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    results = [json.loads(line) for line in text.splitlines() if line.startswith("{")]
    return "; ".join(f"{name}: {max(result[name] for result in results):.0f}" for name in results[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", default=["time", "memory"])
    parser.add_argument("--on-rank", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.on_rank:
        group, scratch, *rest = args.on_rank
        result = (time_on_rank if group == "time" else memory_on_rank)(Path(scratch), *rest)
        sys.stdout.write(json.dumps(result) + "\n")
        return
    for width, layers in [(64, 2), (192, 3)] if "time" in args.groups else ():
        with tempfile.TemporaryDirectory(dir=".") as scratch:
            print(f"Width {width}, {layers} layers, 2 ranks. {launch(2, 'time', scratch, width, layers)}")
    for engine, ranks in itertools.product(["fsdp", "zero3"], [1, 2, 4]) if "memory" in args.groups else ():
        with tempfile.TemporaryDirectory(dir=".") as scratch:
            print(f"{engine}, {ranks} ranks.", *(launch(ranks, "memory", scratch, engine) for _ in range(2)))


if __name__ == "__main__":
    main()
