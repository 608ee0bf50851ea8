"""Every feature through the interface that users call, on an input and on ten times that."""

import functools
import itertools
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

import resumable as rs
from experiments.benchmarks.steps import mlp, noise, squared_error
from experiments.benchmarks.timing import apart, medians, timed

# Each case sets up for a size, and gives the work to time by name.
Works = dict[str, Callable[[], Any]]


def command(*words: Any, exits: int = 0) -> Callable[[], Any]:
    def run() -> None:
        job = subprocess.run([sys.executable, "-m", "resumable", *map(str, words)], capture_output=True)
        assert job.returncode == exits, job.stderr

    return run


def new_folders(scratch: Path) -> Iterator[Path]:
    return (scratch / str(number) for number in itertools.count())


def validation(scratch: Path, samples: int) -> Works:
    data, model, folders = noise(samples), mlp(256), new_folders(scratch)

    def ours() -> None:
        with rs.Run(next(folders), device="cpu") as run:
            run.validate(model, squared_error, rs.Loader(data, batch_size=64))

    plain = torch.no_grad()(lambda: sum(squared_error(model, batch).item() for batch in DataLoader(data, 64)))
    return {"validate": ours, "a bare validation loop": plain}


def small_tensors(scratch: Path, tensors: int) -> Works:
    state, folders = {f"layer.{number}": torch.rand(16) for number in range(tensors)}, new_folders(scratch)
    rs.bundle.save(scratch / "bundle", state)
    with rs.Run(run := scratch / "run", device="cpu", verbose=False) as opened:
        opened.prepare(nn.ModuleList(nn.Linear(4, 4) for _ in range(tensors // 2)))
        list(opened.steps(rs.Loader(range(2), batch_size=1), save_every=1))
    return {
        "bundle.save": lambda: rs.bundle.save(next(folders), state),
        "torch.save, not durable": lambda: torch.save(state, scratch / "file"),
        "bundle.load": lambda: rs.bundle.load(scratch / "bundle"),
        "torch.load": lambda: torch.load(scratch / "file"),
        "a load of a run's weights": lambda: rs.read(run).weights(2),
        "the mean of two bundles": lambda: rs.read(run).weights([1, 2]),
    }


def train_stack(path: Any, layers: int, **options: Any) -> None:
    with rs.Run(path, device="cpu", resume=True, verbose=False, **options) as run:
        model = nn.Sequential(*(nn.Linear(500, 500) for _ in range(layers)))
        data = rs.Loader(torch.randn(3, 500), batch_size=1)
        run.fit(model, lambda model, batch: model(batch).square().mean(), train=data, save_every=1, keep_last=3)


def weights(scratch: Path, megabytes: int) -> Works:
    run, folders = scratch / "run", new_folders(scratch)
    train_stack(run, megabytes)
    train_stack(scratch / "other", megabytes, seed=1)
    return {
        "export": command("export", run, scratch / "file", "--force"),
        "export --average 3": command("export", run, scratch / "file", "--force", "--average=3", "--which=last"),
        "verify": command("verify", run),
        "diff, with every tensor different": command("diff", run, scratch / "other", exits=1),
        "fork": lambda: command("fork", run, next(folders))(),
    }


def bundles(scratch: Path, count: int) -> Works:
    data, folders = rs.Loader(torch.randn(64, 2), batch_size=4), new_folders(scratch)

    def train(path: Path, max_steps: int) -> None:
        with rs.Run(path, device="cpu", resume=True, verbose=False) as opened:
            options: dict[str, Any] = {"max_steps": max_steps, "save_every": 1, "keep_last": count}
            opened.fit(nn.Linear(2, 1), lambda model, batch: model(batch).square().mean(), train=data, **options)

    train(run := scratch / "run", count)
    shutil.copytree(run, scratch / "copy")
    shutil.copytree(run, scratch / "resumed")
    more = itertools.count(count + 1)
    return {
        "status": command("status", run),
        "verify": command("verify", run),
        "diff": command("diff", run, scratch / "copy"),
        "export": command("export", run, scratch / "file", "--force"),
        "fork": lambda: rs.fork(run, next(folders)),
        "choose all, and their mean": lambda: rs.read(run).weights(rs.read(run).choose(count, "last")),
        "a resume for one more step": lambda: train(scratch / "resumed", next(more)),
    }


def object_store(scratch: Path, megabytes: int) -> Works:
    """Needs an S3 server of your own, as in BENCH_URL=s3://bucket/scratch with the usual AWS_ variables."""
    state, url = (
        {str(number): torch.rand(250_000) for number in range(megabytes)},
        f"{os.environ['BENCH_URL']}/{scratch.name}",
    )
    return {
        "bundle.save to S3": lambda: rs.bundle.save(url, state),
        "bundle.load from S3": lambda: rs.bundle.load(url, state),
    }


def thousand_samples() -> rs.Loader:
    return rs.Loader(torch.zeros(1000), batch_size=1)


def log_steps(path: Path, max_steps: int) -> None:
    """The steps have no model, so that a million take about a minute."""
    with rs.Run(path, resume=True, verbose=False) as opened:
        for step in opened.steps(thousand_samples(), max_steps=max_steps):
            for name in "error", "acc", "rate":
                step.log(name, 1 / step.number)


def ledger(scratch: Path, steps: int) -> Works:
    run, data, folders = scratch / "run", thousand_samples(), new_folders(scratch)
    # The twin's steps are the same, but for their times. Another process takes them meanwhile.
    with ThreadPoolExecutor() as pool:
        twin = pool.submit(apart, log_steps, scratch / "twin", steps)
        log_steps(run, steps - 100)
        log_steps(run, steps)
        twin.result()
    rs.fork(run, scratch / "copy")
    more = itertools.count(steps + 1)
    again = f"import sys, {__name__} as features; features.log_steps(sys.argv[1], {steps})"
    return {
        "status": command("status", run),
        "report": command("report", run, "--metric=train/error"),
        "history": lambda: rs.read(run).history("train/error"),
        "histories of all 3 metrics": lambda: rs.read(run).histories(),
        "tags": lambda: rs.read(run).tags,
        "verify": command("verify", run),
        "diff of two runs with the same steps": command("diff", run, scratch / "twin"),
        "fork, with the steps in one start": lambda: rs.fork(scratch / "twin", next(folders)),
        "fork, with most in an earlier one": lambda: rs.fork(run, next(folders)),
        "replay of the last step": lambda: rs.replay(run, steps, data),
        "a resume for one more step": lambda: log_steps(scratch / "copy", next(more)),
        "reproduce the last 100 steps": command("reproduce", run, "--", sys.executable, "-c", again, "{out}"),
    }


def study(scratch: Path, runs: int) -> Works:
    for number in range(runs):
        with rs.Run(
            scratch / "runs" / str(number), seed=number // 2, config={"wide": number % 2}, verbose=False
        ) as run:
            data = rs.Loader(noise(800), batch_size=8)
            run.fit(mlp(8 + 8 * (number % 2)), squared_error, train=data, valid=data)
    folders = sorted(scratch.glob("runs/*"))
    return {
        "report": command("report", *folders),
        "report as HTML": command("report", *folders, "--output", scratch / "page.html"),
    }


def check(scratch: Path, steps: int) -> Works:
    script = [sys.executable, "-m", "experiments.language_model", "--resume", "--max-tokens=256"]

    def train(out: Path) -> None:
        subprocess.run([*script, f"--out={out}", f"--max-steps={steps}"], capture_output=True, check=True)

    train(scratch / "run")
    folders = new_folders(scratch)
    again = [*script, "--out={out}", f"--max-steps={steps}"]
    return {
        "check": command("check", f"--steps={steps}", "--", *script, "--out={out}"),
        "reproduce --whole": command("reproduce", scratch / "run", "--whole", "--", *again),
        "the script by itself": lambda: train(next(folders)),
    }


CASES: list[tuple[Callable[[Path, int], Works], int, str]] = [
    (validation, 50_000, "samples"),
    (small_tensors, 5000, "tensors"),
    (weights, 20, "MB of weights"),
    (bundles, 60, "bundles"),
    (object_store, 50, "MB"),
    (ledger, 100_000, "steps"),
    (study, 20, "runs"),
    (check, 20, "steps"),
]


# Work that takes longer than this many seconds is timed only once.
SLOW = 2.0


def measure(case: Callable[[Path, int], Works], size: int, unit: str, scratch: Path) -> None:
    columns = []
    for count in size, 10 * size:
        (folder := scratch / f"{case.__name__}-{count}").mkdir()
        works = {name: functools.partial(timed, work) for name, work in case(folder, count).items()}
        columns.append(medians(works, 3, SLOW))
    print(f"\n{f'{size:,} and {10 * size:,} {unit}'}")
    for name, seconds in columns[0].items():
        print(f"  {name:<44}{seconds:10.3f} s{columns[1][name]:10.3f} s", flush=True)


def features(scratch: Path) -> None:
    for case, size, unit in CASES:
        if case is not object_store or "BENCH_URL" in os.environ:
            measure(case, size, unit, scratch)
