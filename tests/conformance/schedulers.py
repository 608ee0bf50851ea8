"""The schedulers of transformers, timm and pytorch_optimizer."""

import functools

import pytorch_optimizer
import transformers

from tests.conformance.harness import STEPS, Case, Job
from tests.conformance.packages import timm_schedulers

SAMPLE = {"cosine", "greedy", "plateau, by epoch", "tanh, by update"}
TRANSFORMERS_OPTIONS = {
    "cosine_with_min_lr": {"min_lr_rate": 0.1},
    "cosine_warmup_with_min_lr": {"min_lr_rate": 0.1},
    "warmup_stable_decay": {"num_decay_steps": 4},
    "reduce_lr_on_plateau": {"patience": 0, "threshold": 0.9},
    "greedy": {"patience": 0},
}


def cases():
    groups = {
        "transformers' schedulers": _transformers(),
        "timm's schedulers": _timm(),
        "pytorch_optimizer's schedulers": _pytorch_optimizer(),
    }
    return [Case(group, name, job, name in SAMPLE) for group, jobs in groups.items() for name, job in jobs]


def _transformers():
    for kind in transformers.SchedulerType:
        options = TRANSFORMERS_OPTIONS.get(kind.value)
        build = functools.partial(
            transformers.get_scheduler,
            kind,
            num_warmup_steps=2,
            num_training_steps=STEPS,
            scheduler_specific_kwargs=options,
        )
        yield kind.value, Job(scheduler=build)


def _timm():
    def build(optimizer, name, by_epoch):
        scheduler, _ = timm_schedulers.create_scheduler_v2(
            optimizer,
            name,
            num_epochs=3,
            decay_epochs=1,
            decay_milestones=[1, 2],
            warmup_epochs=1,
            patience_epochs=0,
            plateau_mode="min",
            noise=[0.3, 1.0],
            step_on_epochs=by_epoch,
            updates_per_epoch=4,
        )
        return scheduler

    for name in "cosine", "tanh", "step", "multistep", "poly", "wsd", "plateau":
        yield f"{name}, by epoch", Job(scheduler=functools.partial(build, name=name, by_epoch=True))
        if name != "plateau":
            yield f"{name}, by update", Job(scheduler=functools.partial(build, name=name, by_epoch=False))


def _pytorch_optimizer():
    warm = {"t_max": STEPS, "max_lr": 0.01, "min_lr": 0.001, "init_lr": 0.001, "warmup_steps": 2}
    options = {
        "CosineScheduler": warm,
        "LinearScheduler": warm,
        "PolyScheduler": warm,
        "REXScheduler": {"total_steps": STEPS, "max_lr": 0.01},
        "CosineAnnealingWarmupRestarts": {"first_cycle_steps": 5, "max_lr": 0.01, "warmup_steps": 2, "gamma": 0.5},
    }
    for name, own in options.items():
        yield name, Job(scheduler=functools.partial(getattr(pytorch_optimizer, name), **own))
