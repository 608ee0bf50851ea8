"""The models and data that every contender trains on. A model's forward pass takes a batch and returns its loss."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset

CLIP_NORM = 1.0
# Enough that no benchmark comes to the end of an epoch.
_SAMPLES = 200_000


@dataclass(frozen=True)
class Job:
    """What to train.

    Attributes:
        make_model: Builds the model, with random weights.
        data: The samples.
        batch_size: How many of them make a step.
        workers: The loader's processes.
        bf16: Whether to compute under autocast.
    """

    make_model: Callable[[], nn.Module]
    data: Dataset[Any]
    batch_size: int
    workers: int
    bf16: bool

    def model_on(self, device: torch.device) -> nn.Module:
        """Build the model where it will train, which is far quicker than on the CPU."""
        with device:
            return self.make_model()


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    """Build every contender's optimizer."""
    return torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)


def gpt2_job(small: bool) -> Job:
    """GPT-2 small on random tokens, or if `small` a toy of the same build."""
    if small:
        toy = functools.partial(GPT2, vocabulary=64, context=8, width=16, layers=1, heads=2)
        return Job(toy, Windows(torch.randint(64, (_SAMPLES,)), 8 + 1), batch_size=2, workers=2, bf16=True)
    # As is usual, the 50,257 tokens are padded to a multiple of 64, which the quickest matrix kernels need.
    model = functools.partial(GPT2, vocabulary=50304, context=1024, width=768, layers=12, heads=12)
    return Job(model, Windows(torch.randint(50257, (_SAMPLES,)), 1024 + 1), batch_size=16, workers=2, bf16=True)


def perceptron_job() -> Job:
    """A model so small that launching its kernels takes longer than running them."""
    data = Windows(torch.randn(_SAMPLES), Perceptron.INPUTS + 1)
    return Job(Perceptron, data, batch_size=8, workers=0, bf16=False)


class Windows(Dataset[Tensor]):
    """Every stretch of `length` values in a long `sequence`."""

    def __init__(self, sequence: Tensor, length: int) -> None:
        self.sequence = sequence
        self.length = length

    def __len__(self) -> int:
        return len(self.sequence) - self.length + 1

    def __getitem__(self, index: int) -> Tensor:
        return self.sequence[index : index + self.length]


class Perceptron(nn.Module):
    """Two layers that predict a sample's last value from the others."""

    INPUTS = 32

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(self.INPUTS, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, batch: Tensor) -> Tensor:
        return F.mse_loss(self.layers(batch[:, :-1]), batch[:, -1:])


class GPT2(nn.Module):
    """Predicts each next token. The output layer uses the weights of the token embedding."""

    def __init__(self, vocabulary: int, context: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, batch: Tensor) -> Tensor:
        hidden = self.blocks(self.tokens(batch[:, :-1]) + self.positions)
        logits = F.linear(self.norm(hidden), self.tokens.weight)
        return F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


class Block(nn.Module):
    """Causal attention and a feed-forward network, each after a layer norm."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        parts = self.project(hidden).chunk(3, dim=2)
        query, key, value = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.merge(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed_forward(hidden)
