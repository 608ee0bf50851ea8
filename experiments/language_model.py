"""A small Transformer that predicts the next byte of real text, in dynamic batches.

python experiments/language_model.py --out runs/lm --resume
torchrun --nproc-per-node 2 experiments/language_model.py --out runs/lm2 --resume --data my_text.txt
"""

import argparse
import ast
import sys
import sysconfig
import unicodedata
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.optim.lr_scheduler import LRScheduler

import resumable as rs
from samplers import DistributedDynamicBatchSampler

START, PAD = 256, 257  # After the 256 bytes.
VALID_EVERY = 20  # One passage in this many is held out.


def docstrings() -> list[str]:
    """The paragraphs of the docstrings in the standard library's top-level modules."""
    paragraphs = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        nodes: list[ast.AST] = [ast.parse(path.read_bytes())]
        for node in nodes:
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                nodes += node.body
                paragraphs += (ast.get_docstring(node) or "").split("\n\n")
    return paragraphs


def read_passages(path: Path | None, context: int) -> list[bytes]:
    """Each line of a UTF-8 file, or each paragraph of the docstrings, in pieces of at most `context` bytes."""
    try:
        texts = path.read_text(encoding="utf-8-sig").splitlines() if path else docstrings()
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"--data must be a UTF-8 text file, and {path} is not: {error}")
    # Without repeats, so that nothing held out is also trained on.
    encoded = dict.fromkeys(
        unicodedata.normalize("NFC", " ".join(text.split())).encode(errors="replace") for text in texts
    )
    passages = [text[start : start + context] for text in encoded for start in range(0, len(text), context)]
    if len(passages) < 2:
        sys.exit(f"{path} needs at least two different lines of text: one to train on and one to hold out.")
    return passages


def collate(passages: list[bytes]) -> tuple[Tensor, Tensor]:
    targets = pad_sequence([torch.tensor(list(passage)) for passage in passages], batch_first=True, padding_value=PAD)
    return F.pad(targets[:, :-1], (1, 0), value=START), targets


class LanguageModel(nn.Module):
    def __init__(self, width: int, layers: int, context: int, dropout: float) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(PAD + 1, width), nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, START)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.tokens(inputs) + self.positions.weight[: inputs.shape[1]]
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(self.norm(hidden))


class Block(nn.Module):
    HEADS = 4

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = self.project(hidden).unflatten(2, (3, self.HEADS, -1)).permute(2, 0, 3, 1, 4)
        # Padding comes last, so the causal mask already hides it.
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.merge(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed_forward(hidden)


def loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> rs.Output:
    inputs, targets = batch
    logits, tokens = model(inputs), (targets != PAD).sum()
    mean = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=PAD)
    # Weighted by tokens, so that the step's gradient does not depend on how it is cut into batches.
    metrics = {"acc": (logits.argmax(2) == targets).sum() / tokens}
    if not model.training:
        metrics["top10"] = (logits.topk(10).indices == targets[..., None]).sum() / tokens
    return rs.Output(mean, weight=tokens, metrics=metrics)


def make_optimizer(options: argparse.Namespace, model: nn.Module) -> torch.optim.Optimizer:
    if options.name == "scaled_adam":
        return rs.optim.ScaledAdam(model.parameters(), options.lr, clipping_scale=2.0)
    return torch.optim.AdamW(model.parameters(), options.lr)


def make_scheduler(options: argparse.Namespace, optimizer: torch.optim.Optimizer) -> LRScheduler:
    if options.name == "scaled_adam":
        return rs.optim.Eden(optimizer, lr_batches=1000, lr_epochs=3, warmup_batches=options.warmup_steps)
    return rs.optim.WarmupLR(optimizer, options.warmup_steps)


def parse_arguments() -> argparse.Namespace:
    parser = rs.argument_parser(__doc__)
    parser.add_argument("--data", type=Path, help="UTF-8 text, a passage to a line (default: Python's docstrings)")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--max-steps", type=int)
    parser.add_argument("--max-tokens", type=int, default=2048, help="in a micro-batch, padding included")
    parser.add_argument("--micro-batches", type=int, help="in a step (default: one for each rank)")
    parser.add_argument(
        "--optim.name", choices=["adamw", "scaled_adam"], default="adamw", help="with WarmupLR, or Eden"
    )
    parser.add_argument("--optim.lr", type=float, default=5e-3)
    parser.add_argument("--optim.warmup-steps", type=int, default=100)
    parser.add_argument("--stop.patience", type=int, default=3, help="in epochs")
    parser.add_argument("--stop.min-delta", type=float, default=0.0)
    parser.add_argument("--width", type=int, default=64, help="a multiple of 4")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--engine", choices=["ddp", "elastic", "fsdp", "deepspeed"], default="ddp")
    parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--save-every", default="auto", help="steps, or a time")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    passages = read_passages(args.data, args.context)
    held_out = passages[::VALID_EVERY]
    del passages[::VALID_EVERY]

    def loader(data: list[bytes]) -> rs.Loader:
        sampler = DistributedDynamicBatchSampler([len(passage) for passage in data], args.max_tokens)
        return rs.Loader(data, sampler, collate_fn=collate, num_workers=args.workers)

    with rs.Run(
        args.out,
        seed=args.seed,
        seeds=args.seeds,
        config=args,
        resume=args.resume,
        may_change=args.may_change,
        engine=args.engine,
        precision=args.precision,
    ) as run:
        run.fit(
            LanguageModel(args.width, args.layers, args.context, args.dropout),
            loss,
            optimizer=lambda model: make_optimizer(args.optim, model),
            scheduler=lambda optimizer: make_scheduler(args.optim, optimizer),
            train=loader(passages),
            valid=loader(held_out),
            epochs=args.epochs,
            max_steps=args.max_steps,
            micro_batches=args.micro_batches,
            clip_norm=1.0,
            save_every=args.save_every,
            early_stop=rs.EarlyStop(args.stop.patience, args.stop.min_delta),
        )


if __name__ == "__main__":
    main()
