"""One job under each trainer, set up as its documentation advises: AdamW, clipping, one epoch.

The peers' logs and progress bars are off. Ours writes its ledger and curves, as always. Each is imported on use, as its
import is part of a launch.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, default_collate

RANKS = int(os.environ.get("WORLD_SIZE", "1"))


@dataclass
class Job:
    model: nn.Module  # Its forward pass takes `batch`, and gives the loss.
    data: Any
    batch_size: int
    folder: Path
    steps: int
    collate: Callable[[list[Any]], Any] = default_collate
    saves: bool = False  # At its end.
    resumes: bool = False


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 1e-3)


def shuffled(job: Job) -> DataLoader[Any]:
    return DataLoader(job.data, job.batch_size, shuffle=True, collate_fn=job.collate)


def wrapped_for_ranks(job: Job) -> tuple[nn.Module, DataLoader[Any]]:
    if RANKS == 1:
        return job.model, shuffled(job)
    loader = DataLoader(job.data, job.batch_size, sampler=DistributedSampler(job.data), collate_fn=job.collate)
    return nn.parallel.DistributedDataParallel(job.model), loader


def bare(job: Job) -> None:
    model, loader = wrapped_for_ranks(job)
    optimizer = adamw(model)
    for _, batch in zip(range(job.steps), loader, strict=False):
        optimizer.zero_grad()
        model(batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def resumable(job: Job, leave_out: str = "model.marks") -> None:
    """By default it leaves out only the benchmark's own notes of the time."""
    import resumable as rs

    with rs.Run(job.folder, resume=job.resumes, device="cpu", leave_out=leave_out, verbose=False) as run:
        train = rs.Loader(job.data, batch_size=job.batch_size, collate_fn=job.collate)
        run.fit(job.model, nn.Module.__call__, optimizer=adamw, train=train, max_steps=job.steps, clip_norm=1.0)


def protected(job: Job) -> None:
    """The bare loop, with the added lines."""
    import resumable as rs

    run = rs.protect(job.folder, leave_out="*.marks", verbose=False)
    model, loader = wrapped_for_ranks(job)
    optimizer = adamw(model)
    for step, batch in enumerate(run.loop(loader), 1):
        optimizer.zero_grad()
        model(batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step == job.steps:
            break


def accelerate(job: Job) -> None:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(job.model, adamw(job.model), shuffled(job))
    done = 0
    if job.resumes:
        accelerator.load_state(str(job.folder))
        done = int((job.folder / "step").read_text())
        loader = accelerator.skip_first_batches(loader, done)
    for _, batch in zip(range(done, job.steps), loader, strict=False):
        optimizer.zero_grad()
        accelerator.backward(model(batch))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    if job.saves:
        accelerator.save_state(str(job.folder))
        (job.folder / "step").write_text(str(job.steps))


def hugging_face(job: Job) -> None:
    import transformers

    class Trainer(transformers.Trainer):
        def compute_loss(self, model: Any, inputs: Any, *_: Any, **__: Any) -> Any:
            return model(inputs["batch"])

    arguments = transformers.TrainingArguments(
        str(job.folder),
        per_device_train_batch_size=job.batch_size,
        max_steps=job.steps,
        lr_scheduler_type="constant",
        save_strategy="steps" if job.saves else "no",
        save_steps=job.steps,
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        remove_unused_columns=False,
        use_cpu=True,
        dataloader_pin_memory=False,
        ddp_find_unused_parameters=False,
    )
    data: Any = {"train_dataset": job.data, "data_collator": lambda samples: {"batch": job.collate(samples)}}
    # The same optimizer as the others: its own default is a fused one, which any of them could take.
    Trainer(job.model, arguments, optimizers=(adamw(job.model), None), **data).train(job.resumes)


def lightning(job: Job) -> None:
    import lightning

    class Module(lightning.LightningModule):  # type: ignore[misc, unused-ignore]
        def __init__(self) -> None:
            super().__init__()
            self.model = job.model

        def training_step(self, batch: Any) -> Any:
            return self.model(batch)

        def configure_optimizers(self) -> Any:
            return adamw(self)

    quiet: Any = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(accelerator="cpu", devices=RANKS, max_steps=job.steps, gradient_clip_val=1.0, **quiet)
    trainer.fit(Module(), shuffled(job), ckpt_path=job.folder / "last.ckpt" if job.resumes else None)
    if job.saves:
        trainer.save_checkpoint(job.folder / "last.ckpt")


TRAINERS = {
    "resumable": resumable,
    "Accelerate": accelerate,
    "Hugging Face Trainer": hugging_face,
    "Lightning": lightning,
}
