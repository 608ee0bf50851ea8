"""The usual training loop, written on the same public layer as a user's own."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Unpack

import torch
from torch import nn

from resumable.errors import ResumableError
from resumable.loader import Loader
from resumable.options import Options
from resumable.parts import MakeOptimizer, MakeScheduler
from resumable.schedule import Pace
from resumable.settings import Settings
from resumable.step import Step
from resumable.validation import Evaluate, Loss, Sets, named_sets
from samplers.base import whole_number

if TYPE_CHECKING:
    from resumable.run import Run


def fit(
    run: "Run",
    model: nn.Module | Callable[[], nn.Module],
    loss: Loss,
    *,
    train: Loader,
    optimizer: MakeOptimizer = lambda model: torch.optim.AdamW(model.parameters()),
    scheduler: MakeScheduler | None = None,
    schedule_by: Pace = "update",
    valid: Sets | None = None,
    evaluate: Evaluate | None = None,
    validate_every: int | None = None,
    clip_norm: float | None = None,
    **options: Unpack[Options],
) -> nn.Module:
    """Train `model` on `loss(model, batch)`, and return it.

    Validation runs every `validate_every` steps, or else after each epoch, and once more at the end.
    """
    sets = named_sets({} if valid is None else valid)
    if validate_every is not None:
        whole_number("validate_every", validate_every, 1)
    options["monitor"] = _monitor(options, list(sets))
    trained, _ = run.prepare(model, optimizer, scheduler, schedule_by=schedule_by)

    settings: Settings = {"clip_norm": clip_norm, **options.get("settings", {})}
    for name, loader in sets.items():
        settings[f"data.{name}.samples"] = loader.sampler.num_samples
    if run.feeds_scores_back or options.get("early_stop"):
        if not sets and not options["monitor"]:
            raise ResumableError("Early stopping and ReduceLROnPlateau need a score. Pass valid=.")
        settings["validate_every"] = validate_every
    options["settings"] = settings

    def backward(step: Step) -> None:
        for batch in step:
            step.backward(loss(trained, batch))

    for step in run.steps(train, uniform=True, **options):
        backward(step)
        step.update(clip_norm=clip_norm, closure=functools.partial(backward, step))
        if sets and (step.every(validate_every) if validate_every else step.ends_epoch):
            run.validate(trained, loss, sets, evaluate)
    if sets and not run.scores:
        run.validate(trained, loss, sets, evaluate)
    return trained


def _monitor(options: Options, sets: list[str]) -> str | None:
    monitor = options.get("monitor")
    if monitor is None:
        return f"{sets[0]}/loss" if sets else None
    if monitor.partition("/")[0] not in ("train", *sets):
        hint = f"such as '{sets[0]}/loss'" if sets else "so pass valid="
        raise ResumableError(f"monitor is {monitor!r}. It names a validation set and one of its scores, {hint}.")
    return monitor
