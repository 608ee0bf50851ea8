"""A leftover GradScaler is noticed whatever follows it, and looking for one changes nothing."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import resumable as rs
from resumable.training.grad_scaler_check import refuse_scaled_loss


def with_many_terms(loss):
    for _ in range(200):
        loss = loss + loss.detach()
    return loss


AFTERWARDS = {
    "mean": torch.mean,
    "sum": torch.sum,
    "view": lambda loss: loss.view(1),
    "stack": lambda loss: torch.stack([loss, loss]).mean(),
    "index": lambda loss: loss[None][0],
    "clone": torch.clone,
    "clamp": lambda loss: loss.nan_to_num().clamp(min=0),
    "many terms": with_many_terms,
}


@pytest.mark.parametrize("afterwards", AFTERWARDS)
@pytest.mark.parametrize("in_a_list", [False, True])
def test_a_scaled_loss_is_refused_whatever_follows(afterwards, in_a_list):
    scaler = torch.amp.GradScaler("cpu")
    loss = torch.ones(3, requires_grad=True).square().mean()
    scaled = scaler.scale([loss])[0] if in_a_list else scaler.scale(loss)
    refuse_scaled_loss(AFTERWARDS[afterwards](loss * torch.tensor(4.0)))
    with pytest.raises(rs.ResumableError) as error:
        refuse_scaled_loss(AFTERWARDS[afterwards](scaled))
    assert error.value.kind == "scaled_loss"


def test_a_subclass_is_found():
    class Inner(torch.amp.GradScaler):
        pass

    class Outer(Inner):
        pass

    scaler = Outer("cpu", init_scale=48.0)
    with pytest.raises(rs.ResumableError, match="48"):
        refuse_scaled_loss(scaler.scale(torch.ones(3, requires_grad=True)).sum())


def test_checkpointed_activations_are_not_computed_again():
    calls = []

    def block(values):
        calls.append(1)
        return values.sin() * torch.tensor(3.0)

    loss = checkpoint(block, torch.ones((), requires_grad=True), use_reentrant=False)
    refuse_scaled_loss(loss)
    assert len(calls) == 1
    loss.backward()
