"""The goodput benchmark's job, written with `fit`. It runs under `resumable run`."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

import resumable as rs
from experiments.benchmarks.goodput_faults import DROPOUT, LEARNING_RATE, MAX_TOKENS, MODEL, Saboteur
from experiments.language_model import LanguageModel, collate, loss, read_passages
from samplers import DistributedDynamicBatchSampler


def main() -> None:
    saboteur = Saboteur()
    plan = saboteur.plan
    passages = read_passages(Path(plan.data), MODEL["context"])
    sampler = DistributedDynamicBatchSampler([len(passage) for passage in passages], MAX_TOKENS)
    saving: dict[str, Any] = {} if plan.save_every == 0 else {"save_every": plan.save_every}

    with rs.Run(saboteur.folder / "run", seed=0, device="cpu") as run:

        def loss_with_faults(model: nn.Module, batch: Any) -> rs.Output:
            saboteur.begin_step(run.progress.step)
            return loss(model, batch)

        model = run.fit(
            LanguageModel(**MODEL, dropout=DROPOUT),
            loss_with_faults,
            optimizer=lambda model: torch.optim.AdamW(model.parameters(), LEARNING_RATE),
            train=rs.Loader(passages, sampler, collate_fn=collate, num_workers=1, persistent_workers=True),
            max_steps=plan.steps,
            clip_norm=1.0,
            **saving,
        )
        saboteur.finish(model)


if __name__ == "__main__":
    main()
