"""Running one case unbroken and broken, with a new process for each start, and judging the two."""

import contextlib
import dataclasses
import io
import multiprocessing
import os
import signal
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import resumable as rs

STEPS = 12
# The broken run is preempted after these steps. It is also killed in step 11, and then replays from a checkpoint.
PREEMPTIONS = (1, 4, 7)
KILLED_IN = 11
EXACT = "exact"
REFUSED = "refused at the first step"
INEXACT = "inexact"
FAILED = "failed"
NOT_APPLICABLE = "does not train in a plain loop"


def network():
    return nn.Sequential(
        nn.Conv1d(4, 8, 3), nn.Flatten(), nn.Linear(64, 64), nn.LayerNorm(64), nn.Tanh(), nn.Linear(64, 2)
    )


def points():
    inputs = torch.randn(16, 4, 10, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(inputs, inputs.sum(2)[:, :2].sin())


def squared_error(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.01)


@dataclasses.dataclass
class Job:
    """What to train. `make_loss` gets the run, so that it can track objects, and None in the plain loop."""

    model: Callable[[], nn.Module] = network
    make_loss: Callable[[Any], Any] = lambda run: squared_error
    data: Callable[[], Any] = points
    optimizer: Callable[[nn.Module], Any] = adamw
    scheduler: Callable[..., Any] | None = None
    schedule_by: str = "update"
    loader: Callable[[], dict[str, Any]] = dict
    is_compiled: bool = True  # False turns off a package's own torch.compile.


@dataclasses.dataclass
class Case:
    group: str
    name: str
    job: Job
    is_in_sample: bool = False


def judge(case, leave_out=()):
    """Return the verdict, and a detail for any but an exact case."""
    case.job.model()  # Imports its code once, and not in every start.
    if error := _apart(_train_plainly, case.job):
        return NOT_APPLICABLE, error
    with tempfile.TemporaryDirectory() as scratch:
        whole = Path(scratch, "whole")
        broken = Path(scratch, "broken")
        if error := _apart(_train, case.job, whole, leave_out):
            is_early = error.startswith("UnstorableState") and len(rs.read(whole).history("train/loss")) <= 1
            return (REFUSED if is_early else FAILED), error
        stops = [{"preempted_after": step} for step in PREEMPTIONS] + [{"killed_in": KILLED_IN}, {}]
        for stop in stops:
            if error := _apart(_train, case.job, broken, leave_out, **stop):
                return FAILED, error
        return _compare(rs.read(whole), rs.read(broken), starts=len(stops))


def _compare(whole, broken, starts):
    if len(broken.starts) != starts or whole.progress.updates == 0:
        return FAILED, f"{len(broken.starts)} starts and {whole.progress.updates} updates"
    theirs = broken.histories()
    differing = [tag for tag, curve in whole.histories().items() if repr(curve) != repr(theirs.get(tag))]
    if whole.digest() != broken.digest():
        differing.append("the digest")
    return (INEXACT, ", ".join(differing)) if differing else (EXACT, "")


def _train(job, path, leave_out, preempted_after=None, killed_in=None):
    with rs.Run(path, seed=1, resume=True, device="cpu", leave_out=leave_out, verbose=False) as run:
        inner = job.make_loss(run)

        def loss(model, batch):
            if model.training and run.progress.step + 1 == preempted_after:
                run.preempt()
            if model.training and run.progress.step + 1 == killed_in:
                os.kill(os.getpid(), signal.SIGKILL)
            return inner(model, batch)

        run.fit(
            job.model(),
            loss,
            train=rs.Loader(job.data(), batch_size=4, **job.loader()),
            valid=rs.Loader(job.data(), batch_size=8, **job.loader()),
            optimizer=job.optimizer,
            scheduler=job.scheduler,
            schedule_by=job.schedule_by,
            max_steps=STEPS,
            save_every=3,
        )


def _train_plainly(job):
    torch.manual_seed(1)
    model = job.model().train()
    optimizer = job.optimizer(model)
    if hasattr(optimizer, "train"):
        optimizer.train()
    loss = job.make_loss(None)
    batch = next(iter(torch.utils.data.DataLoader(job.data(), 4, **job.loader())))
    for _ in range(3):
        optimizer.zero_grad()
        result = loss(model, batch)
        getattr(result, "loss", result).backward()
        optimizer.step()


def _apart(function, job, *args, **options):
    """Call a function in a forked process, and return its error as text, if it has one."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def call():
        warnings.simplefilter("ignore")
        torch.compiler.set_stance("default" if job.is_compiled else "force_eager")
        try:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(SystemExit):
                function(job, *args, **options)
        except Exception as error:
            if os.environ.get("SHOW_TRACEBACKS"):
                raise
            sender.send(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")

    process = multiprocessing.get_context("fork").Process(target=call)
    process.start()
    process.join()
    if receiver.poll():
        return receiver.recv()
    expected = -signal.SIGKILL if "killed_in" in options else 0
    return None if process.exitcode == expected else f"the exit code {process.exitcode}"
