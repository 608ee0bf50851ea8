"""A model whose time goes into launching kernels, so that every microsecond of a framework's own work shows."""

import itertools
import statistics
from collections.abc import Iterator
from pathlib import Path

from experiments.benchmarks.gpu.jobs import Job, perceptron_job
from experiments.benchmarks.gpu.loops import OURS, AccelerateLoop, BareLoop, Kernels, fit, turn_order
from experiments.benchmarks.gpu.results import Goal, Result, with_spread
from experiments.benchmarks.gpu.setup import Setup

# The two kinds of peer, and whether each reads the loss.
KINDS = {"never wait": False, "read the loss in each step": True}


def measure(setup: Setup) -> Result:
    """Time the contenders in turns, with a new run for each of ours."""
    warm_up, rounds, steps = (2, 2, 3) if setup.small else (20, 5, 250)
    job = perceptron_job()
    peers: dict[str, Iterator[None]] = {}
    for kind, reads_loss in KINDS.items():
        peers[f"bare, {kind}"] = BareLoop(job, setup.device, reads_loss)
        peers[f"Accelerate, {kind}"] = AccelerateLoop(job, setup.device, reads_loss)

    _, kernels = _time_fit(setup, job, setup.scratch / "warm-up", warm_up, steps=1)
    times: dict[str, list[float]] = {name: [] for name in [OURS, *peers]}
    for number in range(rounds):
        for name in turn_order(list(times), number):
            if name == OURS:
                seconds, _ = _time_fit(setup, job, setup.scratch / f"run-{number}", warm_up, steps)
            else:
                with kernels.in_use():
                    setup.time_steps(peers[name], warm_up)
                    seconds = setup.time_steps(peers[name], steps)
            times[name].append(seconds)

    result = Result("small", "A launch-bound small model", figures=times)
    result.method = (
        f"A perceptron of two layers trains on batches of {job.batch_size} from a `Dataset` class without workers, "
        f"with fused AdamW, clipping and deterministic kernels, in {rounds} rounds of {steps} steps. `run.fit` records "
        "every step, so it is compared both with peers that log nothing and never wait, and with peers that read the "
        "loss. A figure is the median of the rounds, with the lowest and the highest in brackets."
    )
    _report(times, result)
    return result


def _time_fit(setup: Setup, job: Job, folder: Path, warm_up: int, steps: int) -> tuple[float, Kernels]:
    """Return the seconds of a step of `fit`, and the kernels that it has used."""
    steps_done = itertools.count()
    clock = []
    kernels = []

    def before_forward() -> None:
        if next(steps_done) in (warm_up, warm_up + steps):
            kernels.append(Kernels.like_the_run())
            clock.append(setup.now())

    fit(job, setup.device, folder, warm_up + steps + 1, before_forward)
    began, ended = clock
    return (ended - began) / steps, kernels[-1]


def _report(times: dict[str, list[float]], result: Result) -> None:
    result.table = [["The peers", "Bare step, in µs", "resumable adds, in µs", "Accelerate adds, in µs"]]
    for kind in KINDS:
        bare = times[f"bare, {kind}"]
        ours = [own - floor for own, floor in zip(times[OURS], bare, strict=True)]
        theirs = [own - floor for own, floor in zip(times[f"Accelerate, {kind}"], bare, strict=True)]
        result.table.append([kind, *(with_spread(each, 1e6, digits=0) for each in (bare, ours, theirs))])
        we_add = statistics.median(ours)
        they_add = statistics.median(theirs)
        goal = Goal(
            f"The goal is to add at most half of what Accelerate adds, where the peers {kind}.",
            f"Here resumable adds {we_add * 1e6:,.0f} µs, and Accelerate {they_add * 1e6:,.0f} µs.",
            is_met=we_add <= they_add / 2,
        )
        result.goals.append(goal)
