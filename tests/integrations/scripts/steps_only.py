"""nanoGPT style: config in globals, no epochs and no DataLoader, a hand-written learning-rate schedule."""

import argparse
import math
import os
import time

import torch
import torch.nn as nn
from torch.nn import functional as F

parser = argparse.ArgumentParser()
parser.add_argument("--out", default="out")
args = parser.parse_args()

# --- config ---
max_steps = 10
warmup_steps = 3
eval_interval = 4
eval_iters = 2
grad_accum_steps = 2
batch_size = 4
block_size = 8
vocab_size = 17
n_embd = 16
max_lr = 1e-2
min_lr = max_lr / 10
device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
# --------------

os.makedirs(args.out, exist_ok=True)
torch.manual_seed(1337)

tokens = torch.randint(1, 3, (600,)).cumsum(0) % vocab_size  # a walk around the vocabulary
splits = {"train": tokens[:500], "val": tokens[500:]}


def get_batch(split):
    starts = torch.randint(len(splits[split]) - block_size, (batch_size, 1))
    window = splits[split][starts + torch.arange(block_size + 1)].to(device)
    return window[:, :-1], window[:, 1:]


class TinyGPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte = nn.Embedding(vocab_size, n_embd)
        self.wpe = nn.Parameter(torch.zeros(block_size, n_embd))
        self.qkv = nn.Linear(n_embd, 3 * n_embd)
        self.mlp = nn.Sequential(nn.LayerNorm(n_embd), nn.Linear(n_embd, n_embd), nn.GELU(), nn.Dropout(0.1))
        self.ln_f = nn.LayerNorm(n_embd)
        self.lm_head = nn.Linear(n_embd, vocab_size, bias=False)
        self.wte.weight = self.lm_head.weight  # tied

    def forward(self, idx, targets):
        h = self.wte(idx) + self.wpe
        q, k, v = self.qkv(h).chunk(3, dim=-1)
        h = h + F.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=0.1 if self.training else 0.0)
        logits = self.lm_head(self.ln_f(h + self.mlp(h)))
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def get_lr(it):
    if it < warmup_steps:
        return max_lr * (it + 1) / warmup_steps
    progress = (it - warmup_steps) / (max_steps - warmup_steps)
    return min_lr + (max_lr - min_lr) * math.cos(progress * math.pi / 2) ** 2


@torch.no_grad()
def estimate_loss():
    model.eval()
    out = {s: sum(model(*get_batch(s))[1].item() for _ in range(eval_iters)) / eval_iters for s in splits}
    model.train()
    return out


model = TinyGPT().to(device)
groups = [
    {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
    {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
]
optimizer = torch.optim.AdamW(groups, lr=max_lr, betas=(0.9, 0.95))

best_val_loss = 1e9
tokens_seen = 0
smooth_loss = None
lossi, evals = [], []
t0 = time.time()
for step in range(max_steps):
    lr = get_lr(step)
    for group in optimizer.param_groups:
        group["lr"] = lr

    if step % eval_interval == 0 or step == max_steps - 1:
        losses = estimate_loss()
        evals.append({"step": step, **losses})
        best_val_loss = min(best_val_loss, losses["val"])

    loss_accum = 0.0
    for _micro_step in range(grad_accum_steps):
        X, Y = get_batch("train")
        logits, loss = model(X, Y)
        loss = loss / grad_accum_steps
        loss.backward()
        loss_accum += loss.item()
        tokens_seen += X.numel()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)

    smooth_loss = loss_accum if smooth_loss is None else 0.9 * smooth_loss + 0.1 * loss_accum
    lossi.append(loss_accum)
    t1 = time.time()
    dt, t0 = t1 - t0, t1
    print(f"step {step:2d} | loss {loss_accum:.4f} | lr {lr:.2e} | norm {norm:.2f} | {dt * 1000:.1f}ms")

results = {
    "weights": dict(model.state_dict()),
    "step": step,
    "tokens_seen": tokens_seen,
    "best_val_loss": best_val_loss,
    "smooth_loss": smooth_loss,
    "lossi": lossi,
    "evals": evals,
}
torch.save(results, os.path.join(args.out, "result.pt"))
