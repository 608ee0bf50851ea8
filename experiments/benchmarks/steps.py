"""The time that a trainer adds to a step, and to a launch."""

import functools
import itertools
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

from experiments.benchmarks.timing import apart, beyond, in_turns, show
from experiments.benchmarks.trainers import RANKS, TRAINERS, Job, bare, protected, resumable

# On several ranks, a protected script copies its variables to the others after every step until that has taken half a
# second in all, and from then on for 1% of the time. So many steps use up the half second.
STEPS_WITH_COPIES = 800


class Clocked(nn.Module):
    """Notes when each step's forward pass begins, so that setting up and the last save are not counted."""

    def __init__(self, model: nn.Module, loss: Callable[[nn.Module, Any], Any]) -> None:
        super().__init__()
        self.model, self.loss, self.marks = model, loss, list[float]()

    def forward(self, batch: Any) -> Any:
        self.marks.append(time.perf_counter())
        return self.loss(self.model, batch)


def mlp(width: int = 32) -> nn.Module:
    return nn.Sequential(nn.Linear(16, width), nn.ReLU(), nn.Linear(width, 1))


def squared_error(model: nn.Module, batch: list[Tensor]) -> Tensor:
    return F.mse_loss(model(batch[0]), batch[1])


def noise(samples: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(samples, 16, generator=generator), torch.randn(samples, 1, generator=generator))


class OwnDataset(Dataset[tuple[Tensor, Tensor]]):
    """The same samples from a class that might draw random numbers, so that a run must key each one."""

    def __init__(self, samples: int) -> None:
        self.inputs, self.targets = noise(samples).tensors

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.inputs[index], self.targets[index]


def tiny_job(kind: str, folder: Path, further_steps: int) -> Job:
    steps = further_steps + (500 if RANKS == 1 else 250)
    data = (OwnDataset if kind == "a Dataset class" else noise)(8 * steps * RANKS)
    return Job(Clocked(mlp(), squared_error), data, 8, folder, steps)


def language_job(folder: Path) -> Job:
    from experiments import language_model as lm

    # Of one length, so that the order makes no difference to the work.
    passages = [passage for passage in docstring_passages() if len(passage) == 128]
    model = Clocked(lm.LanguageModel(64, 2, 128, 0.1), lambda model, batch: lm.loss(model, batch).loss)
    return Job(model, passages, 16, folder, 16, lm.collate)


@functools.cache
def docstring_passages() -> list[bytes]:
    from experiments import language_model

    return language_model.read_passages(None, 128)


def step_seconds(scratch: str, kind: str, names: list[str], rounds: int) -> dict[str, list[float]]:
    torch.set_num_threads(1)
    if RANKS > 1:
        dist.init_process_group("gloo")
    folders = (Path(scratch, f"{kind}-{RANKS}-{number}") for number in range(10**6))

    def mean_step(trainer: Callable[[Job], None]) -> float:
        untimed = STEPS_WITH_COPIES if trainer is protected and RANKS > 1 else 0
        job = language_job(next(folders)) if kind == "language" else tiny_job(kind, next(folders), untimed)
        trainer(job)
        assert isinstance(job.model, Clocked) and len(job.model.marks) == job.steps
        warm = untimed + (job.steps - untimed) // 5
        # A mean, which unlike a median counts what is done only now and then.
        return (job.model.marks[-1] - job.model.marks[warm]) / (job.steps - 1 - warm)

    contenders = {"bare": bare} | {name: (TRAINERS | {"rs.protect": protected})[name] for name in names}
    return in_turns({name: functools.partial(mean_step, each) for name, each in contenders.items()}, rounds)


def steps(scratch: Path) -> None:
    for kind in "a TensorDataset", "a Dataset class":
        for ranks in 1, 2:
            results = apart(step_seconds, scratch, kind, list(TRAINERS), 10 if ranks == 1 else 15, ranks=ranks)[0]
            floor = 1e6 * statistics.median(results["bare"])
            show(
                f"Added to a bare step of {floor:.0f} µs: tiny MLP, {kind}, {ranks} rank(s)",
                beyond(results, "bare"),
                "µs",
            )


def language(scratch: Path) -> None:
    results = apart(step_seconds, scratch, "language", ["resumable", "Accelerate"], 24)[0]
    floor = statistics.median(results["bare"])
    added = {name: 100 * seconds / floor for name, seconds in beyond(results, "bare").items()}
    show(f"Added to a bare step of {1e3 * floor:.1f} ms: the language model", added, "%")


def protection(scratch: Path) -> None:
    for kind, ranks, rounds in [
        ("a TensorDataset", 1, 12),
        ("a Dataset class", 1, 12),
        ("a Dataset class", 2, 15),
        ("language", 1, 24),
    ]:
        results = apart(step_seconds, scratch, kind, ["rs.protect", "Accelerate"], rounds, ranks=ranks)[0]
        floor = 1e6 * statistics.median(results["bare"])
        show(f"Added to a bare step of {floor:.0f} µs: {kind}, {ranks} rank(s)", beyond(results, "bare"), "µs")


def finding_seconds(scratch: str) -> dict[str, list[float]]:
    """The language model's layers are all watched, but not run, as their time would hide the difference."""
    torch.set_num_threads(1)
    folders = (Path(scratch, f"finding-{number}") for number in range(10**6))

    def median_step(leave_out: str) -> float:
        layers = nn.ModuleDict({"run": mlp(), "watched": language_job(Path(scratch)).model.requires_grad_(False)})
        model = Clocked(layers, lambda layers, batch: squared_error(layers.get_submodule("run"), batch))
        resumable(Job(model, noise(8 * 500), 8, next(folders), 500), leave_out)
        return statistics.median(after - before for before, after in itertools.pairwise(model.marks))

    patterns = {"finding state": "model.marks", "not finding it": "*"}
    return in_turns({name: functools.partial(median_step, pattern) for name, pattern in patterns.items()}, 15)


def finding(scratch: Path) -> None:
    added = beyond(apart(finding_seconds, scratch)[0], "not finding it")
    floor = statistics.median(apart(step_seconds, scratch, "language", [], 5)[0]["bare"])
    show(f"Added to the language model's bare step of {1e3 * floor:.1f} ms", added, "µs")


def launched(name: str, folder: str, resumes: bool) -> float:
    """When the first step of this process had been taken. A resumed run goes on 900 steps into 1,000."""
    if name not in TRAINERS:
        if name == "an optimizer":
            torch.optim.AdamW(mlp().parameters())
        return time.perf_counter()
    model = Clocked(mlp(), squared_error)
    TRAINERS[name](
        Job(model, noise(8000), 8, Path(folder), 902 if resumes else 900, saves=not resumes, resumes=resumes)
    )
    assert len(model.marks) == (2 if resumes else 900)
    return model.marks[1]


def launch(scratch: Path) -> None:
    def resume(name: str) -> float:
        folder = Path(tempfile.mkdtemp(dir=scratch), "run")
        if name in TRAINERS:
            shutil.copytree(scratch / name, folder)
        os.sync()
        began = time.perf_counter()  # All processes share this clock.
        return apart(launched, name, folder, True)[0] - began

    for name in TRAINERS:
        apart(launched, name, scratch / name, False)
    results = in_turns({name: functools.partial(resume, name) for name in [*TRAINERS, "an optimizer", "torch"]}, 5)
    floor = statistics.median(results["torch"])
    show(f"From launch to the first resumed step, beyond {floor:.2f} s for `import torch`", beyond(results, "torch"))
