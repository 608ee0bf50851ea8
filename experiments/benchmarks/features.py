"""What each feature costs, beside plain torch where that has a counterpart.

python -m experiments.benchmarks.costs [steps] [samplers] [bundles] [reading]
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import resumable as rs
from samplers import DistributedDynamicBatchSampler, StatefulDistributedSampler


def compare(title: str, contenders: dict[str, Callable[[], Any]], per: int = 1, rounds: int = 5) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            began = time.perf_counter()
            work()
            seconds[name].append((time.perf_counter() - began) / per)
    print(f"{title}: " + ", ".join(f"{name} {1000 * statistics.median(s):.4g} ms" for name, s in seconds.items()))


def mlp(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(16, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))


def loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    return F.mse_loss(model(batch[0]), batch[1])


def bare_loop(width: int, data: TensorDataset, batch_size: int) -> None:
    model = mlp(width)
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in DataLoader(data, batch_size, shuffle=True):
        optimizer.zero_grad()
        loss(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def our_loop(scratch: Path, width: int, data: TensorDataset, batch_size: int) -> Path:
    with rs.Run(tempfile.mkdtemp(dir=scratch), verbose=False, device="cpu") as run:
        run.fit(mlp(width), loss, train=rs.Loader(data, batch_size=batch_size), clip_norm=1.0)
    return run.path


def noise(samples: int) -> TensorDataset:
    return TensorDataset(torch.randn(samples, 16), torch.randn(samples, 1))


def steps(scratch: Path) -> None:
    for width, batch_size, count in (32, 8, 3000), (1024, 256, 200):
        job = width, noise(batch_size * count), batch_size
        bare, ours = partial(bare_loop, *job), partial(our_loop, scratch, *job)
        compare(f"A step of an MLP of width {width}, batch {batch_size}", {"bare loop": bare, "fit": ours}, per=count)
    data, model = noise(64_000), mlp(256)

    @torch.no_grad()
    def bare_validation() -> float:
        return sum(loss(model, batch).item() for batch in DataLoader(data, 64))

    with rs.Run(scratch / "validation", device="cpu") as run:
        validate = partial(run.validate, model, loss, rs.Loader(data, batch_size=64))
        compare("Validating 64,000 samples", {"bare loop": bare_validation, "validate": validate})


def samplers(scratch: Path) -> None:
    def seek(size: int) -> None:
        sampler = StatefulDistributedSampler(range(size), 32)
        sampler.set_epoch(3, len(sampler) * 9 // 10)
        next(iter(sampler))

    def plan(lengths: Any) -> list[list[int]]:
        return list(DistributedDynamicBatchSampler(lengths, 20_000))

    compare("First batch, 90% into an epoch", {f"10^{power} samples": partial(seek, 10**power) for power in (4, 8, 10)})
    for count in 10**6, 10**7:
        lengths = np.random.default_rng(0).lognormal(6, 0.7, count).clip(50, 3000).astype(int)
        padding = 1 - lengths.sum() / sum(len(batch) * lengths[batch].max() for batch in plan(lengths))
        compare(f"Dynamic batches for {count:,} lengths, {padding:.1%} padding", {"": partial(plan, lengths)}, rounds=3)


def bundles(scratch: Path) -> None:
    # Each save goes to a new place, as one that overwrote the last would not be safe against a kill.
    numbers, newest = itertools.count(), dict[str, Path]()

    def torch_save(state: Any) -> None:
        newest["torch"] = scratch / f"{next(numbers)}.pt"
        with newest["torch"].open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())

    def torch_load(into: dict[str, Tensor]) -> None:
        for name, tensor in torch.load(newest["torch"]).items():
            into[name].copy_(tensor)

    def our_save(state: Any) -> None:
        newest["ours"] = scratch / str(next(numbers))
        rs.bundle.save(newest["ours"], state)

    def our_load(into: Any) -> None:
        rs.bundle.load(newest["ours"], into)

    for count, size in (375, 10**6), (50_000, 16):
        state = {str(number): torch.rand(size) for number in range(count)}
        what = f"{count:,} tensors, {count * size * 4 / 1e6:,.0f} MB"
        for verb, theirs, ours in ("Saving", torch_save, our_save), ("Loading", torch_load, our_load):
            compare(f"{verb} {what}", {"torch": partial(theirs, state), "bundle": partial(ours, state)}, rounds=3)


def reading(scratch: Path) -> None:
    path = our_loop(scratch, 1, noise(50_000), 1)
    command = partial(subprocess.run, check=True, capture_output=True)
    readers = {name: partial(command, [sys.executable, "-m", "resumable", name, path]) for name in ("status", "verify")}
    compare("A run of 50,000 steps", {**readers, "history": lambda: rs.read(path).history("train/loss")})


def main() -> None:
    known = {group.__name__: group for group in (steps, samplers, bundles, reading)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", default=list(known))
    for name in parser.parse_args().groups:
        with tempfile.TemporaryDirectory(dir=".") as scratch:  # Not /tmp, which may be memory.
            known[name](Path(scratch))


if __name__ == "__main__":
    main()
