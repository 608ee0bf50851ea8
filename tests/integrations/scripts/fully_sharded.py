"""Large-model style: fully_shard block by block on a device mesh, with accumulation and a train-state dataclass."""

import argparse
import os
from dataclasses import asdict, dataclass, field

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

VOCAB, DIM, SEQ_LEN = 20, 12, 6


@dataclass
class TrainState:
    step: int = 0
    tokens: int = 0
    losses: list[float] = field(default_factory=list)
    grad_norms: list[float] = field(default_factory=list)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(DIM)
        self.w1 = nn.Linear(DIM, 2 * DIM, bias=False)
        self.w2 = nn.Linear(2 * DIM, DIM, bias=False)
        self.dropout = nn.Dropout(0.1)

    def forward(self, h: torch.Tensor) -> torch.Tensor:
        return h + self.dropout(self.w2(F.silu(self.w1(self.norm(h)))))


class LanguageModel(nn.Module):
    def __init__(self, n_layers: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCAB, DIM)
        self.layers = nn.ModuleList(Block() for _ in range(n_layers))
        self.output = nn.Linear(DIM, VOCAB, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        h = self.embed(tokens)
        for layer in self.layers:
            h = layer(h)
        return self.output(h)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", default="outputs")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--global-batch", type=int, default=6)
    parser.add_argument("--grad-accum", type=int, default=2)
    args = parser.parse_args()
    os.makedirs(args.out, exist_ok=True)

    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    rank, world_size = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh("cpu", (world_size,), mesh_dim_names=("dp",))

    torch.manual_seed(0)  # the same data and initial weights everywhere
    corpus = (torch.randint(VOCAB, (24, 1)) + torch.arange(SEQ_LEN + 1)) % VOCAB
    model = LanguageModel(n_layers=2)
    for layer in model.layers:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    torch.manual_seed(1000 + rank)  # but different dropout

    sampler = DistributedSampler(corpus)
    loader = DataLoader(corpus, batch_size=args.global_batch // world_size, sampler=sampler)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.25, total_iters=4)

    state = TrainState()
    window_loss = torch.zeros(())
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for micro_step, batch in enumerate(loader):
            is_boundary = micro_step % args.grad_accum == args.grad_accum - 1
            model.set_requires_gradient_sync(is_boundary)
            inputs, labels = batch[:, :-1], batch[:, 1:]
            loss = F.cross_entropy(model(inputs).transpose(1, 2), labels) / args.grad_accum
            loss.backward()
            window_loss += loss.detach()
            state.tokens += labels.numel() * world_size
            if not is_boundary:
                continue

            grad_norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()

            dist.all_reduce(window_loss)
            state.step += 1
            state.losses.append(window_loss.item() / world_size)
            state.grad_norms.append(grad_norm.full_tensor().item())
            window_loss.zero_()
            if rank == 0:
                print(f"step: {state.step}  loss: {state.losses[-1]:.4f}  tokens: {state.tokens}")

    results = {"weights": {name: t.full_tensor() for name, t in model.state_dict().items()}, **asdict(state)}
    torch.save(results, os.path.join(args.out, f"result{rank}.pt" if world_size > 1 else "result.pt"))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
