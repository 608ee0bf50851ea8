"""Every optimizer of pytorch_optimizer, schedulefree and timm, and torchao's low-bit ones."""

import functools
import inspect

import pytorch_optimizer
import schedulefree
import torch
from torch import nn

from tests.conformance.harness import STEPS, Case, Job, adamw
from tests.conformance.packages import timm_optimizers, torchao_optimizers

SAMPLE = {"soap", "galore, low rank", "scalableshampoo", "magma", "scion", "splus", "Lookahead", "TRAC"}
SAMPLE |= {"AdamWScheduleFree", "ScheduleFreeWrapper", "AdamW4bit, eager", "lookahead_adamw"}
# So that what an optimizer does only now and then happens both before and after a stop.
OFTEN = {
    "num_iterations": STEPS,
    "num_data": 16,
    "precondition_frequency": 3,
    "preconditioning_compute_steps": 3,
    "start_preconditioning_step": 2,
    "update_proj_gap": 3,
    "update_interval": 3,
    "inverse_steps": 3,
    "k": 3,
}
LOW_RANK = {"rank": 2, "update_proj_gap": 3, "scale": 1.0, "projection_type": "std"}


def cases():
    groups = {
        "pytorch_optimizer": _pytorch_optimizer(),
        "schedulefree": _schedulefree(),
        "torchao": _torchao(),
        "timm's optimizers": _timm(),
    }
    return [Case(group, name, job, name in SAMPLE) for group, jobs in groups.items() for name, job in jobs]


def _by_shape(model, matrices, others):
    """Two groups, with options for the matrices and for the others."""
    return [
        {"params": [each for each in model.parameters() if each.ndim == 2], **matrices},
        {"params": [each for each in model.parameters() if each.ndim != 2], **others},
    ]


def _build(cls, model, parameters=None):
    accepted = inspect.signature(cls.__init__).parameters
    options = {name: value for name, value in OFTEN.items() if name in accepted}
    if "model" in accepted:
        return cls(model, **options)
    return cls(parameters(model) if parameters else list(model.parameters()), **options)


def _without_convolution():
    return nn.Sequential(nn.Flatten(), nn.Linear(40, 64), nn.Tanh(), nn.Linear(64, 2))


def _in_a_group(build, model):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    return build(model)


def _pytorch_optimizer():
    muon = functools.partial(_by_shape, matrices={"use_muon": True}, others={"use_muon": False})
    low_rank = functools.partial(_by_shape, matrices=LOW_RANK, others={})
    for name in pytorch_optimizer.get_supported_optimizers():
        cls = pytorch_optimizer.load_optimizer(name)
        parameters = muon if "muon" in name or name == "adago" else None
        if name == "spectralsphere":
            parameters = lambda model: muon(model)[:1]  # noqa: E731
        build = functools.partial(_build, cls, parameters=parameters)
        if name in ("demo", "distributedmuon"):
            yield name, Job(model=_without_convolution, optimizer=functools.partial(_in_a_group, build))
        else:
            yield name, Job(optimizer=build)
        if name in ("galore", "apollo", "fira"):
            yield f"{name}, low rank", Job(optimizer=functools.partial(_build, cls, parameters=low_rank))
    for name in "Lookahead", "OrthoGrad", "ScheduleFreeWrapper", "TRAC":
        wrapper = getattr(pytorch_optimizer, name)
        yield name, Job(optimizer=lambda model, wrapper=wrapper: wrapper(adamw(model)))


def _schedulefree():
    for name, cls in inspect.getmembers(schedulefree, inspect.isclass):
        if "Wrapper" in name:
            yield name, Job(optimizer=lambda model, cls=cls: cls(torch.optim.SGD(model.parameters(), 0.01)))
        else:
            yield name, Job(optimizer=lambda model, cls=cls: cls(model.parameters(), lr=0.01))


def _torchao():
    for name in "Adam8bit", "Adam4bit", "AdamFp8", "AdamW8bit", "AdamW4bit", "AdamWFp8":
        build = functools.partial(_build, getattr(torchao_optimizers, name))
        yield name, Job(optimizer=build)
        yield f"{name}, eager", Job(optimizer=build, is_compiled=False)


def _timm():
    for name in [*timm_optimizers.list_optimizers(), "lookahead_adamw", "lookahead_sgd"]:
        build = functools.partial(timm_optimizers.create_optimizer_v2, opt=name, lr=0.01, weight_decay=0.01)
        yield name, Job(optimizer=build, is_compiled=False)
