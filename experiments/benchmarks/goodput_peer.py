"""The same job with DDP and torch.distributed.checkpoint, written to resume exactly. It runs under torchrun.

It borrows our sampler, so that it has the same kind of batches and finds its place in an epoch at no cost.
It saves with `dcp.save`, as `async_save` costs more for so small a model when the ranks leave no core idle.
"""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils.data import DataLoader

from experiments.benchmarks.goodput_faults import DROPOUT, LEARNING_RATE, MAX_TOKENS, MODEL, Saboteur
from experiments.language_model import LanguageModel, collate, loss, read_passages
from samplers import DistributedDynamicBatchSampler


class TrainingState:
    """All that a checkpoint holds, in the form that torch's tutorial gives it."""

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.model = model
        self.optimizer = optimizer
        self.step = 0
        self._generator_key = f"generator-{dist.get_rank()}"

    def state_dict(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "step": self.step, self._generator_key: torch.get_rng_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_state_dict(self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        self.step = state["step"]
        torch.set_rng_state(state[self._generator_key])


def join_ranks() -> None:
    """torchrun's store outlives a restart, with the dead ranks' addresses in it, so each start takes its own prefix."""
    store, rank, size = next(dist.rendezvous("env://"))
    fresh = dist.PrefixStore(f"start-{os.environ['TORCHELASTIC_RESTART_COUNT']}", store)
    dist.init_process_group("gloo", store=fresh, rank=rank, world_size=size)


def whole_checkpoints(folder: Path) -> list[Path]:
    """Oldest first. The metadata is written last."""
    return sorted(file.parent for file in folder.glob("step-*/.metadata"))


def save(state: TrainingState, folder: Path, planner: dcp.SavePlanner) -> None:
    dcp.save({"state": state}, checkpoint_id=folder / f"step-{state.step:08d}", planner=planner)
    if dist.get_rank() == 0:
        for old in whole_checkpoints(folder)[:-2]:
            shutil.rmtree(old)


def batches_from(step: int, passages: Any) -> Iterator[Any]:
    sampler = DistributedDynamicBatchSampler([len(passage) for passage in passages], MAX_TOKENS, seed=0)
    # With a generator of its own, beginning an epoch draws nothing from the one that dropout uses.
    options: dict[str, Any] = {"num_workers": 1, "persistent_workers": True, "generator": torch.Generator()}
    loader = DataLoader(passages, batch_sampler=sampler, collate_fn=collate, **options)
    epoch, done = divmod(step, len(sampler))
    while True:
        sampler.set_epoch(epoch, done)
        yield from loader
        epoch += 1
        done = 0


def main() -> None:
    saboteur = Saboteur()
    plan = saboteur.plan
    join_ranks()
    torch.manual_seed(dist.get_rank())
    model = nn.parallel.DistributedDataParallel(LanguageModel(**MODEL, dropout=DROPOUT))
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    state = TrainingState(model, optimizer)
    if found := whole_checkpoints(saboteur.folder):
        dcp.load({"state": state}, checkpoint_id=found[-1])
    planner = dcp.DefaultSavePlanner(enable_plan_caching=True)

    batches = batches_from(state.step, read_passages(Path(plan.data), MODEL["context"]))
    while state.step < plan.steps:
        batch = next(batches)
        saboteur.begin_step(state.step)
        optimizer.zero_grad()
        cast(torch.Tensor, loss(model, batch).loss).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        state.step += 1
        if plan.save_every and state.step % plan.save_every == 0:
            save(state, saboteur.folder, planner)
    saboteur.finish(model.module)
    dist.barrier()
    os._exit(0)  # The usual way out now and then hangs, and is no part of what is timed.


if __name__ == "__main__":
    main()
