"""Jobs that run on released code and on today's. They use only what the released docs show."""

import functools
import types

import torch
from torch import nn

import resumable as rs
from tests.support import toy
from tests.support.ranks import rank

STOP = 5


def engines():
    small_blocks = {"zero_optimization": {"stage3_param_persistence_threshold": 10, "sub_group_size": 20}}
    return {
        "ddp": "ddp",
        "elastic": "elastic",
        "fsdp": rs.FSDP(units=nn.Linear),
        "zero1": rs.DeepSpeed(stage=1),
        "zero2": "deepspeed",
        "zero3": rs.DeepSpeed(stage=3, config=small_blocks),
    }


def fit_on(engine, precision, path, stop_at):
    """With a skipped step, validation, and an epoch's end on both sides of the stop."""
    data = toy.loader(toy.Sequences(poisoned={4}), "dynamic" if precision == "bf16" else "fixed")
    run = {"engine": engines()[engine], "precision": precision}
    toy.train(path, run=run, train=data, micro_batches=4, max_steps=9, stop_at=stop_at)


def own_loop(path, stop_at, uniform):
    """Two optimizers clipped by the largest element, tracked state, a logged value and validation by hand."""

    def optimizers(model):
        rest = [parameter for name, parameter in model.named_parameters() if not name.startswith("head")]
        return [torch.optim.SGD(model.head.parameters(), 0.1, momentum=0.9), torch.optim.Adam(rest, 0.01)]

    with toy.open_run(path) as run:
        model, _ = run.prepare(toy.Net(), optimizers, lambda each: torch.optim.lr_scheduler.StepLR(each, 2, 0.5))
        total = run.track("total", torch.zeros(()))
        for step in run.steps(toy.loader(), max_steps=9, micro_batches=3, uniform=uniform):
            step.log("total", total.item())
            if step.number == stop_at:
                run.preempt()
            for batch in step:
                step.backward(toy.loss(model, batch))
            step.update(clip_norm=1.0)
            total += torch.rand(())
            if step.every(2) and not uniform:
                run.validate(model, toy.loss, toy.loader(toy.Sequences(11, augment=False)))


def jobs(precision):
    """Stage 3 comes last, as in the first release it left the process changed."""
    loops = {"own loop": False, "uniform loop": True}
    return {
        **{name: functools.partial(own_loop, uniform=uniform) for name, uniform in loops.items()},
        **{engine: functools.partial(fit_on, engine, precision) for engine in engines()},
    }


def whole_and_begun(folder, precision):
    for name, job in jobs(precision).items():
        job(folder / "released" / name, None)
        with toy.until_preempted():
            job(folder / "upgraded" / name, STOP)
    return list(jobs(precision))


def whole_and_continued(folder, precision):
    """Here stage 3 also comes before other engines, whose bits it must not change."""
    for kind in "today", "upgraded":
        for name, job in jobs(precision).items():
            job(folder / kind / name, None)


class Noise:
    def __init__(self, strength):
        self.strength = strength


def with_unrecorded_settings(path, stop_at):
    """All that the first release did not record, or did otherwise: none of it may stop or change such a run."""
    torch.manual_seed(3)
    config = {"seed": 7, "token": "dummy-secret-0001", "repo": "https://dummy-0002@localhost/a", "noise": Noise(0.1)}
    with toy.until_preempted(), rs.Run(path, resume=True, verbose=False, config=config) as run:

        def loss(model, batch):
            if model.training and run.progress.step + 1 == stop_at:
                run.preempt()
            return (model(batch.x) - batch.shift + 10 * (not model.training)).square().mean()

        def collate(rows):
            return types.SimpleNamespace(x=torch.stack(rows), shift=0.5)

        data = rs.Loader(list(torch.randn(8, 2)), batch_size=4, collate_fn=collate)
        run.fit(
            nn.Linear(2, 1),
            loss,
            optimizer=lambda model: [torch.optim.SGD([parameter], 0.1) for parameter in model.parameters()],
            train=data,
            valid=data,
            clip_norm=0.1,
            norm_type=1,
            max_steps=9,
            save_every=1,
            **({"keep_last": 4} if stop_at else {}),
        )


class Stream(torch.utils.data.IterableDataset):
    """Rank 0 has 17 samples, and each other rank 3."""

    done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        own = range(14 + 3 * rank(), 17 + 3 * rank()) if rank() else range(17)
        for index in (own[worker.id :: worker.num_workers] if worker else own)[self.done :]:
            self.done += 1
            yield toy.Sequences(45)[index]
        self.done = 0


def other_data(folder, corpus, stops):
    """Streams, shards with random augmentation, and a run that has asked for a larger step in mid-epoch."""

    def shards(pattern):
        return rs.Shards(
            sorted(corpus.glob(pattern)), lambda record: toy.Sequences(45)[int(record["id"])], slice_bytes=90
        )

    loaders = {
        "stream": lambda: rs.Loader(Stream(), batch_size=2, collate_fn=toy.collate),
        "stream with workers": lambda: rs.Loader(Stream(), batch_size=2, collate_fn=toy.collate, num_workers=2),
        "tar": lambda: rs.Loader(shards("*.tar"), batch_size=2, collate_fn=toy.collate),
        "jsonl": lambda: rs.Loader(shards("*.jsonl"), batch_size=2, collate_fn=toy.collate),
    }
    is_first_call = not (folder / "larger").exists()  # Asked before any rank can have made it.
    for name, make in loaders.items():
        for stop_at in stops:
            with toy.until_preempted():
                toy.train(folder / name, train=make(), epochs=2, stop_at=stop_at)
    if is_first_call:
        toy.train_until(folder / "larger", 1)
    for stop_at in stops:
        with toy.until_preempted():
            toy.train(folder / "larger", run={"may_change": ["micro_batches"]}, micro_batches=4, stop_at=stop_at)
    return [*loaders, "larger"]
