"""A run's steps again, each as one batch, in a plain torch loop."""

import torch
import torch.nn.functional as F

import resumable as rs
from tests.support import toy


def values(path, tag):
    return [value for _, value in rs.read(path).history(tag)]


def assert_agrees_with_torch(path, make_model, **tolerances):
    with toy.open_run(path / "for its seed"):
        model = make_model()
    data, optimizer = toy.Sequences(augment=False), toy.adamw(model)
    scheduler = rs.optim.WarmupLR(optimizer, 4)
    losses, norms = [], []
    for samples in toy.samples_by_step(path):
        batch = toy.collate([data[index] for index in samples])
        loss = F.cross_entropy(model(batch["frames"].to(model.head.weight.dtype)), batch["labels"])
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        optimizer.step()
        scheduler.step()
    assert min(norms) < 0.5 < max(norms)
    actual = rs.read(path).weights(), values(path, "train/loss"), values(path, "train/grad_norm")
    torch.testing.assert_close(actual, (model.state_dict(), losses, norms), **tolerances)
