"""How often the host waits for the device in one step."""

import collections
import contextlib

import torch
from torch import Tensor, nn

import resumable as rs
from experiments.benchmarks.gpu.jobs import CLIP_NORM, adamw, perceptron_job
from experiments.benchmarks.gpu.loops import our_loader, our_run, require_no_skips
from experiments.benchmarks.gpu.results import Goal, Result
from experiments.benchmarks.gpu.setup import Setup, WaitCounter

ENGINES = ["ddp", "elastic", "fsdp"]
MICRO_BATCHES = 4
COUNTED_STEPS = range(5, 8)


def measure(setup: Setup) -> Result:
    """Count the waits on each engine, in `fit` and in a loop of the user's own."""
    result = Result("waits", "Waits for the device in a step")
    if not setup.count_waits:
        result.method = "Nothing was counted, as the host does not wait for the CPU."
        return result
    _check_counter(setup.count_waits, setup.device)
    tool = "the device's own counter"
    if setup.device.type == "cuda":
        tool = "`torch.cuda.set_sync_debug_mode`, and a profile hook for the calls of `synchronize` that it overlooks"
    result.method = (
        f"A step has {MICRO_BATCHES} micro-batches, 2 metrics that are tensors, a weight that is a tensor, and "
        f"clipping, on one rank. The waits are counted with {tool}. The table gives the most in any of steps "
        f"{COUNTED_STEPS[0]} to {COUNTED_STEPS[-1]}."
    )
    result.table = [["Engine", "Loop", "Waits", "Where"]]
    for engine in ENGINES:
        for loop in "fit", "own loop":
            with result.attempt(f"The {engine} engine in {loop}"):
                places = _count(setup, setup.count_waits, engine, uses_fit=loop == "fit")
                where = [f"{count} at `{place}`" for place, count in collections.Counter(places).items()]
                result.table.append([engine, loop, str(len(places)), ", ".join(where)])
                result.figures[f"{engine}, {loop}"] = len(places)
    if not result.failures:
        most = max(result.figures.values())
        wanted = "The goal is one wait in a step."
        result.goals.append(Goal(wanted, f"The most in any step is {most}.", is_met=most <= 1, is_about_time=False))
    return result


def _check_counter(count_waits: WaitCounter, device: torch.device) -> None:
    """A counter that sees nothing would make any code meet the goal."""
    number = torch.ones((), device=device)
    with count_waits() as places:
        (number + number).item()
    if len(places) != 1:
        raise RuntimeError(f"Reading one number is one wait, but the counter has found {len(places)}: {places}")


def _count(setup: Setup, count_waits: WaitCounter, engine: str, uses_fit: bool) -> list[str]:
    """Return the places of the waits in the step that has the most, from its first forward pass to the next step's."""
    job = perceptron_job()
    places_by_step: dict[int, list[str]] = {}

    def loss(model: nn.Module, batch: Tensor) -> rs.Output:
        number = run.progress.step + 1
        if number not in places_by_step:
            counting.close()
            places_by_step[number] = counting.enter_context(count_waits()) if number in COUNTED_STEPS else []
        value = model(batch)
        metrics = {"root": value.detach().sqrt(), "input": batch.mean()}
        return rs.Output(value, weight=(batch > 0).sum(), metrics=metrics)

    folder = setup.scratch / f"{engine}-{'fit' if uses_fit else 'own-loop'}"
    last_step = COUNTED_STEPS[-1] + 1
    train = our_loader(job)
    with our_run(job, setup.device, folder, engine) as run, contextlib.ExitStack() as counting:
        if uses_fit:
            run.fit(
                job.make_model(),
                loss,
                train=train,
                optimizer=adamw,
                clip_norm=CLIP_NORM,
                max_steps=last_step,
                micro_batches=MICRO_BATCHES,
            )
        else:
            model, _ = run.prepare(job.make_model(), adamw)
            for step in run.steps(train, max_steps=last_step, micro_batches=MICRO_BATCHES):
                for batch in step:
                    step.backward(loss(model, batch))
                step.update(clip_norm=CLIP_NORM)
    require_no_skips(run)
    return max((places_by_step[number] for number in COUNTED_STEPS), key=len)
