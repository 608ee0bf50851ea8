"""Diffusion-repo style: a step loop that calls next() on an endless loader, with averaged weights and warmup."""

import argparse
import os
from collections import deque

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader
from tqdm.auto import trange


def forever(dl):
    while True:
        yield from dl


class Denoiser(nn.Module):
    def __init__(self, dim, timesteps, hidden=16):
        super().__init__()
        self.time_emb = nn.Embedding(timesteps, hidden)
        self.proj_in = nn.Linear(dim, hidden)
        self.proj_out = nn.Sequential(nn.SiLU(), nn.Dropout(0.1), nn.Linear(hidden, dim))

    def forward(self, x, t):
        return self.proj_out(self.proj_in(x) + self.time_emb(t))


class DDPM:
    def __init__(self, timesteps, device):
        self.T = timesteps
        self.device = device
        self.beta = torch.linspace(0.02, 0.5, timesteps, device=device)
        self.alpha_bar = (1 - self.beta).cumprod(0)

    def loss(self, net, x0):
        t = torch.randint(self.T, (len(x0),), device=self.device)
        eps = torch.randn_like(x0)
        ab = self.alpha_bar[t, None]
        return F.mse_loss(net(ab.sqrt() * x0 + (1 - ab).sqrt() * eps, t), eps)

    @torch.no_grad()
    def sample(self, net, n):
        x = torch.randn(n, 2, device=self.device)
        for t in reversed(range(self.T)):
            eps = net(x, torch.full((n,), t, device=self.device))
            x = (x - self.beta[t] * eps / (1 - self.alpha_bar[t]).sqrt()) / (1 - self.beta[t]).sqrt()
            if t > 0:
                x += self.beta[t].sqrt() * torch.randn_like(x)
        return x.cpu()


def train(args):
    torch.manual_seed(args.seed)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")

    blobs = torch.randn(40, 2).sign() + 0.1 * torch.randn(40, 2)
    batches = forever(DataLoader(blobs, batch_size=8, shuffle=True, drop_last=True))

    ddpm = DDPM(args.timesteps, device)
    net = Denoiser(2, args.timesteps).to(device)
    ema = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.9)).eval()
    opt = torch.optim.Adam(net.parameters(), lr=5e-3)
    sched = LambdaLR(opt, lambda s: min(1.0, (s + 1) / args.warmup))

    recent = deque(maxlen=5)
    log, samples = [], {}
    with trange(1, args.steps + 1, dynamic_ncols=True) as pbar:
        for step in pbar:
            x0 = next(batches).to(device)
            loss = ddpm.loss(net, x0)
            loss.backward()
            opt.step()
            opt.zero_grad()
            sched.step()
            ema.update_parameters(net)

            recent.append(loss.item())
            log.append({"step": step, "loss": sum(recent) / len(recent), "lr": sched.get_last_lr()[0]})
            pbar.set_description(f"loss: {log[-1]['loss']:.4f}")

            if step % args.sample_every == 0:
                samples[f"step{step:04d}"] = ddpm.sample(ema, 4)

    return {"weights": dict(net.state_dict()), "ema": dict(ema.state_dict()), "log": log, "samples": samples}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", default="results")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--warmup", type=int, default=8)
    parser.add_argument("--timesteps", type=int, default=6)
    parser.add_argument("--sample_every", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    os.makedirs(args.out, exist_ok=True)
    results = train(args)
    torch.save(results, os.path.join(args.out, "result.pt"))
