"""Hand-written DDP style: DistributedSampler, no_sync accumulation and all-reduced validation, run by torchrun."""

import argparse
import os
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn as nn
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

GLOBAL_BATCH = 12
ACCUM = 2


def setup():
    if "RANK" not in os.environ:
        return 0, 1
    dist.init_process_group("gloo")
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def cleanup():
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def get_datasets():
    g = torch.Generator().manual_seed(0)  # the same data on every rank
    x = torch.randn(96, 10, generator=g)
    y = x[:, :4].argmax(1)
    return TensorDataset(x[:72], y[:72]), TensorDataset(x[72:], y[72:])


def block(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, n_out), nn.BatchNorm1d(n_out), nn.ReLU(), nn.Dropout(0.1))


@torch.no_grad()
def evaluate(model, loader):
    model.eval()
    totals = torch.zeros(3)
    for x, y in loader:
        logits = model(x)
        totals[0] += F.cross_entropy(logits, y, reduction="sum")
        totals[1] += (logits.argmax(1) == y).sum()
        totals[2] += len(y)
    if dist.is_initialized():
        dist.all_reduce(totals, op=dist.ReduceOp.SUM)
    return (totals[:2] / totals[2]).tolist()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", default="output")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--seed", type=int, default=11)
    args = parser.parse_args()

    rank, world_size = setup()
    distributed = dist.is_initialized()
    os.makedirs(args.out, exist_ok=True)
    torch.manual_seed(args.seed + rank)

    train_set, val_set = get_datasets()
    sampler = DistributedSampler(train_set, world_size, rank, shuffle=True, seed=args.seed)
    train_loader = DataLoader(train_set, batch_size=GLOBAL_BATCH // world_size, sampler=sampler)
    val_sampler = DistributedSampler(val_set, world_size, rank, shuffle=False)
    val_loader = DataLoader(val_set, batch_size=24, sampler=val_sampler)

    model = model_without_ddp = nn.Sequential(block(10, 32), block(32, 32), block(32, 32), nn.Linear(32, 4))
    if distributed:
        model = DDP(model, bucket_cap_mb=0.002)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, nesterov=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.1, epochs=args.epochs, steps_per_epoch=len(train_loader) // ACCUM
    )

    updates = 0
    max_accuracy = 0.0
    log_stats = []
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        model.train()
        epoch_loss = torch.zeros(())
        for it, (x, y) in enumerate(train_loader, start=1):
            sync = it % ACCUM == 0
            with model.no_sync() if distributed and not sync else nullcontext():
                loss = F.cross_entropy(model(x), y)
                (loss / ACCUM).backward()
            epoch_loss += loss.detach()
            if sync:
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                updates += 1

        val_loss, val_acc = evaluate(model, val_loader)
        max_accuracy = max(max_accuracy, val_acc)
        log_stats.append(
            {"local_loss": epoch_loss.item() / len(train_loader), "val_loss": val_loss, "val_acc": val_acc}
        )
        if rank == 0:
            print(f"epoch {epoch}: {log_stats[-1]}", flush=True)

    results = {
        "weights": dict(model_without_ddp.state_dict()),
        "updates": updates,
        "max_accuracy": max_accuracy,
        "log_stats": log_stats,
    }
    torch.save(results, os.path.join(args.out, f"result{rank}.pt" if world_size > 1 else "result.pt"))
    cleanup()


if __name__ == "__main__":
    main()
