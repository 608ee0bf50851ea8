"""The usual training loop, written on the same public layer as a user's own."""

import functools
from typing import TYPE_CHECKING, Unpack

from torch import nn

from resumable.data.loader import Loader
from resumable.errors import ResumableError
from resumable.lifecycle.state.schedule import Pace
from resumable.training.options import Options
from resumable.training.parts import AnyModel, MakeOptimizer, MakeScheduler, default_optimizer
from resumable.training.step import Step
from resumable.training.validation import After, Evaluate, Loss, Sets, Validation

if TYPE_CHECKING:
    from resumable.training.run import Run


def fit(
    run: "Run",
    model: AnyModel,
    loss: Loss,
    *,
    train: Loader,
    optimizer: MakeOptimizer = default_optimizer,
    scheduler: MakeScheduler | None = None,
    schedule_by: Pace = "update",
    valid: Sets | None = None,
    evaluate: Evaluate | None = None,
    validate_every: int | None = None,
    after_validation: After | None = None,
    clip_norm: float | None = None,
    norm_type: float = 2,
    **options: Unpack[Options],
) -> nn.Module:
    """Train `model` on `loss(model, batch)`, and return it.

    Validation runs every `validate_every` steps, or else after each epoch, and once more at the end.
    """
    trained, _ = run.prepare(model, optimizer, scheduler, schedule_by=schedule_by)
    validation = (
        Validation(trained, loss, valid, evaluate, validate_every, after_validation)
        if valid not in (None, {})
        else None
    )
    monitor = options.get("monitor") or ""
    if (
        not validation
        and not monitor.startswith("train/")
        and (monitor or options.get("early_stop") or run.follows_score)
    ):
        raise ResumableError(
            "monitor, early stopping and ReduceLROnPlateau need a score. Pass valid=.", kind="needs_score"
        )
    options["settings"] = {"clip_norm": clip_norm, "norm_type": norm_type, **(options.get("settings") or {})}

    def backward(step: Step) -> None:
        for batch in step:
            step.backward(loss(trained, batch))

    steps = run.steps(train, validation=validation, uniform=True, **options)
    assert run._loop
    run._loop.is_users = False
    for step in steps:
        backward(step)
        step.update(clip_norm=clip_norm, norm_type=norm_type, closure=functools.partial(backward, step))
    return trained
