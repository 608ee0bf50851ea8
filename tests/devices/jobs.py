"""A job whose own code never waits for the device, and what the tests of devices share."""

import os

import torch
from torch import nn

import resumable as rs
from tests.support import toy
from tests.support.devices import DEVICE
from tests.support.ranks import rank


def open_run(path, ranks=1, **options):
    """On several ranks it uses the device's own back end, also where they share a GPU."""
    if DEVICE == "cuda" and ranks > torch.cuda.device_count():
        # NCCL takes two ranks on one GPU if each seems to be on a machine of its own.
        os.environ.update(NCCL_HOSTID=f"rank{rank()}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        options["backend"] = "nccl"
    return toy.open_run(path, **{"loss_scale": rs.LossScale(initial=64)} | options)


def model(width=8):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 1))


def rows(counts):
    """A sample for each count. It has eight rows, of which that many are in use."""
    values = torch.randn(len(counts), 8, 4, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(values, torch.arange(8) < torch.tensor(counts)[:, None])


def masked_loss(model, batch):
    """With no row in use, the loss and its gradient are NaN."""
    values, is_used = batch
    errors = model(values)[..., 0].float() - 1
    count = is_used.sum()
    metrics = {"error": errors.abs().mean(), "rows": rs.Sum(count)}
    return rs.Output((errors.square() * is_used).sum() / count, count, metrics=metrics, predictions=errors)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
